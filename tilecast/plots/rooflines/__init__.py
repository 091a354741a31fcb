"""The roofline: each GPU's ceilings, with kernels or a model step's operations under them."""

from collections.abc import Iterable, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tilecast.errors import InputError
from tilecast.explain.remedies import gpu_of
from tilecast.grouping import grouped
from tilecast.hw_profiles import Gpu, GpuLike, load_gpu
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Step
from tilecast.plots import style
from tilecast.plots.labels import Labeller, Spot
from tilecast.plots.results import LEVELS
from tilecast.plots.rooflines.ceilings import Ceilings
from tilecast.plots.rooflines.trails import Mark, Trail, dtypes_of, trails_of

SHAPES = dict(zip(LEVELS, "os^", strict=True))
HEADROOM = 0.45  # inches above the highest roof, for two rows of labels
MAX_TRAILS = 24
MAX_DOTTED = 24  # a longer trail has dots only at its ends


@style.styled()
def roofline(
    results: Iterable[Estimate | Step | Mark] = (),
    *,
    gpus: Iterable[GpuLike] = (),
    title: str = "Roofline",
    subtitle: str = "",
    size: tuple[float, float] | None = None,
) -> Figure:
    """One panel, of `size` inches, for each GPU that has a result or is in `gpus`.

    A step that is alone on its panel shows each operation. One or two series of steps show their matrix work
    by kind, and more show whole steps.
    """
    marks: dict[Gpu, list[Mark]] = {load_gpu(gpu): [] for gpu in gpus}
    given = (result if isinstance(result, Mark) else Mark(result) for result in results)
    marks |= grouped(given, lambda mark: gpu_of(mark.result))
    if not marks:
        raise InputError("a roofline needs a result or a GPU")
    trails = [trails_of(own) for own in marks.values()]
    if (most := max(map(len, trails))) > MAX_TRAILS:
        raise InputError(f"a roofline holds up to {MAX_TRAILS} series, not {most:,}; vary less at once")
    ceilings = [
        Ceilings(gpu, {t for mark in own for t in dtypes_of(mark.result)}) for gpu, own in marks.items()
    ]
    every_trail = [trail for own in trails for trail in own]
    families = dict.fromkeys(trail.family for trail in every_trail)
    shades = {family: style.colour(index) for index, family in enumerate(families)}

    size = size or ((8.4, 5.2) if len(marks) == 1 else (4.7, 4.5))
    figure, grid = style.frame(title, subtitle, [gpu.label for gpu in marks], size)
    _scale(grid[0], ceilings, every_trail, height=size[1] - 1)
    panels = list(zip(grid, ceilings, trails, strict=True))
    for axes, roofs, own in panels:
        roofs.draw(axes)
        for trail in own:
            _draw_trail(axes, trail, shades[trail.family])
    style.name_axes(grid, "arithmetic intensity (FLOP/byte)", "useful work (TFLOP/s)")
    style.finish(figure, _legend(every_trail, shades))
    for axes, roofs, own in panels:
        roofs.label(axes, labeller := Labeller(axes))
        for trail in own:
            if not trail.measured:
                labeller.beside(trail.dots[-1].spot, trail.name, shades[trail.family])
    return figure


def _scale(axes: Axes, ceilings: Sequence[Ceilings], trails: Sequence[Trail], height: float) -> None:
    """Room for every point and ridge, and for the labels of the slopes and the peaks."""
    spots = [spot for trail in trails for dot in trail.dots for spot in dot.spots.values()]
    xs = [x for x, _ in spots] + [ridge * k for roofs in ceilings for ridge in roofs.ridges for k in (0.1, 5)]
    peaks = [peak.rated for roofs in ceilings for peak in roofs.peaks]
    ys = [y for _, y in spots] + [0.04 * min(peaks), max(peaks)]
    low, high = min(ys) / 2, max(ys)
    style.log_axis(axes.xaxis, min(xs) / 2, max(xs) * 3)
    style.log_axis(axes.yaxis, low, high * (high / low) ** (HEADROOM / (height - HEADROOM)))


def _draw_trail(axes: Axes, trail: Trail, shade: str) -> None:
    def plot(spots: Iterable[Spot], form: str, **look: object) -> None:
        axes.plot(*zip(*spots, strict=True), form, color=shade)[0].set(**look)

    dots, last, few = trail.dots, trail.dots[-1], len(trail.dots) <= MAX_DOTTED
    if trail.measured:
        size, alpha, order = (12, 1.0, 5) if few else (4, 0.45, 3)  # a ring round its prediction, or a cloud
        for level, own in grouped(dots, lambda dot: dot.level).items():
            plot((dot.spot for dot in own), SHAPES[level], mfc="none", ms=size, alpha=alpha, zorder=order)
        return
    if trail.is_lone:
        plot(last.spots.values(), "-", linewidth=0.8, alpha=0.45)
        for level, spot in last.spots.items():
            plot([spot], SHAPES[level], markersize=5.5, mec="white", mew=0.6, alpha=0.7, zorder=3)
    else:
        plot((dot.spot for dot in dots), "-", linewidth=1.5, zorder=4)
        for dot in dots if few else dots[:1]:
            plot([dot.spot], SHAPES[dot.level], markersize=4, zorder=4)
    plot([last.spot], SHAPES[last.level], markersize=8.5, mec="white", mew=0.6, zorder=4)


def _legend(trails: Sequence[Trail], shades: Mapping[str, str]) -> style.Legend:
    legend: style.Legend = {
        "achievable": style.key("-", style.INK),
        "rated": style.key("--", linewidth=0.9),
        "ridge point": style.key("D", markersize=3),
    }
    drawn = {level for t in trails for dot in t.dots for level in (dot.spots if t.is_lone else [dot.level])}
    legend |= {f"by {level} bytes": style.key(SHAPES[level]) for level in LEVELS if level in drawn}
    for trail in trails:
        if trail.measured:
            legend[trail.name] = style.key("o", shades[trail.family], mfc="none")
        elif len(trail.dots) > 1 and trail.dots[0].note:
            legend[f"from {trail.dots[0].note}"] = style.key("o-", markersize=4)
            legend[f"to {trail.dots[-1].note}"] = style.key("o", markersize=8)
    return legend
