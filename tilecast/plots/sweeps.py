"""A sweep's results: lines with error bands, or bars."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tilecast.errors import InputError
from tilecast.grouping import grouped
from tilecast.plots import style
from tilecast.plots.bar_chart import Bar, bar_chart
from tilecast.plots.labels import Labeller
from tilecast.plots.readings import TOO_BIG, Input, Reading, answered, is_wide, written
from tilecast.plots.style import INK, MUTED
from tilecast.readable import digits

MAX_LINES = 24
MAX_MARKED = 48  # a line of more points has only a few markers
MAX_NOTES = 12
RANGE = "80% range"


@style.styled()
def lines(
    readings: Iterable[Reading], x: Input, value: str, *, title: str = "", subtitle: str = ""
) -> Figure:
    """The value against one input: a line for each series, in its error band."""
    readings = sorted(readings, key=lambda reading: reading.x)
    known = answered(readings)
    series = grouped(readings, lambda reading: reading.series)
    if len(series) > MAX_LINES:
        raise InputError(f"a figure holds up to {MAX_LINES} lines, not {len(series):,}; vary less at once")
    figure, [axes] = style.frame(title, subtitle)
    legend: style.Legend = {}
    for index, (name, own) in enumerate(series.items()):
        legend[name] = _draw_line(axes, own, index, band=min(0.15, 0.5 / len(series)))
    legend.pop("", None)
    if any(reading.span for reading in known):
        legend[RANGE] = Patch(color=MUTED, alpha=0.2, linewidth=0)
    if not all(reading.fits for reading in known):
        legend[TOO_BIG] = style.key("o", markerfacecolor="white")
    xs = sorted({reading.x for reading in readings})
    _scale_input(axes, xs, x, common=len(xs) == max(map(len, series.values())))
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
    ranged = any(reading.span for reading in answered(readings))
    drawn = [
        Bar(
            reading.series,
            {"" if reading.fits else TOO_BIG: reading.value or 0},
            "no answer" if reading.value is None else _with_range(reading.value, reading.span),
            reading.span,
        )
        for reading in readings
    ]
    remarks = {RANGE: style.key("|-", INK, linewidth=0.9)} if ranged else {}
    shades = {"": style.colour(5), TOO_BIG: style.GREY}
    return bar_chart({"": drawn}, shades, value, title, subtitle, remarks=remarks)


def _with_range(value: float, span: tuple[float, float] | None) -> str:
    return f"{written(value)} ({'-'.join(map(digits, span))})" if span else written(value)


def _draw_line(axes: Axes, readings: Sequence[Reading], index: int, band: float) -> Artist:
    shade, shape = style.colour(index), style.marker(index)
    xs = [reading.x for reading in readings]
    values = np.array([reading.value for reading in readings], dtype=float)
    spans = np.array([reading.span or (None, None) for reading in readings], dtype=float)
    axes.fill_between(xs, *spans.T, color=shade, alpha=band, linewidth=0)
    if len(readings) == 1:
        axes.plot(xs * 2, spans[0], color=shade, alpha=0.3, linewidth=5)
    every = math.ceil(len(xs) / 8) if len(xs) > MAX_MARKED else 1
    [line] = axes.plot(xs, values, marker=shape, color=shade, markevery=every, markersize=4.5)
    too_big = np.array([not reading.fits for reading in readings])
    axes.plot(np.array(xs)[too_big], values[too_big], shape, color=shade, mfc="white", markersize=5.5)
    return line


def _scale_input(axes: Axes, xs: Sequence[float], x: Input, common: bool) -> None:
    """Ticks at the values swept, if they are `common` to all lines and about evenly spaced."""
    gaps = np.diff(xs)
    ratios = np.diff(np.log(xs)) if xs[0] > 0 else gaps
    if geometric := len(xs) > 2 and ratios.min() / ratios.max() > gaps.min() / gaps.max():
        gaps = ratios
    most = style.in_points(axes)[0] / (max(style.extent(x.text(end)) for end in (xs[0], xs[-1])) + 14)
    if geometric:
        margin = (xs[-1] / xs[0]) ** 0.04
        style.log_axis(axes.xaxis, xs[0] / margin, xs[-1] * margin, x.text)
    else:
        style.plain_axis(axes.xaxis, min(9, most), x.text, whole=all(value == round(value) for value in xs))
    if len(xs) == 1 or (common and len(xs) <= 24 and gaps.min() > gaps.mean() / 2.1):
        evenness = gaps.min() / gaps.mean() if len(gaps) else 1
        style.set_ticks(axes.xaxis, style.thinned(xs, most * evenness), x.text)


def _scale_value(axes: Axes, values: Sequence[float]) -> None:
    if is_wide(values):
        margin = (max(values) / min(values)) ** 0.06
        style.log_axis(axes.yaxis, min(values) / margin, max(values) * margin)
    else:
        axes.set_ylim(min(0, 1.08 * min(values)), max(0, 1.08 * max(values)) or 1)
        style.plain_axis(axes.yaxis, 8)
