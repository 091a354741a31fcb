"""The roofline: each GPU's ceilings, with kernels or a model step's operations under them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Polygon

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu, GpuLike, load_gpu
from tilecast.model.dtypes import peak_flops
from tilecast.model.estimate import Estimate, Traffic
from tilecast.model.llm import Step
from tilecast.plots import style
from tilecast.plots.labels import Labeller, Spot
from tilecast.plots.results import GROUPS, LEVELS, Total, gpu_label, gpu_of, grouped, level_bytes, totals
from tilecast.plots.style import INK, MUTED
from tilecast.readable import digits, percent

TERA = 1e12
SHAPES = dict(zip(LEVELS, "os^", strict=True))
MATRIX_GROUPS = ("matmul", "attention", "experts")
BAND = "#f0f2f5"
MAX_SERIES = 24
MAX_DOTTED = 24  # a longer trail is a plain line


class Mark(NamedTuple):
    """A result on the roofline. Those of one series on one GPU are joined in a trail."""

    result: Estimate | Step
    series: str = ""
    note: str = ""  # its place on its trail, such as "batch 64"
    measured_us: float | None = None  # makes it a measured point, drawn hollow at this time


class _Dot(NamedTuple):
    flops: float
    traffic: Traffic
    time_us: float
    note: str = ""

    @property
    def spots(self) -> dict[str, Spot]:
        """FLOPs a byte and TFLOP/s, for each level that it uses, the farthest first."""
        rate = 1e6 * self.flops / self.time_us / TERA
        return {level: (self.flops / n, rate) for level, n in level_bytes(self.traffic).items() if n >= 1}

    @property
    def spot(self) -> Spot:
        return next(iter(self.spots.values()))


class _Trail(NamedTuple):
    name: str
    family: str  # those of one family share a colour
    dots: list[_Dot]
    measured: bool = False


class _Roof(NamedTuple):
    """A ceiling, in TB/s or TFLOP/s."""

    name: str
    rated: float
    achievable: float

    def text(self, unit: str) -> str:
        reached = f"{digits(self.achievable)} of " * (self.achievable < self.rated)
        return f"{self.name}: {reached}{digits(self.rated)} {unit}"


class _Panel(NamedTuple):
    slopes: list[_Roof]
    peaks: list[_Roof]  # the highest first
    trails: list[_Trail]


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

    A step that is alone on its panel shows each operation; several show their matrix work by kind.
    """
    marks = [mark if isinstance(mark, Mark) else Mark(mark) for mark in results]
    by_gpu: dict[Gpu, list[Mark]] = {load_gpu(gpu): [] for gpu in gpus}
    by_gpu |= grouped(marks, lambda mark: gpu_of(mark.result))
    if not by_gpu:
        raise InputError("a roofline needs a result or a GPU")
    panels = [_panel(gpu, own) for gpu, own in by_gpu.items()]
    trails = [trail for panel in panels for trail in panel.trails]
    families = list(dict.fromkeys(trail.family for trail in trails))
    if (most := max(len(panel.trails) for panel in panels)) > MAX_SERIES:
        raise InputError(f"a roofline holds up to {MAX_SERIES} series, not {most:,}; vary less at once")
    size = size or ((8.4, 5.2) if len(panels) == 1 else (4.7, 4.5))
    figure, grid = style.frame(title, subtitle, [gpu_label(gpu) for gpu in by_gpu], size)
    _scale(grid[0], panels)
    for axes, panel in zip(grid, panels, strict=True):
        _draw_roofs(axes, panel)
        for trail in panel.trails:
            _draw_trail(axes, trail, style.colour(families.index(trail.family)))
    per = "byte" if any(len(trail.dots) == 1 and not trail.measured for trail in trails) else "HBM byte"
    style.name_axes(grid, f"arithmetic intensity (FLOPs per {per})", "useful work (TFLOP/s)")
    style.finish(figure, _legend(trails, families))
    for axes, panel in zip(grid, panels, strict=True):
        _label(axes, panel, families)
    return figure


