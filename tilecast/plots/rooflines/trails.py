"""Results as points on a roofline: how a step is cut into parts, and which points join in a trail."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from tilecast.explain.verdicts import Share, label_of, totals
from tilecast.grouping import grouped
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Operation, Step
from tilecast.plots.labels import Spot
from tilecast.plots.results import GROUPS, level_bytes
from tilecast.readable import percent

TERA = 1e12
MATRIX_GROUPS = ("matmul", "attention", "experts")
MAX_OPERATIONS = 7  # a step's shorter matrix operations are pooled
MAX_SPLIT_SERIES = 2  # with more series, a step is one point


class Mark(NamedTuple):
    """A result on the roofline. Those of one series on one GPU are joined in a trail."""

    result: Estimate | Step
    series: str = ""
    note: str = ""  # its place on its trail, such as "batch 64"
    measured_us: float | None = None  # makes it a measured point, drawn hollow at this time


class Dot(NamedTuple):
    spots: dict[str, Spot]  # FLOPs per byte and TFLOP/s for each level that it uses, the farthest first
    note: str = ""

    @classmethod
    def of(cls, work: Estimate | Step | Share, note: str = "", time_us: float | None = None) -> "Dot":
        rate = 1e6 * work.flops / (time_us or work.time_us) / TERA
        moved = level_bytes(work.traffic)
        return cls({level: (work.flops / n, rate) for level, n in moved.items() if n >= 1}, note)

    @property
    def level(self) -> str:
        """HBM, unless the caches serve it all."""
        return next(iter(self.spots))

    @property
    def spot(self) -> Spot:
        return self.spots[self.level]


class Trail(NamedTuple):
    name: str
    family: str  # those of one family share a colour
    dots: list[Dot]
    measured: bool = False

    @property
    def is_lone(self) -> bool:
        """A predicted point on its own, which has room to show every level."""
        return len(self.dots) == 1 and not self.measured


def trails_of(marks: Sequence[Mark]) -> list[Trail]:
    """Of one GPU's marks. Work with no arithmetic has no place on a roofline."""
    predicted = [mark for mark in marks if mark.result.flops and not mark.measured_us]
    measured = grouped((mark for mark in marks if mark.result.flops and mark.measured_us), _series)
    lone_step = len(predicted) == 1 and predicted[0].result
    trails = list(_operations(lone_step) if isinstance(lone_step, Step) else _sweeps(predicted))
    for series, own in measured.items():
        dots = [Dot.of(mark.result, time_us=mark.measured_us) for mark in own]
        trails.append(Trail(f"{series} measured".strip(), series, dots, measured=True))
    return trails


def dtypes_of(result: Estimate | Step) -> set[str]:
    """Of its GEMMs and attention."""
    estimates = [result] if isinstance(result, Estimate) else [op.estimate for op in _matrices(result)]
    return {estimate.workload.dtype for estimate in estimates}


def _series(mark: Mark) -> str:
    return mark.series or (mark.result.impl if isinstance(mark.result, Estimate) else "")


def _matrices(step: Step) -> list[Operation]:
    return [op for op in step.operations if op.group in MATRIX_GROUPS]


def _sweeps(marks: Sequence[Mark]) -> Iterator[Trail]:
    by_series = grouped(marks, _series)
    for series, own in by_series.items():
        kinds: dict[str, list[Dot]] = {}
        for mark in own:
            if isinstance(mark.result, Step) and len(by_series) <= MAX_SPLIT_SERIES:
                for part in totals(_matrices(mark.result), lambda op: GROUPS[op.group]):
                    kinds.setdefault(part.name, []).append(Dot.of(part, mark.note))
            else:
                kinds.setdefault("", []).append(Dot.of(mark.result, mark.note))
        for kind, dots in kinds.items():
            yield Trail(": ".join(filter(None, (series, kind))), series or kind, dots)


def _operations(step: Step) -> Iterator[Trail]:
    """The longest first. The many element-wise passes count as one."""
    major = [part.name for part in totals(_matrices(step), attrgetter("name"))[:MAX_OPERATIONS]]

    def name(op: Operation) -> str:
        pooled = "other " * (op.group in MATRIX_GROUPS) + GROUPS[op.group]
        return op.name if label_of(op.name) in major else pooled

    for part in totals(step.operations, name):
        if part.flops:
            yield Trail(f"{part.name} {percent(part.time_us / step.time_us)}", part.group, [Dot.of(part)])
