"""PyTorch's strided passes, as `diagnose` found them in traces of several models."""

import csv
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tilecast.model.predict import predict
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Elementwise
from tilecast.validate.fit.case import Case

SHORT_US = 10  # the profiler itself adds about a microsecond to a kernel


def profiled_cases(recorded: Path) -> Iterator[Case]:
    """A model's trace leaves the fit whole."""
    for path in sorted(recorded.glob("*/profiled/passes.csv")):
        for row in csv.DictReader(path.read_text("utf-8").splitlines()):
            work = Elementwise(
                row["op"], int(row["elements"]), int(row["read_bytes"]), int(row["write_bytes"])
            )
            ask = partial(predict, work, choice=KernelChoice(row["impl"]), warm=True)
            label = "strided pass in a trace" + f", under {SHORT_US} us" * (float(row["time_us"]) < SHORT_US)
            yield Case(path.parts[-3], ask, float(row["time_us"]), label, row["trace"])