def _panel(gpu: Gpu, marks: Sequence[Mark]) -> _Panel:
    measured = gpu.measured
    bandwidths = gpu.hbm_bandwidth, gpu.l2_bandwidth, gpu.sram_bandwidth
    shares = measured.hbm_efficiency, measured.l2_efficiency, 1.0
    slopes = [
        _Roof(level, rate / TERA, share * rate / TERA)
        for level, rate, share in zip(LEVELS, bandwidths, shares, strict=True)
    ]
    dtypes = sorted({dtype for mark in marks for dtype in _dtypes(mark.result)}) or ["bf16"]
    rates = grouped(dtypes, lambda dtype: peak_flops(gpu, dtype) / TERA)
    peaks = [
        _Roof("/".join(rates[rate]), rate, rate * measured.tensor_efficiency)
        for rate in sorted(rates, reverse=True)
    ]
    return _Panel(slopes, peaks, list(_trails(marks)))


def _dtypes(result: Estimate | Step) -> set[str]:
    if isinstance(result, Estimate):
        return {result.workload.dtype}
    return {op.estimate.workload.dtype for op in result.operations if op.group in MATRIX_GROUPS}


def _trails(marks: Sequence[Mark]) -> Iterator[_Trail]:
    predicted = [mark for mark in marks if mark.measured_us is None]
    for series, own in grouped(predicted, _series).items():
        if len(predicted) == 1 and isinstance(step := own[0].result, Step):
            yield from _operations(step)
            continue
        parts = [part for mark in own for part in _parts(mark)]
        for group, dots in grouped(parts, lambda part: part[0]).items():
            name = ": ".join(filter(None, (series, group)))
            yield _Trail(name, series or group, [dot for _, dot in dots])
    for series, own in grouped([mark for mark in marks if mark.measured_us], _series).items():
        dots = [_Dot(mark.result.flops, mark.result.traffic, mark.measured_us or 0) for mark in own]
        if dots := [dot for dot in dots if dot.flops]:
            yield _Trail(f"{series} measured".strip(), series, dots, measured=True)


def _series(mark: Mark) -> str:
    return mark.series or (mark.result.impl if isinstance(mark.result, Estimate) else "")


def _parts(mark: Mark) -> Iterator[tuple[str, _Dot]]:
    """A kernel whole, or a step's matrix work by kind."""
    if isinstance(result := mark.result, Step):
        matrices = [op for op in result.operations if op.group in MATRIX_GROUPS]
        yield from (
            (part.name, _dot(part, mark.note)) for part in totals(matrices, lambda op: GROUPS[op.group])
        )
    elif result.flops:
        yield "", _Dot(result.flops, result.traffic, result.time_us, mark.note)


def _operations(step: Step) -> Iterator[_Trail]:
    """Each operation that does arithmetic, the longest first. The many element-wise passes count as one."""
    parts = totals(step.operations, lambda op: op.name if op.group in MATRIX_GROUPS else GROUPS[op.group])
    for part in sorted(parts, key=lambda part: -part.time_us):
        if part.flops:
            yield _Trail(f"{part.name} {percent(part.time_us / step.time_us)}", part.group, [_dot(part)])


def _dot(part: Total, note: str = "") -> _Dot:
    return _Dot(part.flops, part.traffic, part.time_us, note)


def _scale(axes: Axes, panels: Sequence[_Panel]) -> None:
    """Room for every point and ridge, and for the slopes' labels."""
    dots = [dot for panel in panels for trail in panel.trails for dot in trail.dots]
    spots = [spot for dot in dots for spot in dot.spots.values()]
    ridges = [peak.rated / slope.rated for panel in panels for peak in panel.peaks for slope in panel.slopes]
    peaks = [peak.rated for panel in panels for peak in panel.peaks]
    xs, ys = [x for x, _ in spots], [y for _, y in spots]
    style.log_axis(
        axes.xaxis, min(min(ridges) / 10, *xs, 1e9) / 2, max(5 * max(ridges), *xs, 0) * 3, style.number
    )
    low, high = min(min(peaks) / 25, *ys, 1e9) / 2, max(peaks)
    style.log_axis(axes.yaxis, low, high * (high / low) ** 0.1, style.number)


