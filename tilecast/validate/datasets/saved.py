"""Read runs back: a folder that `validate` wrote, or those that ship in the package."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveFloat, ValidationError

from tilecast.errors import InputError
from tilecast.files import read_text
from tilecast.hw_profiles import Gpu, load_gpu
from tilecast.tables.read import Row, read_rows
from tilecast.validate.datasets.cases import RECORDED, cases_of
from tilecast.validate.fit.solver import Case, unfitted
from tilecast.validate.measure.checks import Verdict
from tilecast.validate.measure.logbook import FORMAT_VERSION
from tilecast.validate.scores.accuracy import Score, scores


class Report(BaseModel):
    """A run's checks.json or claims.json."""

    gpu: str
    versions: str
    kernels: list[Verdict] = []
    time_us: dict[str, PositiveFloat] = {}
    hbm_bytes: dict[str, PositiveFloat] = {}


@dataclass(frozen=True)
class SavedRuns:
    folders: Sequence[Path]
    gpu: Gpu | None = None  # predicts every row, whichever GPU the row names

    @classmethod
    def recorded(cls, gpu: Gpu | None) -> "SavedRuns":
        """Those of one GPU, or of all."""
        folders = sorted(folder for folder in RECORDED.iterdir() if folder.is_dir())
        chosen = [folder for folder in folders if not gpu or folder.name == gpu.name]
        if gpu and not chosen:
            names = ", ".join(folder.name for folder in folders)
            raise InputError(f"no run on {gpu.name} is recorded; leave `gpu` out, or choose from {names}")
        return cls(chosen, gpu)

    def rows(self, *prefixes: str) -> list[Row]:
        """Of the tables whose names start so."""
        paths = [path for folder in self.folders for path in sorted(folder.glob("*.csv"))]
        rows = [row for path in paths if path.name.startswith(prefixes) for row in read_rows(path)]
        return [replace(row, gpu=self.gpu or row.gpu) for row in rows]

    def reports(self, name: str) -> Iterator[Report]:
        paths = (folder / f"{name}.json" for folder in self.folders)
        return (_read_report(path) for path in paths if path.exists())

    def gpu_of(self, report: Report) -> Gpu:
        return self.gpu or load_gpu(report.gpu)


def timing_scores(
    rows: Sequence[Row], read: Callable[[Sequence[Row]], Iterable[Case]] = cases_of
) -> list[Score]:
    """Today's predictions against the rows' measured times, or whatever else is `read` from them."""
    # A case applies its own row's `set`.
    gpus = {
        gpu.name: load_gpu(gpu.file or gpu.name) if gpu.overrides else gpu for row in rows if (gpu := row.gpu)
    }
    return scores(unfitted(read(rows), gpus))


def _read_report(path: Path) -> Report:
    try:
        keys: Any = json.loads(read_text(path))
        if keys["format_version"] != FORMAT_VERSION:
            raise InputError(f"{path} has another format_version than {FORMAT_VERSION}; upgrade tilecast")
        return Report.model_validate(keys)
    except (json.JSONDecodeError, ValidationError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is not a report that `tilecast validate` wrote") from None
