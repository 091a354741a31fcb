"""Put each label where it covers the least, and never on another label."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike, NDArray

from tilecast.plots.style import INK, POINTS_AN_INCH, SMALL_SIZE, darker, extent, shown

Spot = tuple[float, float]  # in the panel's own units
Points = NDArray[np.float64]  # rows of x and y, in points from the panel's lower left corner

# What it costs to cover one square point of each thing, in points of extra distance from the labelled spot.
LINE_COST, MARKER_COST, FORBIDDEN = 4.0, 8.0, 1e6
# The places tried: bearings in degrees, the best first, and distances in points.
AROUND = (
    (0, 180, 270, 90, 330, 210, 30, 150, 300, 240, 60, 120, 345, 15),
    (6, 13, 18, 24, 34, 46, 60, 78, 100),
)
ABOVE = (90, 120, 60), (4,)
LEADER_FROM = 10.0  # a label this far from its spot is joined to it by a line


class Labeller:
    """A map of what one panel holds, a cell to a square point. Make it once the layout is fixed."""

    def __init__(self, axes: Axes) -> None:
        self._axes = axes
        self._scale = POINTS_AN_INCH / axes.figure.dpi
        width, height = np.ceil(self._scale * axes.bbox.size).astype(int)
        self._cost = np.pad(np.zeros((width, height)), 1, constant_values=FORBIDDEN)
        for line in axes.lines:
            points = self._points(line.get_xydata())
            if line.get_linestyle() != "None":
                for start, end in pairwise(points):
                    self._paint(_segment(start, end), LINE_COST)
            if line.get_marker() not in ("", "None"):
                size = line.get_markersize() + 1
                self._paint(points[:, None] + _box(size, size), MARKER_COST)

    def beside(self, spot: Spot, text: str, shade: str = INK, above: bool = False) -> bool:
        """Label a spot from the best place around it, or only from just `above` it. False if there is no room."""
        text, anchor = shown(text), self._points([spot])[0]
        half = np.array([extent(text) + 2, SMALL_SIZE + 2]) / 2
        angles, distances = (grid.ravel() for grid in np.meshgrid(*(ABOVE if above else AROUND)))
        bearings = np.column_stack([np.cos(np.radians(angles)), np.sin(np.radians(angles))])
        ends = anchor + bearings * distances[:, None]  # where each place comes nearest to the spot
        sides = np.clip(3 * bearings, -1, 1).round()
        boxes = (ends + sides * half)[:, None] + _box(*2 * half)
        leaders = anchor + (ends - anchor)[:, None] * np.linspace(0.2, 0.95, 24)[:, None]
        crossings = np.minimum(self._costs(leaders), MARKER_COST).sum(axis=1) * (distances >= LEADER_FROM)
        costs = self._costs(boxes).sum(axis=1) + 2 * crossings + 2 * distances
        if costs[best := int(costs.argmin())] >= FORBIDDEN:
            return False
        self._paint(boxes[best], FORBIDDEN)
        offset = ends[best] + sides[best] * [1, half[1]] - anchor
        align = ("right", "center", "left")[int(sides[best][0]) + 1]
        self._write(text, spot, offset, shade, ha=align)
        if distances[best] >= LEADER_FROM:
            self._paint(_segment(anchor, ends[best]), MARKER_COST)
            look = {"arrowstyle": "-", "color": shade, "linewidth": 0.6, "shrinkA": 0, "shrinkB": 3}
            self._write("", spot, ends[best] - anchor, shade, arrowprops=look)
        return True

    def along(self, line: Sequence[Spot], text: str, shade: str = INK, at_end: bool = False) -> bool:
        """Label a straight line, by preference above it and near its start, or its end."""
        start, end = self._points(line)
        length, width = math.dist(start, end), extent(text) + 2
        forward = (end - start) / length
        turn = np.array([forward, [-forward[1], forward[0]]])
        steps = np.arange(width / 2 + 4, max(length - width / 2, width / 2 + 5), 5.0)
        lift = SMALL_SIZE / 2 + 3
        centres = start + np.array([(step, side) for side in (lift, -lift) for step in steps]) @ turn
        boxes = centres[:, None] + _box(width, SMALL_SIZE + 1) @ turn
        detours = length - steps if at_end else steps
        costs = self._costs(boxes).sum(axis=1) + np.concatenate([detours, detours + length]) / 10
        if costs[best := int(costs.argmin())] >= FORBIDDEN:
            return False
        self._paint(boxes[best], FORBIDDEN)
        angle = math.degrees(math.atan2(forward[1], forward[0]))
        self._write(text, line[0], centres[best] - start, shade, ha="center", rotation=angle)
        return True

    def _write(self, text: str, spot: Spot, offset: Points, shade: str, **look: object) -> None:
        self._axes.annotate(
            text,
            spot,
            (offset[0], offset[1]),
            textcoords="offset points",
            annotation_clip=False,
            **{"size": SMALL_SIZE, "color": darker(shade), "va": "center", "rotation_mode": "anchor"} | look,  # type: ignore[arg-type]
        )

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


def _box(width: float, height: float) -> Points:
    """Points that fill a box around the origin, close enough to hit every cell even when it is turned."""
    xs, ys = (np.linspace(-side / 2, side / 2, math.ceil(side / 0.7) + 1) for side in (width, height))
    return np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)


def _segment(start: Points, end: Points) -> Points:
    length = min(math.dist(start, end), 5000) if np.isfinite([start, end]).all() else 0
    return np.linspace(start, end, math.ceil(length) + 1)