def _draw_roofs(axes: Axes, panel: _Panel) -> None:
    """Each ceiling is a band, from what is achievable up to what is rated."""
    (left, right), top, hbm, sram = axes.get_xlim(), panel.peaks[0], panel.slopes[0], panel.slopes[-1]
    for slope in panel.slopes:
        lines = [
            [(left, left * rate), (peak / rate, peak)] for rate, peak in zip(slope[1:], top[1:], strict=True)
        ]
        _draw_band(axes, *lines)
        axes.plot(*zip(*(line[1] for line in lines), strict=True), "D", color=MUTED, markersize=3)
    for peak in panel.peaks:
        _draw_band(axes, *([(y / rate, y), (right, y)] for y, rate in zip(peak[1:], sram[1:], strict=True)))
    xs = left, top.achievable / hbm.achievable, right
    axes.plot(xs, [min(top.achievable, x * hbm.achievable) for x in xs], color=INK, lw=1.8)


def _draw_band(axes: Axes, rated: Sequence[Spot], achievable: Sequence[Spot]) -> None:
    axes.add_patch(Polygon([*rated, *reversed(achievable)], color=BAND, linewidth=0, zorder=0))
    axes.plot(*zip(*rated, strict=True), "--", color=MUTED, lw=0.8)
    axes.plot(*zip(*achievable, strict=True), color=MUTED, lw=1.1)


def _draw_trail(axes: Axes, trail: _Trail, shade: str) -> None:
    xs, ys = zip(*(dot.spot for dot in trail.dots), strict=True)
    if trail.measured:
        size, alpha, order = (11, 1.0, 5) if len(xs) <= MAX_DOTTED else (4, 0.45, 3)
        axes.plot(xs, ys, "o", color=shade, mfc="none", markersize=size, mew=0.9, alpha=alpha, zorder=order)
    elif len(xs) > 1:
        every = 1 if len(xs) <= MAX_DOTTED else len(xs) - 1
        axes.plot(xs, ys, "o-", color=shade, markevery=every, markersize=4, lw=1.5, zorder=4)
        axes.plot(xs[-1], ys[-1], "o", color=shade, markersize=8, mec="white", zorder=4)
    else:
        spots = trail.dots[0].spots
        axes.plot(*zip(*spots.values(), strict=True), color=shade, lw=0.8, alpha=0.45)
        for level, spot in reversed(spots.items()):
            size, alpha = (8.5, 1.0) if spot == (xs[0], ys[0]) else (5.5, 0.7)
            axes.plot(
                *spot,
                SHAPES[level],
                color=shade,
                markersize=size,
                alpha=alpha,
                mec="white",
                mew=0.6,
                zorder=4,
            )


def _legend(trails: Sequence[_Trail], families: Sequence[str]) -> dict[str, Artist]:
    legend: dict[str, Artist] = {
        "achievable": style.key(INK, line="-"),
        "rated": style.key(line="--", lw=0.9),
        "ridge point": style.key(shape="D", markersize=3),
    }
    for trail in trails:
        if trail.measured:
            legend[trail.name] = style.key(style.colour(families.index(trail.family)), "o", mfc="none")
        elif len(trail.dots) == 1:
            legend |= {f"by {level} bytes": style.key(shape=shape) for level, shape in SHAPES.items()}
        elif trail.dots[0].note:
            legend[f"from {trail.dots[0].note}"] = style.key(shape="o", line="-", markersize=4)
            legend[f"to {trail.dots[-1].note}"] = style.key(shape="o", markersize=8)
    return legend


def _label(axes: Axes, panel: _Panel, families: Sequence[str]) -> None:
    labeller, top = Labeller(axes), panel.peaks[0]
    (left, right), bottom = axes.get_xlim(), axes.get_ylim()[0]
    for slope in panel.slopes:
        ridge = top.rated / slope.rated
        labeller.beside(
            (ridge, top.rated), f"{ridge:,.0f}" if ridge >= 10 else digits(ridge), MUTED, above=True
        )
    for peak in panel.peaks:
        labeller.along([(left, peak.rated), (right, peak.rated)], peak.text("TFLOP/s"), MUTED, at_end=True)
    for slope in reversed(panel.slopes):
        start = max(left, bottom / slope.rated)
        line = (start, start * slope.rated), (top.rated / slope.rated, top.rated)
        labeller.along(line, slope.text("TB/s"), MUTED)
    for trail in panel.trails:
        if not trail.measured:
            labeller.beside(trail.dots[-1].spot, trail.name, style.colour(families.index(trail.family)))
