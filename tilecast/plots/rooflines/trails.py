"""Results as points on a roofline: how a step is cut into parts, and which points join in a trail."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from tilecast.explain.remedies import gpu_of
from tilecast.explain.verdicts import label_of
from tilecast.grouping import grouped
from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import peak_flops
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Step
from tilecast.model.resources import Traffic
from tilecast.plots.labels import Spot
from tilecast.plots.results import GROUPS, level_bytes
from tilecast.plots.rooflines.ceilings import LLC, SHADES, TERA, slopes_of
from tilecast.plots.style import shown
from tilecast.readable import percent

MATRIX_GROUPS = ("matmul", "attention", "experts")
MAX_SPLIT_SERIES = 2  # with more series, a step is one point
MAX_NAMED = 8  # of a step's or a profile's parts
LEAST_NAMED, LEAST_DRAWN = 0.02, 0.01  # shares of a profile's time
MINOR = 0.08  # of a step's time; GEMMs that take less are one point
NEAR = 0.05  # of the height of the plot; parts of one kind that lie closer would hide each other
LEAST_DECADES = 2.0
# Work with no arithmetic is drawn at this intensity, where its distance below a slope still reads true.
NO_ARITHMETIC = 0.01
TOLERANCE = 1.02  # of a roof, before a measurement counts as above it


class Mark(NamedTuple):
    """A result on the roofline. Those of one series on one GPU are joined in a trail."""

    result: Estimate | Step
    series: str = ""
    note: str = ""  # its place on its trail, such as "batch 64"
    measured_us: float | None = None  # makes it a measured point, drawn at this time


class Part(NamedTuple):
    """Some work and its time: a call, some of a step's operations, or a profile's kernels."""

    gpu: Gpu
    name: str
    group: str
    flops: float
    time_us: float
    moved: Mapping[str, float]  # bytes at each level
    dtype: str = ""  # of its matrix work
    extrapolated_us: float = 0.0  # of time_us

    @classmethod
    def of(cls, estimate: Estimate, name: str, group: str, calls: int, time_us: float) -> "Part":
        moved = {level: calls * n for level, n in _moved(estimate.traffic, estimate.gpu).items()}
        dtype = estimate.workload.dtype if group in MATRIX_GROUPS else ""
        doubted_us = time_us * (estimate.evidence == "extrapolated")
        return cls(estimate.gpu, name, group, calls * estimate.flops, time_us, moved, dtype, doubted_us)

    @property
    def spots(self) -> dict[str, Spot]:
        """FLOPs per byte and TFLOP/s for each level that it uses, the farthest first."""
        used = {level: self.moved[level] for level in SHADES if self.moved.get(level, 0) >= 1}
        flops = self.flops or NO_ARITHMETIC * next(iter(used.values()), 0)
        return {level: (flops / n, 1e6 * flops / self.time_us / TERA) for level, n in used.items()}

    @property
    def loads(self) -> dict[str, float]:
        """Its share of each level's achievable bandwidth."""
        slopes = slopes_of(self.gpu)
        return {level: y / x / slopes[level].achievable for level, (x, y) in self.spots.items()}

    @property
    def excess(self) -> str:
        """The rated roof that it is above, in words: the peak, or that of the farthest level that it uses."""
        slopes = slopes_of(self.gpu)
        shares = {level: y / x / slopes[level].rated for level, (x, y) in list(self.spots.items())[:1]}
        if self.dtype:
            shares[self.dtype] = 1e6 * self.flops / self.time_us / peak_flops(self.gpu, self.dtype)
        roof = max(shares, key=shares.__getitem__, default="")
        return (
            f"{percent(shares[roof])} of {self.gpu.label}'s {roof} roof"
            if shares.get(roof, 0) > TOLERANCE
            else ""
        )


class Dot(NamedTuple):
    part: Part
    note: str = ""
    share: float | None = None  # of its step's or its profile's time


class Trail(NamedTuple):
    name: str
    family: str  # those of one family share a marker
    dots: list[Dot]
    measured: bool = False


def trails_of(marks: Sequence[Mark], profile: Sequence[Part]) -> list[Trail]:
    """Of one GPU's marks and a profile's kernels. Predictions with no arithmetic are left out."""
    predicted = [mark for mark in marks if mark.result.flops and not mark.measured_us]
    measured = grouped((mark for mark in marks if mark.result.flops and mark.measured_us), _series)
    lone_step = len(predicted) == 1 and predicted[0].result
    trails = list(_operations(lone_step) if isinstance(lone_step, Step) else _sweeps(predicted))
    for series, own in measured.items():
        dots = [Dot(whole(mark)) for mark in own]
        trails.append(Trail(f"{series} measured".strip(), series, dots, measured=True))
    return trails + list(_kernels(profile))


def whole(mark: Mark) -> Part:
    """All of its work, in the time that was measured or else predicted."""
    result, gpu = mark.result, gpu_of(mark.result)
    time_us, dtypes = mark.measured_us or result.time_us, dtypes_of(result)
    fastest = max(dtypes, key=lambda dtype: peak_flops(gpu, dtype), default="")
    doubted_us = time_us * (result.evidence == "extrapolated")
    return Part(
        gpu, _series(mark), "", result.flops, time_us, _moved(result.traffic, gpu), fastest, doubted_us
    )


