"""Put each label where it covers the least, and never on another label."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Annotation
from numpy.typing import ArrayLike, NDArray

from tilecast.plots.style import POINTS_PER_INCH, SMALL_SIZE, darker, extent, in_points, shown

Spot = tuple[float, float]  # in the panel's own units
Points = NDArray[np.float64]  # rows of x and y, in points from the panel's lower left corner

# What it costs to cover one square point of each thing, in points of extra distance from the labelled spot.
LINE_COST, MARKER_COST, LEADER_COST, FORBIDDEN = 4.0, 40.0, 400.0, 1e6
MISTAKABLE_COST = 150.0  # of a label that lies as if it named another marker
MAX_RIVALS = 500
# The places tried: bearings in degrees, the best first, and gaps from the marker in points.
BEARINGS = 0, 180, 270, 90, 330, 210, 30, 150, 300, 240, 60, 120, 345, 15
GAPS = 2.5, 5, 10, 14, 20, 30, 42, 56, 74, 96, 136
LIFTS = np.array([1, -1]) * (SMALL_SIZE / 2 + 3)  # from a line: above and below
CLEAR = 6.0  # a label farther than this from its marker is joined to it by a line
LEADER = {"arrowstyle": "-", "linewidth": 0.6, "shrinkA": 0}
BACKING = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.5}


class Labeller:
    """A map of what one panel holds, a cell to a square point. Make it once the layout is fixed."""

    def __init__(self, axes: Axes) -> None:
        self._axes = axes
        self._scale = POINTS_PER_INCH / axes.figure.dpi
        width, height = map(math.ceil, in_points(axes))
        self._cost = np.pad(np.zeros((width, height)), 1, constant_values=FORBIDDEN)
        self._markers = np.empty((0, 2))
        for line in axes.lines:
            points = self._points(line.get_xydata())
            if line.get_linestyle() != "None":
                for start, end in pairwise(points):
                    self._paint(_segment(start, end), LINE_COST)
            if line.get_marker() not in ("", "None"):
                size = line.get_markersize() + 1
                self._paint(points[:, None] + _box(size, size), MARKER_COST)
                self._markers = np.vstack([self._markers, points])[:MAX_RIVALS]

    def beside(self, spot: Spot, text: str, shade: str, radius: float = 4) -> None:
        """Label a marker from the best place around it. With no room anywhere, the label is left out."""
        self._place(spot, shown(text), shade, BEARINGS, radius + np.array(GAPS), radius)

    def above(self, spot: Spot, text: str, shade: str) -> None:
        self._place(spot, text, shade, (90, 120, 60), (4,), 0)

    def along(self, start: Spot, end: Spot, text: str, shade: str, level: bool = False) -> None:
        """Label a straight line, by preference just above it: near its start, or the end of a `level` one."""
        first, last = self._points([start, end])
        length, width = math.dist(first, last), extent(text) + 10
        cos, sin = (last - first) / length
        turn = np.array([[cos, sin], [-sin, cos]])
        stations = np.arange(width / 2, max(length - width / 2, width / 2 + 1), 4.0)
        steps, rows = _pairs(stations, range(len(LIFTS)))
        offsets = np.column_stack([steps, LIFTS[rows]]) @ turn
        boxes = (first + offsets)[:, None] + _box(width, SMALL_SIZE + 1) @ turn
        detours = (length - steps if level else steps) + rows * length
        if (best := self._best(boxes, detours / 10)) is not None:
            written = self._write(text, start, offsets[best], shade, boxes[best])
            written.set(ha="center", rotation=math.degrees(math.atan2(sin, cos)), rotation_mode="anchor")

    def _place(
        self, spot: Spot, text: str, shade: str, bearings: ArrayLike, distances: ArrayLike, radius: float
    ) -> None:
        [anchor], half = self._points([spot]), np.array([extent(text) + 2, SMALL_SIZE + 2]) / 2
        angles, reaches = _pairs(np.radians(bearings), distances)
        ways = np.column_stack([np.cos(angles), np.sin(angles)])
        offsets = ways * reaches[:, None]  # to where each place comes nearest to the spot
        sides = np.clip(3 * ways, -1, 1).round()
        centres = anchor + offsets + sides * half
        boxes = centres[:, None] + _box(*2 * half)
        lengths = np.maximum(0, reaches - radius - CLEAR)
        leaders = anchor + ways[:, None] * np.linspace(radius + 2, radius + CLEAR + lengths, 32).T[..., None]
        crossed = self._costs(leaders) * (lengths > 0)[:, None]
        crossings = np.where(crossed.max(axis=1) < FORBIDDEN, lengths * crossed.mean(axis=1), FORBIDDEN)
        rivals = self._markers[np.linalg.norm(self._markers - anchor, axis=1) > 1]
        apart = np.linalg.norm(np.maximum(0, abs(centres[:, None] - rivals) - half), axis=2)
        mistakable = (apart < np.minimum(reaches, radius + CLEAR)[:, None] + 1).any(axis=1)
        if (best := self._best(boxes, crossings + 2 * reaches + MISTAKABLE_COST * mistakable)) is None:
            return
        written = self._write(text, spot, offsets[best] + sides[best] * [1, half[1]], shade, boxes[best])
        written.set(ha=("right", "center", "left")[int(sides[best][0]) + 1])
        if lengths[best]:
            self._paint(_segment(anchor, anchor + offsets[best]), LEADER_COST)
            leader = LEADER | {"color": shade, "shrinkB": radius}
            self._axes.annotate("", spot, tuple(offsets[best]), textcoords="offset points", arrowprops=leader)

    def _best(self, boxes: Points, detours: Points) -> int | None:
        costs = self._costs(boxes).sum(axis=1) + detours
        return int(costs.argmin()) if costs.min() < FORBIDDEN else None

    def _write(self, text: str, spot: Spot, offset: Points, shade: str, box: Points) -> Annotation:
        """Keep other labels out of its box. A label that has to lie across a line gets a backing."""
        crosses = np.count_nonzero(self._costs(box)) > 2 * SMALL_SIZE
        self._paint(box, FORBIDDEN)
        written = self._axes.annotate(
            text, spot, tuple(offset), textcoords="offset points", annotation_clip=False
        )
        written.set(
            size=SMALL_SIZE, color=darker(shade), va="center", bbox=BACKING if crosses else None, zorder=6
        )
        return written

    def _points(self, spots: ArrayLike) -> Points:
        pixels = self._axes.transData.transform(np.asarray(spots, dtype=float).reshape(-1, 2))
        return np.asarray(self._scale * (pixels - self._axes.bbox.p0))

    def _cells(self, points: Points) -> tuple[NDArray[np.int_], NDArray[np.int_]]:
        """Whatever lies outside the panel falls on the map's forbidden border."""
        cells = np.clip(np.nan_to_num(points) + 1, 0, np.array(self._cost.shape) - 1).astype(int)
        return cells[..., 0], cells[..., 1]

    def _costs(self, points: Points) -> Points:
        return self._cost[self._cells(points)]

    def _paint(self, points: Points, cost: float) -> None:
        cells = self._cells(points)
        self._cost[cells] = np.maximum(self._cost[cells], cost)


def _pairs(first: ArrayLike, second: ArrayLike) -> list[NDArray[Any]]:
    """Every pairing, as two arrays."""
    return [grid.ravel() for grid in np.meshgrid(first, second)]


def _box(width: float, height: float) -> Points:
    """Points that fill a box around the origin, close enough to hit every cell even when it is turned."""
    xs, ys = (np.linspace(-side / 2, side / 2, math.ceil(side / 0.7) + 1) for side in (width, height))
    return np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)


def _segment(start: Points, end: Points) -> Points:
    length = min(math.dist(start, end), 5000) if np.isfinite([start, end]).all() else 0
    return np.linspace(start, end, math.ceil(length) + 1)
