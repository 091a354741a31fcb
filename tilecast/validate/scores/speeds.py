"""Our kernels' speed over the library's, on the shapes that were timed with both."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from tilecast.readable import counted
from tilecast.tables.read import Row
from tilecast.validate.measure.shapes import HEADLINES, TUNING, shape_of
from tilecast.validate.measure.trials import LIBRARIES, AttentionTrial, GemmTrial


@dataclass(frozen=True)
class Speed:
    """The library's time over ours, as a geometric mean: above 1, ours is faster."""

    gpu: str
    impl: str
    library: str
    shapes: str
    speed: float


def speeds(rows: Sequence[Row]) -> Iterator[Speed]:
    """Only rows that name the same card and versions are compared, each kernel with its own defaults."""
    times: dict[tuple[str, str, str], dict[object, float]] = defaultdict(dict)
    for row in rows:
        if row.gpu and "versions" in row.cells and row.arguments.keys().isdisjoint(TUNING):
            key = row.gpu.name, row.cells["versions"], row.arguments.get("impl", "")
            times[key][shape_of(row.arguments)] = row.measured["time_us"]

    for (gpu, versions, impl), ours in times.items():
        for library in () if impl in LIBRARIES else (AttentionTrial.library_impl, GemmTrial.library_impl):
            theirs = times.get((gpu, versions, library), {})
            ratios = {shape: theirs[shape] / time_us for shape, time_us in ours.items() if shape in theirs}
            if ratios:
                yield Speed(
                    gpu, impl, library, counted(len(ratios), "shape"), geometric_mean(ratios.values())
                )
            for title, trial in HEADLINES.items():
                if trial.impl == impl and (ratio := ratios.get(shape_of(trial.cells))):
                    yield Speed(gpu, impl, library, title, ratio)
