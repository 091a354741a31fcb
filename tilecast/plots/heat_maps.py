"""A sweep over two inputs as a heat map."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch, Rectangle
from matplotlib.transforms import Bbox

from tilecast.grouping import grouped
from tilecast.plots import style
from tilecast.plots.readings import TOO_BIG, Input, Reading, answered, is_wide, written
from tilecast.plots.style import INK, SMALL_SIZE

MAX_ROW_TICKS = 16
MANY_EDGES = 150  # from which the lines between regions are thin
MAX_TRIES = 40  # places for a region's name
BEST = "#e8431f"
NAME_BACKING = {"boxstyle": "round,pad=0.15", "facecolor": "white", "linewidth": 0}


@style.styled()
def heat_map(
    readings: Iterable[Reading],
    x: Input,
    y: Input,
    value: str,
    *,
    title: str = "",
    subtitle: str = "",
    best: Literal["lowest", "highest"] | None = None,
) -> Figure:
    """The value against two inputs: a panel for each series, on one colour scale.

    Cells with different notes, such as their bounds, are parted by a line. Each panel's `best` cell is boxed.
    """
    readings = list(readings)
    values = [reading.value or 0 for reading in answered(readings)]
    panels = grouped(readings, lambda reading: reading.series)
    size = (7.6, 4.6) if len(panels) == 1 else (5.2, 4.0)
    figure, grid = style.frame(title, subtitle, list(panels), size, shared=False)
    low, high = min(values), max(values)
    scale = LogNorm(low, high) if is_wide(values) else Normalize(low, high)
    images = [_draw(axes, own, x, y, scale) for axes, own in zip(grid, panels.values(), strict=True)]
    notes = [_part_regions(axes, own) for axes, own in zip(grid, panels.values(), strict=True)]
    boxed = [best and _box_best(axes, own, best) for axes, own in zip(grid, panels.values(), strict=True)]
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
    if any(boxed):
        fitting = " that fits" * (TOO_BIG in legend)
        legend[f"{best}{fitting}"] = Patch(fill=False, edgecolor=BEST, linewidth=2)
    if any(len(set(own.flat) - {""}) > 1 for own in notes):
        legend["the bound changes"] = style.key("-", INK, linewidth=1.4)
    style.finish(figure, legend)
    widest = style.extent(max(map(written, values), key=len))
    for axes, image, own in zip(grid, images, notes, strict=True):
        _name_regions(axes, own, _write_cells(axes, image, widest))
    return figure


def _grid(readings: Sequence[Reading]) -> tuple[np.ndarray, ...]:
    """The values along each axis, and each reading's row and column."""
    xs, columns = np.unique([reading.x for reading in readings], return_inverse=True)
    ys, rows = np.unique([reading.y for reading in readings], return_inverse=True)
    return xs, ys, rows, columns


def _part_regions(axes: Axes, readings: Sequence[Reading]) -> np.ndarray:
    """Draw the edges between cells whose notes differ, and return each cell's note."""
    xs, ys, rows, columns = _grid(readings)
    notes = np.full((len(ys), len(xs)), "", object)
    notes[rows, columns] = [reading.note for reading in readings]
    edges = []
    for cells, turn in (notes, 1), (notes.T, -1):
        changes = (cells[:, 1:] != cells[:, :-1]) & (cells[:, 1:] != "") & (cells[:, :-1] != "")
        edges += [[(j + 0.5, i + end)[::turn] for end in (-0.5, 0.5)] for i, j in np.argwhere(changes)]
    scale = 1 if len(edges) < MANY_EDGES else 0.4
    for shade, width in (
        ("white", 3.4 * scale),
        (INK, 1.4 * scale),
    ):  # so that it shows on dark cells and on light
        axes.add_collection(
            LineCollection(edges, colors=shade, lw=width, capstyle="projecting"), autolim=False
        )
    return notes


def _box_best(axes: Axes, readings: Sequence[Reading], best: str) -> bool:
    *_, rows, columns = _grid(readings)
    cells = [
        (one.value, *cell)
        for one, *cell in zip(readings, columns, rows, strict=True)
        if one.fits and one.value
    ]
    if cells:
        _, column, row = max(cells) if best == "highest" else min(cells)
        box = Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, edgecolor=BEST, linewidth=2.4, zorder=4)
        axes.add_patch(box).set_clip_on(False)
    return bool(cells)


def _name_regions(axes: Axes, notes: np.ndarray, numbered: bool) -> None:
    """Each name goes near its region's middle, and between two rows of numbers where it can."""
    taken: list[Bbox] = []
    for name in sorted(set(notes.flat) - {""}, key=lambda name: (np.sum(notes == name), name)):
        inside = notes == name
        below = inside[:-1] & inside[1:]
        cells = np.argwhere(below if numbered and below.any() else inside)
        height = np.divide(style.in_points(axes), notes.shape[::-1])[1]
        lift = 0 if not numbered else 0.5 if below.any() else 0.3
        look = {"size": SMALL_SIZE - 1, "color": INK, "bbox": NAME_BACKING}
        if numbered and lift * height < SMALL_SIZE + 1:
            continue
        for row, column in sorted(cells.tolist(), key=lambda cell: math.dist(cell, cells.mean(axis=0)))[
            :MAX_TRIES
        ]:
            text = axes.text(
                column, row + lift, style.shown(name, 24), look, ha="center", va="center", zorder=5
            )
            box = text.get_window_extent().padded(2)
            if axes.bbox.x0 <= box.x0 and box.x1 <= axes.bbox.x1 + 8 and not box.count_overlaps(taken):
                taken.append(box)
                break
            text.remove()


def _draw(axes: Axes, readings: Sequence[Reading], x: Input, y: Input, scale: Normalize) -> AxesImage:
    xs, ys, rows, columns = _grid(readings)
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


def _write_cells(axes: Axes, image: AxesImage, widest: float) -> bool:
    """Each cell's value, if the cells are large enough for it."""
    cells = np.asarray(image.get_array())
    width, height = np.divide(style.in_points(axes), cells.shape[::-1])
    if width < widest + 4 or height < SMALL_SIZE + 4:
        return False
    levels = np.asarray(image.norm(cells))
    for row, column in np.argwhere(~np.isnan(cells)):
        value, level = cells[row, column], levels[row, column]
        backing = {"color": image.cmap(level), "pad": 1, "linewidth": 0}  # keeps the hatching off the digits
        look = {"color": "white" if level < 0.55 else INK, "size": SMALL_SIZE, "bbox": backing}
        axes.text(column, row, written(value), look, ha="center", va="center")
    return True
