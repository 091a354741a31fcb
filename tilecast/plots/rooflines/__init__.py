"""The roofline: each GPU's roofs, with kernels, a model step's operations or a profile under them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tilecast.errors import InputError, require_choice
from tilecast.explain.remedies import gpu_of
from tilecast.grouping import grouped
from tilecast.hw_profiles import Gpu, GpuLike, load_gpu
from tilecast.model.dtypes import peak_flops
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Step
from tilecast.plots import style
from tilecast.plots.labels import Labeller, Spot
from tilecast.plots.rooflines.ceilings import BAND_ALPHA, LLC, SHADES, TERA, Ceilings, slopes_of
from tilecast.plots.rooflines.trails import Dot, Mark, Part, Trail, dtypes_of, trails_of
from tilecast.plots.style import INK, MUTED

LEVEL_NAMES = {"hbm": ["HBM"], "llc": [LLC], "l2": ["L2"], "sram": ["SRAM"], "all": list(SHADES)}
HEADROOM = 0.3  # inches above the highest roof, for its labels
WIDE = 6  # inches; a narrower panel needs a longer flat roof for its label
MAX_TRAILS = 24
MAX_DOTTED = 24  # a longer trail has dots only at its ends
TINTS = (1, 0.0), (0, 0.65), (1, 0.7), (1, 0.35)  # how far each series' colour goes to white (1) or black
ALARM = "#c1121f"
RING: dict[str, Any] = {"color": ALARM, "mfc": "none", "mew": 1.6}


@style.styled()
def roofline(
    results: Iterable[Estimate | Step | Mark | Part] = (),
    *,
    gpus: Iterable[GpuLike] = (),
    title: str = "Roofline",
    subtitle: str = "",
    size: tuple[float, float] | None = None,
    levels: Iterable[str] = (),
) -> Figure:
    """One panel, of `size` inches, for each GPU that has a result or is in `gpus`.

    A step that is alone on its panel shows each operation. One or two series of steps show their matrix work
    by kind, and more show whole steps. `levels` picks the levels of memory: hbm, llc, l2, sram or all.
    """
    chosen, results = _levels_named(levels), list(results)
    profiles = grouped((one for one in results if isinstance(one, Part)), lambda part: part.gpu)
    given = (one if isinstance(one, Mark) else Mark(one) for one in results if not isinstance(one, Part))
    marks: dict[Gpu, list[Mark]] = {load_gpu(gpu): [] for gpu in (*gpus, *profiles)}
    marks |= grouped(given, lambda mark: gpu_of(mark.result))
    if not marks:
        raise InputError("a roofline needs a result or a GPU")
    trails = [trails_of(own, profiles.get(gpu, ())) for gpu, own in marks.items()]
    if (most := max(sum(bool(trail.name) for trail in own) for own in trails)) > MAX_TRAILS:
        raise InputError(f"a roofline holds up to {MAX_TRAILS} series, not {most:,}; vary less at once")
    every_trail = [trail for own in trails for trail in own]
    drawn = [(trail, dot, _spots(trail, dot, chosen)) for trail in every_trail for dot in trail.dots]
    used = {level for *_, spots in drawn for level in spots}
    roofed = {"HBM", *used, *(chosen or [LLC])} if drawn or chosen else set(SHADES)
    ceilings = []
    for (gpu, its_marks), own in zip(marks.items(), trails, strict=True):
        dtypes = {dtype for mark in its_marks for dtype in dtypes_of(mark.result)}
        dtypes |= {dot.part.dtype for trail in own for dot in trail.dots if dot.part.dtype}
        ceilings.append(Ceilings(gpu, dtypes, roofed))
    # A label names a lone prediction, so only trails and measurements need markers of their own.
    families = dict.fromkeys(t.family for t in every_trail if len(t.dots) > 1 or t.measured)
    shapes = {family: style.marker(index) for index, family in enumerate(families)}

    size = size or ((8.4, 5.2) if len(marks) == 1 else (4.7, 4.5))
    figure, grid = style.frame(title, subtitle, [gpu.label for gpu in marks], size)
    _scale(grid[0], ceilings, [spot for *_, spots in drawn for spot in spots.values()], size)
    panels = list(zip(grid, ceilings, trails, strict=True))
    for axes, roofs, own in panels:
        roofs.draw(axes)
        for trail in own:
            _draw_trail(axes, trail, shapes.get(trail.family, "o"), chosen)
    style.name_axes(grid, "arithmetic intensity (FLOP/byte)", "work done (TFLOP/s)")
    style.finish(figure, _legend(every_trail, used, shapes))
    for axes, roofs, own in panels:
        roofs.label(axes, labeller := Labeller(axes))
        for trail in own:
            last = trail.dots[-1]
            if trail.name and (last.share or not trail.measured) and (spots := _spots(trail, last, chosen)):
                labeller.beside(next(iter(spots.values())), trail.name, INK, _size(trail, last) / 2)
    return figure


def _levels_named(names: Iterable[str]) -> list[str]:
    levels = []
    for name in names.split(",") if isinstance(names, str) else names:
        require_choice("levels", name := name.strip().lower(), LEVEL_NAMES)
        levels += LEVEL_NAMES[name]
    return levels


def _spots(trail: Trail, dot: Dot, chosen: Sequence[str]) -> dict[str, Spot]:
    """By default, at the farthest level that it uses. A lone call is also shown at its busiest level."""
    spots = dot.part.spots
    if not chosen:
        chosen, loads = list(spots)[:1], dot.part.loads
        if loads and len(trail.dots) == 1 and not (trail.measured or dot.part.group):
            chosen = [*chosen, max(loads, key=loads.__getitem__)]
    return {level: spot for level, spot in spots.items() if level in chosen}


def _scale(
    axes: Axes, ceilings: Sequence[Ceilings], spots: Sequence[Spot], size: tuple[float, float]
) -> None:
    """Room for every point and ridge, and for the labels of the slopes and the peaks."""
    wide, height = size[0] > WIDE, size[1] - 1
    xs = [x for x, _ in spots] + [
        ridge * k for roofs in ceilings for ridge in roofs.ridges for k in (0.15, 5 if wide else 20)
    ]
    peaks = [peak.rated for roofs in ceilings for peak in roofs.peaks]
    ys = [y for _, y in spots] + [0.06 * min(peaks), max(peaks)]
    low, high = min(ys) / 2, max(ys)
    style.log_axis(axes.xaxis, min(xs) / 2.5, max(xs) * 3)
    style.log_axis(axes.yaxis, low, high * (high / low) ** (HEADROOM / (height - HEADROOM)))


def _size(trail: Trail, dot: Dot) -> float:
    """A part's area grows with its share of the time. A trail ends in a large dot."""
    if dot.share is not None:
        return math.sqrt(20 + 230 * dot.share)
    if trail.measured:
        return 6 if len(trail.dots) <= MAX_DOTTED else 3.5
    return 9 if dot is trail.dots[-1] else 5


