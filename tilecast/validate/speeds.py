"""Our kernels' speed over the library's, on the shapes that a run timed with both."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from tilecast.tables.read import Row
from tilecast.validate.shapes import HEADLINES, shape_of
from tilecast.validate.trials import LIBRARIES, AttentionTrial, GemmTrial


@dataclass(frozen=True)
class Speed:
    """The library's time over ours, as a geometric mean: above 1, ours is faster."""

    gpu: str
    impl: str
    library: str
    shapes: str
    speed: float


def speeds(rows: Sequence[Row]) -> list[Speed]:
    times: dict[tuple[str, str], dict[object, float]] = defaultdict(dict)
    for row in rows:
        if row.gpu and "impl" in row.arguments:
            times[row.gpu.name, row.arguments["impl"]][shape_of(row.arguments)] = row.measured["time_us"]

    lines = []
    for (gpu, impl), ours in times.items():
        for library in (AttentionTrial.library_impl, GemmTrial.library_impl) if impl not in LIBRARIES else ():
            theirs = times.get((gpu, library), {})
            ratios = {shape: theirs[shape] / time_us for shape, time_us in ours.items() if shape in theirs}
            if ratios:
                lines.append(
                    Speed(gpu, impl, library, f"{len(ratios)} shapes", geometric_mean(ratios.values()))
                )
            for title, trial in HEADLINES.items():
                if trial.impl == impl and (ratio := ratios.get(shape_of(trial.cells))):
                    lines.append(Speed(gpu, impl, library, title, ratio))
    return lines
