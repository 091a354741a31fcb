"""A sweep over two inputs as a heat map."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch, Rectangle

from tilecast.grouping import grouped
from tilecast.plots import style
from tilecast.plots.readings import TOO_BIG, Input, Reading, answered, is_wide, written
from tilecast.plots.style import INK, SMALL_SIZE

MAX_ROW_TICKS = 16


@style.styled()
def heat_map(
    readings: Iterable[Reading], x: Input, y: Input, value: str, *, title: str = "", subtitle: str = ""
) -> Figure:
    """The value against two inputs: a panel for each series, on one colour scale."""
    readings = list(readings)
    values = [reading.value or 0 for reading in answered(readings)]
    panels = grouped(readings, lambda reading: reading.series)
    size = (7.6, 4.6) if len(panels) == 1 else (5.2, 4.0)
    figure, grid = style.frame(title, subtitle, list(panels), size, shared=False)
    low, high = min(values), max(values)
    scale = LogNorm(low, high) if is_wide(values) else Normalize(low, high)
    images = [_draw(axes, own, x, y, scale) for axes, own in zip(grid, panels.values(), strict=True)]
    key = figure.colorbar(images[0], ax=grid, label=value, aspect=30, pad=0.02)
    key.ax.spines["outline"].set_visible(False)
    if is_wide(values):
        style.set_ticks(key.ax.yaxis, style.round_ticks(low, high), style.number)
    style.name_axes(grid, x.name, y.name)
    legend: style.Legend = {}
    if not all(reading.fits for reading in readings):
        legend[TOO_BIG] = Patch(facecolor=style.GREY, edgecolor="white", hatch="////")
    if any(np.ma.is_masked(image.get_array()) for image in images):
        legend["no answer"] = Patch(color=style.FAINT)
    style.finish(figure, legend)
    widest = style.extent(max(map(written, values), key=len))
    for axes, image in zip(grid, images, strict=True):
        _write_cells(axes, image, widest)
    return figure


def _draw(axes: Axes, readings: Sequence[Reading], x: Input, y: Input, scale: Normalize) -> AxesImage:
    xs, columns = np.unique([reading.x for reading in readings], return_inverse=True)
    ys, rows = np.unique([reading.y for reading in readings], return_inverse=True)
    cells, too_big = np.full((len(ys), len(xs)), np.nan), np.zeros((len(ys), len(xs)), bool)
    cells[rows, columns] = np.array([reading.value for reading in readings], dtype=float)
    too_big[rows, columns] = [not reading.fits for reading in readings]
    image = axes.imshow(cells, "cividis", scale, aspect="auto", origin="lower", interpolation="nearest")
    _veil(axes, too_big)
    axes.set_facecolor(style.FAINT)
    axes.grid(False)
    names = [list(map(one.text, inputs.tolist())) for one, inputs in ((x, xs), (y, ys))]
    across = 0.85 * style.in_points(axes)[0] / (style.extent(max(names[0], key=len)) + 8)
    for axis, own, most in (axes.xaxis, names[0], across), (axes.yaxis, names[1], MAX_ROW_TICKS):
        axis.set_ticks(style.thinned(range(len(own)), most), style.thinned(own, most))
    return image


def _veil(axes: Axes, cells: np.ndarray) -> None:
    """Hatch the cells that are true, a run of a row at a time."""
    for row, flags in enumerate(cells):
        edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            run = axes.add_patch(Rectangle((start - 0.5, row - 0.5), end - start, 1))
            run.set(fill=False, hatch="///", edgecolor=(1, 1, 1, 0.45), linewidth=0)


def _write_cells(axes: Axes, image: AxesImage, widest: float) -> None:
    """Each cell's value, if the cells are large enough for it."""
    cells = np.asarray(image.get_array())
    width, height = np.divide(style.in_points(axes), cells.shape[::-1])
    if width < widest + 4 or height < SMALL_SIZE + 4:
        return
    levels = np.asarray(image.norm(cells))
    for row, column in np.argwhere(~np.isnan(cells)):
        value, level = cells[row, column], levels[row, column]
        backing = {"color": image.cmap(level), "pad": 1, "linewidth": 0}  # keeps the hatching off the digits
        look = {"color": "white" if level < 0.55 else INK, "size": SMALL_SIZE, "bbox": backing}
        axes.text(column, row, written(value), look, ha="center", va="center")