def dtypes_of(result: Estimate | Step) -> set[str]:
    """Of its GEMMs and attention."""
    if isinstance(result, Estimate):
        return {result.workload.dtype}
    return {op.estimate.workload.dtype for op in result.operations if op.group in MATRIX_GROUPS}


def _moved(traffic: Traffic, gpu: Gpu) -> dict[str, float]:
    behind_l2 = {LLC: traffic.l2_miss_bytes + traffic.l2_bytes - traffic.l2_read_bytes}
    return level_bytes(traffic) | (behind_l2 if gpu.llc_bandwidth else {})


def _series(mark: Mark) -> str:
    return mark.series or (mark.result.impl if isinstance(mark.result, Estimate) else "")


def _parts(step: Step) -> list[Part]:
    """The many element-wise passes have one name."""
    return [
        Part.of(op.estimate, name, op.group, op.count, op.time_us)
        for op in step.operations
        if op.estimate.flops
        for name in [label_of(op.name) if op.group in MATRIX_GROUPS else GROUPS[op.group]]
    ]


def total(parts: Sequence[Part], name: str) -> Part:
    moved = {level: sum(part.moved.get(level, 0) for part in parts) for level in SHADES}
    flops, time_us, doubted_us = (
        sum(map(attrgetter(key), parts)) for key in ("flops", "time_us", "extrapolated_us")
    )
    return parts[0]._replace(name=name, flops=flops, time_us=time_us, moved=moved, extrapolated_us=doubted_us)


def _sweeps(marks: Sequence[Mark]) -> Iterator[Trail]:
    by_series = grouped(marks, _series)
    for series, own in by_series.items():
        kinds: dict[str, list[Dot]] = {}
        for mark in own:
            if isinstance(mark.result, Step) and len(by_series) <= MAX_SPLIT_SERIES:
                for group, parts in grouped(_parts(mark.result), attrgetter("group")).items():
                    if group in MATRIX_GROUPS:
                        kinds.setdefault(GROUPS[group], []).append(Dot(total(parts, group), mark.note))
            else:
                kinds.setdefault("", []).append(Dot(whole(mark), mark.note))
        for kind, dots in kinds.items():
            yield Trail(": ".join(filter(None, (series, kind))), series or kind, dots)


def _operations(step: Step) -> Iterator[Trail]:
    named = grouped(_parts(step), attrgetter("name"))
    blobs = _blobs([total(parts, name) for name, parts in named.items()], step.time_us)
    gemms = [blob for blob in blobs if blob[0].group == "matmul"]
    minor = [blob for blob in gemms if _time_us(blob) < MINOR * step.time_us]
    pooled = [total(blob, _name(blob)) for blob in blobs if len(minor) < 2 or blob not in minor]
    if len(minor) > 1:
        pooled.append(total([part for blob in minor for part in blob], "other " * (minor != gemms) + "GEMMs"))
    for part in sorted(pooled, key=lambda part: -part.time_us):
        share = part.time_us / step.time_us
        yield Trail(f"{part.name} {percent(share)}", "", [Dot(part, share=share)])


def _kernels(profile: Sequence[Part]) -> Iterator[Trail]:
    """The longest have a label, and the shortest are left out unless they are above a roof."""
    total_us = _time_us(profile)
    for rank, blob in enumerate(sorted(_blobs(profile, total_us), key=_time_us, reverse=True)):
        part, share = total(blob, _name(blob)), _time_us(blob) / total_us
        if share >= LEAST_DRAWN or rank == 0 or part.excess:
            named = rank == 0 or (rank < MAX_NAMED and share >= LEAST_NAMED)
            yield Trail(f"{part.name} {percent(share)}" * named, "", [Dot(part, share=share)], measured=True)


def _time_us(parts: Iterable[Part]) -> float:
    return sum(part.time_us for part in parts)


def _blobs(parts: Sequence[Part], total_us: float) -> list[list[Part]]:
    """Those of one kind that lie together, the longest first. One above its roof joins none that is not."""
    placed = [(part, *next(iter(part.spots.items()))) for part in parts if part.spots]
    depths = [
        part.gpu.tensor_rate / TERA / y for part, _, (_, y) in placed if part.time_us > LEAST_DRAWN * total_us
    ]
    reach = NEAR * max(LEAST_DECADES, math.log10(max(depths, default=1)))
    blobs: list[tuple[object, list[float], list[Part]]] = []
    for part, level, spot in sorted(placed, key=lambda one: -one[0].time_us):
        kind, here = (part.group, part.dtype, level, bool(part.excess)), list(map(math.log10, spot))
        near = (own for alike, there, own in blobs if alike == kind and math.dist(here, there) < reach)
        if (blob := next(near, None)) is None:
            blobs.append((kind, here, blob := []))
        blob.append(part)
    return [blob for *_, blob in blobs]


def _name(blob: Sequence[Part]) -> str:
    if len(blob) > 1 and blob[0].group == "matmul":
        return f"{len(blob)} GEMMs"
    return shown(blob[0].name, 26) + f" and {len(blob) - 1} more:" * (len(blob) > 1)
