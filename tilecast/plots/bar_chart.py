"""Horizontal bars, each with its figure at its end, from which several figures are built."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tilecast.errors import InputError
from tilecast.plots import style
from tilecast.plots.style import INK, SMALL_SIZE

MAX_ROWS = 80
ROW_INCHES = 0.3
PAD = 4  # points from a bar's end to its text


class Bar(NamedTuple):
    row: str  # may have two lines
    parts: Mapping[str, float]  # end to end, by their names in the legend
    text: str
    span: tuple[float, float] | None = None  # a whisker, or with equal ends a tick

    @property
    def end(self) -> float:
        return max(sum(self.parts.values()), *self.span or (0,))


def bar_chart(
    panels: Mapping[str, Sequence[Bar]],
    shades: Mapping[str, str],
    x: str,
    title: str,
    subtitle: str,
    width: float | None = None,
    remarks: Mapping[str, Artist] | None = None,
    order: Sequence[str] = (),
) -> Figure:
    """Panels with the same rows and scale. `shades` colours the parts, and `remarks` joins the legend."""
    bars = [bar for own in panels.values() for bar in own]
    present = dict.fromkeys(bar.row for bar in bars)
    rows = {row: place for place, row in enumerate(row for row in order or present if row in present)}
    if not rows:
        raise InputError("there is nothing to draw; give at least one result")
    if len(rows) > MAX_ROWS:
        raise InputError(f"a figure holds up to {MAX_ROWS} bars, not {len(rows):,}; keep fewer with `top`")
    names = ["\n".join(map(style.shown, row.split("\n", 1))) for row in rows]
    height = 0.9 + len(rows) * ROW_INCHES * (1.5 if any("\n" in name for name in names) else 1)
    width = width or (7.6 if len(panels) == 1 else 4.2)
    figure, grid = style.frame(title, subtitle, list(panels), (width, height))
    for axes, own in zip(grid, panels.values(), strict=True):
        for bar in own:
            _draw(axes, rows[bar.row], bar, shades)
        axes.grid(False, axis="y")
        axes.tick_params(axis="y", labelcolor=INK, labelsize=9)
    first = grid[0]
    first.set_yticks(range(len(rows)), names)
    first.set_ylim(len(rows) - 0.4, -0.6)
    style.plain_axis(first.xaxis, 5)
    style.name_axes(grid, x, "")
    used = {name for bar in bars for name, length in bar.parts.items() if length and name}
    legend: style.Legend = {name: Patch(color=shades[name]) for name in shades if name in used}
    style.finish(figure, {**legend, **(remarks or {})})
    room, _ = style.in_points(first)
    ends = (bar.end / max(0.2, 1 - (style.extent(bar.text) + 2 * PAD) / room) for bar in bars)
    first.set_xlim(min(0, *(sum(bar.parts.values()) for bar in bars)), max(ends) or 1)
    return figure


def _draw(axes: Axes, place: int, bar: Bar, shades: Mapping[str, str]) -> None:
    start = 0.0
    for name, length in bar.parts.items():
        if length:
            [patch] = axes.barh(place, length, 0.66, start, color=shades[name], edgecolor="white", lw=0.4)
            patch.set_gid(row_id(place, len(axes.patches)))
            start += length
    if bar.span:
        end_size = 7 if bar.span[0] < bar.span[1] else 20
        axes.plot(bar.span, [place] * 2, "|-", color=INK, lw=0.9, ms=end_size, gid=row_id(place, "span"))
    written = axes.annotate(bar.text, (bar.end, place), (PAD, 0), textcoords="offset points", va="center")
    written.set(fontsize=SMALL_SIZE, in_layout=False, gid=row_id(place, f"text{len(axes.texts)}"))


def row_id(place: int, part: object) -> str:
    """In an SVG, by which the report's page finds what to move when the ranking changes."""
    return f"row{place}-{part}"