def _tint(shade: str, shape: str) -> str:
    """In a cloud of measurements, shapes alone would not tell the series apart."""
    towards, share = TINTS[style.MARKERS.index(shape) % len(TINTS)]
    red, green, blue = (part + share * (towards - part) for part in to_rgb(shade))
    return to_hex((red, green, blue))


def _is_extrapolated(dot: Dot) -> bool:
    return dot.part.extrapolated_us > dot.part.time_us / 2


def _draw_trail(axes: Axes, trail: Trail, shape: str, chosen: Sequence[str]) -> None:
    """Dots that look alike are drawn together, as a table of measurements may have thousands."""
    placed = [(dot, level, spot) for dot in trail.dots for level, spot in _spots(trail, dot, chosen).items()]
    if len(trail.dots) == 1 and len(placed) > 1:
        axes.plot(*zip(*(spot for *_, spot in placed), strict=True), color=style.GREY, linewidth=0.8)
        for dot, level, (x, y) in placed[
            1:
        ]:  # so that it is not read against the roof that it happens to touch
            ceiling = min(
                x * slopes_of(dot.part.gpu)[level].rated,
                peak_flops(dot.part.gpu, dot.part.dtype or "fp32") / TERA,
            )
            axes.plot([x, x], [y, ceiling], ":", color=SHADES[level], linewidth=1)
    elif not trail.measured:
        for level, own in grouped(placed, lambda one: one[1]).items():
            axes.plot(*zip(*(spot for *_, spot in own), strict=True), color=SHADES[level], lw=1, alpha=0.6)
        if len(trail.dots) > MAX_DOTTED:
            placed = [one for one in placed if one[0] is trail.dots[0] or one[0] is trail.dots[-1]]

    def look(one: tuple[Dot, str, Spot]) -> tuple[str, float, str, str, bool]:
        dot, shade = one[0], SHADES[one[1]]
        face, edge = (
            (_tint(shade, shape), INK)
            if trail.measured
            else ("white", shade)
            if _is_extrapolated(dot)
            else (shade, "white")
        )
        return (
            shape if dot.part.flops else "<",
            _size(trail, dot),
            face,
            edge,
            trail.measured and bool(dot.part.excess),
        )

    for (marker, size, face, edge, above), own in grouped(placed, look).items():
        xs, ys = zip(*(spot for *_, spot in own), strict=True)
        width = 0.5 if edge == "white" or size < 4 else 1.3
        axes.plot(xs, ys, marker, ms=size, mfc=face, mec=edge, mew=width, zorder=5 - size / 20)
        if above:
            axes.plot(xs, ys, "o", ms=size + 8, zorder=5, **RING)


def _legend(trails: Sequence[Trail], levels: set[str], shapes: Mapping[str, str]) -> style.Legend:
    predicted = [dot for trail in trails if not trail.measured for dot in trail.dots]
    measured = [dot for trail in trails if trail.measured for dot in trail.dots]
    shade = SHADES[next(iter(levels))] if len(levels) == 1 else MUTED
    legend: style.Legend = {"rated to achievable": Patch(color=MUTED, alpha=2 * BAND_ALPHA, linewidth=0)}
    if len(levels) > 1:
        legend |= {f"by {level} bytes": style.key("o-", SHADES[level]) for level in SHADES if level in levels}
    if not all(map(_is_extrapolated, predicted)):
        legend["predicted"] = style.key("o", shade, markersize=6)
    if any(map(_is_extrapolated, predicted)):
        legend["extrapolated"] = style.key("o", shade, markersize=6, mfc="white", mew=1.3)
    for trail in trails:
        if trail.measured:
            name = "measured" if trail.dots[0].share else trail.name
            legend[name] = style.key(
                shape := shapes[trail.family], _tint(shade, shape), markersize=6, mec=INK, mew=1.3
            )
        elif len(trail.dots) > 1 and trail.dots[0].note:
            legend[f"from {trail.dots[0].note}"] = style.key("o-", shade, markersize=4, linewidth=1)
            legend[f"to {trail.dots[-1].note}"] = style.key("o", shade, markersize=8)
    if not all(dot.part.flops for dot in measured):
        legend["no FLOPs: bandwidth only"] = style.key("<", shade, markersize=6, mec=INK, mew=1.3)
    if any(dot.part.excess for dot in measured):
        legend["above its roof: check it"] = style.key("o", ALARM, markersize=9, mfc="none", mew=1.6)
    return legend
