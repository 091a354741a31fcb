"""Other people's timings, as cases to fit and to score."""

from pathlib import Path

from tilecast.errors import InputError
from tilecast.validate.datasets.published_attention import attention_cases
from tilecast.validate.datasets.published_products import product_cases
from tilecast.validate.datasets.published_requests import request_cases
from tilecast.validate.fit.solver import Case

READERS = (attention_cases, product_cases, request_cases)


def published_cases(folder: Path) -> list[Case]:
    """The cases of whichever published tables the folder holds."""
    if not folder.is_dir():
        raise InputError(f"`published`: {folder} is not a folder")
    cases = [case for reader in READERS for case in reader(folder)]
    if not cases:
        raise InputError(
            f"`published`: {folder} holds no table of timings, such as attention.csv or gemm.csv"
        )
    return cases
