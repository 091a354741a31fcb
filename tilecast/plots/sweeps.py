"""A sweep's results: lines with error bands, bars, or a heat map."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator

from tilecast.errors import InputError
from tilecast.plots import style
from tilecast.plots.bar_chart import Bar, bar_chart
from tilecast.plots.labels import Labeller
from tilecast.plots.results import grouped
from tilecast.plots.style import INK, MUTED, POINTS_AN_INCH, SMALL_SIZE
from tilecast.readable import digits

MAX_LINES = 24
MAX_MARKED = 48  # a line of more points has only a few markers
MAX_NOTES = 12
WIDE = 12  # values that span a greater ratio get a logarithmic scale
RANGE, TOO_BIG = "80% range", "does not fit in memory"


class Reading(NamedTuple):
    """One result of a sweep. A `value` of None is a gap."""

    value: float | None
    x: float = 0
    y: float = 0  # a heat map's second input
    series: str = ""  # its line, its bar, or its heat map's panel
    span: tuple[float, float] | None = None  # an 80% range
    note: str = ""  # written beside it on a line, such as what changes there
    fits: bool = True


class Input(NamedTuple):
    """What an axis is called, and how it writes a value."""

    name: str
    text: Callable[[float], str] = style.number


@style.styled()
def lines(
    readings: Iterable[Reading], x: Input, value: str, *, title: str = "", subtitle: str = ""
) -> Figure:
    """The value against one input: a line for each series, in its error band."""
    readings = sorted(readings, key=lambda reading: reading.x)
    known = _known(readings)
    series = grouped(readings, lambda reading: reading.series)
    if len(series) > MAX_LINES:
        raise InputError(f"a figure holds up to {MAX_LINES} lines, not {len(series):,}; vary less at once")
    figure, [axes] = style.frame(title, subtitle)
    legend: dict[str, Artist] = {}
    for index, (name, own) in enumerate(series.items()):
        legend[name] = _draw_line(axes, own, index)
    legend.pop("", None)
    if any(reading.span for reading in known):
        legend[RANGE] = Patch(color=MUTED, alpha=0.2, linewidth=0)
    if not all(reading.fits for reading in known):
        legend[TOO_BIG] = style.key(shape="o", markerfacecolor="white")
    _scale_input(axes, sorted({reading.x for reading in readings}), x)
    _scale_value(axes, [end for reading in known for end in (reading.value or 0, *(reading.span or ()))])
    style.name_axes([axes], x.name, value)
    style.finish(figure, legend)
    if len(noted := [reading for reading in known if reading.note]) <= MAX_NOTES:
        labeller = Labeller(axes)
        for reading in noted:
            shade = style.colour(list(series).index(reading.series))
            labeller.beside((reading.x, reading.value or 0), reading.note, shade)
    return figure


@style.styled()
def bars(readings: Iterable[Reading], value: str, *, title: str = "", subtitle: str = "") -> Figure:
    """A bar for each reading, named by its series, with its range as a whisker."""
    readings = list(readings)
    ranged = any(reading.span for reading in _known(readings))
    drawn = [
        Bar(
            reading.series,
            {"" if reading.fits else TOO_BIG: reading.value or 0},
            "no answer" if reading.value is None else _figure(reading.value),
            reading.span,
        )
        for reading in readings
    ]
    remarks = {RANGE: style.key(INK, "|", "-", linewidth=0.9)} if ranged else {}
    return bar_chart(
        {"": drawn}, {"": style.colour(5), TOO_BIG: style.GREY}, value, title, subtitle, None, remarks
    )


@style.styled()
def heat_map(
    readings: Iterable[Reading], x: Input, y: Input, value: str, *, title: str = "", subtitle: str = ""
) -> Figure:
    """The value against two inputs: a panel for each series, on one colour scale."""
    readings = list(readings)
    values = [reading.value or 0 for reading in _known(readings)]
    xs, ys = (sorted({getattr(reading, axis) for reading in readings}) for axis in "xy")
    panels = grouped(readings, lambda reading: reading.series)
    figure, grid = style.frame(title, subtitle, list(panels), (7.6, 4.6) if len(panels) == 1 else (4.9, 3.9))
    low, high = min(values), max(values)
    scale = LogNorm(low, high) if _is_wide(values) else Normalize(low, high)
    places = [{value: place for place, value in enumerate(axis)} for axis in (xs, ys)]
    for axes, own in zip(grid, panels.values(), strict=True):
        cells, too_big = np.full((len(ys), len(xs)), np.nan), np.zeros((len(ys), len(xs)), bool)
        for reading in own:
            cell = places[1][reading.y], places[0][reading.x]
            cells[cell], too_big[cell] = np.nan if reading.value is None else reading.value, not reading.fits
        image = axes.imshow(cells, "cividis", scale, aspect="auto", origin="lower", interpolation="nearest")
        _veil(axes, too_big)
        axes.set(facecolor=style.FAINT, frame_on=True)
        axes.grid(False)
    key = figure.colorbar(image, ax=grid, label=value, aspect=30, pad=0.02)
    key.outline.set_visible(False)  # type: ignore[operator]
    key.ax.grid(False)
    if _is_wide(values):
        style.set_ticks(key.ax.yaxis, style.round_ticks(low, high), style.number)
    room = figure.get_figwidth() * POINTS_AN_INCH / min(len(panels), 3) * 0.7
    widest = max(style.extent(x.text(value)) for value in style.thinned(xs, 20))
    for axis, inputs, one, most in (grid[0].xaxis, xs, x, room / (widest + 6)), (grid[0].yaxis, ys, y, 16):
        kept = style.thinned(range(len(inputs)), most)
        axis.set_ticks(kept, [one.text(inputs[place]) for place in kept])
    style.name_axes(grid, x.name, y.name)
    legend: dict[str, Artist] = {}
    if not all(reading.fits for reading in readings):
        legend[TOO_BIG] = Patch(facecolor=style.GREY, edgecolor="white", hatch="////")
    if len(values) < len(panels) * len(xs) * len(ys):
        legend["no answer"] = Patch(color=style.FAINT)
    style.finish(figure, legend)
    _write_cells(grid, max(map(style.extent, map(_figure, (low, high)))))
    return figure


def _known(readings: Sequence[Reading]) -> list[Reading]:
    if known := [reading for reading in readings if reading.value is not None]:
        return known
    raise InputError("no row has that result, so there is nothing to draw")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) and value < 1e15 else digits(value)


def _is_wide(values: Sequence[float]) -> bool:
    return 0 < WIDE * min(values) < max(values)


def _draw_line(axes: Axes, readings: Sequence[Reading], index: int) -> Artist:
    shade, shape = style.colour(index), style.marker(index)
    xs = [reading.x for reading in readings]
    values = np.array([reading.value for reading in readings], dtype=float)
    spans = np.array([reading.span or (None, None) for reading in readings], dtype=float)
    axes.fill_between(xs, *spans.T, color=shade, alpha=0.15, linewidth=0)
    if len(readings) == 1:
        axes.plot(xs * 2, spans[0], color=shade, alpha=0.3, linewidth=5)
    every = math.ceil(len(xs) / 8) if len(xs) > MAX_MARKED else 1
    [line] = axes.plot(xs, values, marker=shape, color=shade, markevery=every, markersize=4.5)
    too_big = np.array([not reading.fits for reading in readings])
    axes.plot(np.array(xs)[too_big], values[too_big], shape, color=shade, mfc="white", markersize=5.5)
    return line


def _scale_input(axes: Axes, xs: Sequence[float], x: Input) -> None:
    """Ticks at the values swept, if those are evenly spaced on a linear or a logarithmic scale."""
    gaps = np.diff(xs)
    ratios = np.diff(np.log(xs)) if xs[0] > 0 else gaps
    if geometric := len(xs) > 2 and ratios.min() / ratios.max() > gaps.min() / gaps.max():
        gaps = ratios
    most = (
        0.75 * axes.figure.bbox.width * POINTS_AN_INCH / axes.figure.dpi / (style.extent(x.text(xs[-1])) + 14)
    )
    if geometric:
        margin = (xs[-1] / xs[0]) ** 0.04
        style.log_axis(axes.xaxis, xs[0] / margin, xs[-1] * margin, x.text)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(min(8, int(most)), integer=all(x == round(x) for x in xs)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: x.text(value)))
    if len(xs) == 1 or (len(xs) <= 24 and gaps.min() > gaps.mean() / 2.1):
        style.set_ticks(
            axes.xaxis, style.thinned(xs, most * (gaps.min() / gaps.mean() if len(gaps) else 1)), x.text
        )


def _scale_value(axes: Axes, values: Sequence[float]) -> None:
    if _is_wide(values):
        margin = (max(values) / min(values)) ** 0.06
        style.log_axis(axes.yaxis, min(values) / margin, max(values) * margin, style.number)
    else:
        axes.set_ylim(min(0, 1.08 * min(values)), max(0, 1.08 * max(values)) or 1)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: style.number(value)))


def _veil(axes: Axes, cells: np.ndarray) -> None:
    """Hatch the cells that are true, a run of a row at a time."""
    for row, flags in enumerate(cells):
        edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            look = {"fill": False, "hatch": "///", "edgecolor": (1, 1, 1, 0.45), "linewidth": 0}
            axes.add_patch(Rectangle((start - 0.5, row - 0.5), end - start, 1, **look))


def _write_cells(grid: Sequence[Axes], widest: float) -> None:
    """Each cell's value, if cells are large enough for it."""
    for axes in grid:
        image = axes.images[0]
        cells = np.ma.asarray(image.get_array())
        width, height = axes.bbox.size * POINTS_AN_INCH / axes.figure.dpi / cells.shape[::-1]
        if width > widest + 4 and height > SMALL_SIZE + 3:
            for (row, column), value in np.ma.ndenumerate(cells):
                shade = "white" if image.norm(value) < 0.55 else INK
                axes.text(column, row, _figure(value), color=shade, size=SMALL_SIZE, ha="center", va="center")
