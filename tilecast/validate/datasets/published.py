"""Other people's timings, as cases to fit and to score."""

from pathlib import Path

from tilecast.errors import InputError
from tilecast.validate.datasets.published_attention import attention_cases
from tilecast.validate.datasets.published_products import product_cases
from tilecast.validate.datasets.published_requests import request_cases
from tilecast.validate.fit.solver import Case


def published_cases(folder: Path) -> list[Case]:
    """The cases of whichever published tables the folder holds."""
    if not folder.is_dir():
        raise InputError(f"`published`: {folder} is not a folder")
    if cases := [*attention_cases(folder), *product_cases(folder), *request_cases(folder)]:
        return cases
    raise InputError(f"`published`: {folder} holds no table of timings, such as attention.csv or gemm.csv")
