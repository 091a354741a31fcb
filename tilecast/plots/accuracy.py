"""Predicted against measured times."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tilecast.errors import InputError
from tilecast.grouping import grouped
from tilecast.plots import style
from tilecast.plots.style import MUTED, SMALL_SIZE
from tilecast.readable import TIME_UNITS, counted

BAND = 0.1
MAX_LABELS = 14  # the smallest series past these are drawn as one
OTHERS = "others"


@style.styled()
def predicted_against_measured(
    predicted_us: Sequence[float],
    measured_us: Sequence[float],
    labels: Sequence[str] | None = None,
    panels: Sequence[str] | None = None,
    *,
    title: str = "Predicted against measured",
    subtitle: str = "",
) -> Figure:
    """A point for each row. A row's label picks its colour, and its entry in `panels` its panel."""
    count = len(predicted_us)
    labels, panels = ([""] * count if names is None else list(names) for names in (labels, panels))
    if not count == len(measured_us) == len(labels) == len(panels):
        raise InputError("the predicted and measured times, labels and panels must be as many as each other")
    times = np.array([measured_us, predicted_us], dtype=float)
    if not (count and np.isfinite(times).all() and times.min() > 0):
        raise InputError("there must be a row with a measured time to draw, and every time must be above 0")
    errors = np.abs(times[1] / times[0] - 1)
    unit, scale = style.unit_for([math.sqrt(times.min() * times.max()) / 10], TIME_UNITS)
    times /= scale

    by_label = _pooled(grouped(range(count), labels.__getitem__))
    by_panel = grouped(range(count), panels.__getitem__)
    panel_size = (6.8, 5.6) if len(by_panel) == 1 else (4.2, 4.0)
    figure, grid = style.frame(title, subtitle, list(by_panel), panel_size)
    margin = 1.3 * (times.max() / times.min()) ** 0.03
    ends = np.array([times.min() / margin, times.max() * margin])
    for axis in grid[0].xaxis, grid[0].yaxis:
        style.log_axis(axis, ends[0], ends[1])
    size, legend = 6.0 if count < 100 else 3.2, style.Legend()
    for index, (label, rows) in enumerate(by_label.items()):
        shade, shape = style.colour(index), style.marker(index)
        for axes, inside in zip(grid, by_panel.values(), strict=True):
            points = times[:, np.intersect1d(rows, inside)]
            axes.plot(*points, shape, color=shade, markersize=size, alpha=0.65, markeredgewidth=0)
        if label:
            score = f"{errors[rows].mean():.1%} on {counted(len(rows), 'row')}"
            legend[f"{style.shown(label, 30)}: {score}"] = style.key(shape, shade)
    for axes, inside in zip(grid, by_panel.values(), strict=True):
        _draw_reference(axes, ends, errors[inside])
    legend[f"within {BAND:.0%}"] = Patch(color=MUTED, alpha=0.18, linewidth=0)
    style.name_axes(grid, f"measured ({unit})", f"predicted ({unit})")
    return style.finish(figure, legend)


def _pooled(series: dict[str, list[int]]) -> dict[str, list[int]]:
    if len(series) <= MAX_LABELS:
        return series
    largest = sorted(series, key=lambda label: -len(series[label]))[: MAX_LABELS - 1]
    rest = [row for label, rows in series.items() if label not in largest for row in rows]
    return {label: series[label] for label in largest} | {OTHERS: rest}


def _draw_reference(axes: Axes, ends: np.ndarray, errors: np.ndarray) -> None:
    axes.fill_between(ends, ends * (1 - BAND), ends * (1 + BAND), color=MUTED, alpha=0.18, linewidth=0)
    axes.plot(ends, ends, color=MUTED, linewidth=0.6, zorder=1)
    score = (
        f"{counted(len(errors), 'row')}\nmean absolute error {errors.mean():.1%}\n"
        f"{(errors <= BAND).mean():.0%} within {BAND:.0%}"
    )
    axes.text(0.03, 0.97, score, size=SMALL_SIZE, va="top", linespacing=1.4, transform=axes.transAxes)
