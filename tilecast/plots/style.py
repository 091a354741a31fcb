"""The one look of every figure, and the frame that each is drawn in: heading, panels, legend and log axes."""

import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeVar

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from tilecast.errors import InputError
from tilecast.readable import printable

INK, MUTED, GREY, FAINT = "#1c2430", "#5b6573", "#aab1bb", "#e7eaee"
# Okabe and Ito's colours, which stay apart under colour blindness, with Tol's wine in place of their yellow.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#555555")
# For the parts of a bar. None is in PALETTE, so that beside a GPU's line none is taken for that GPU.
PARTS = ("#332288", "#ddcc77", "#9d8fd6", "#77772b", "#b08968", "#1c2430")
MARKERS = "os^DvPX"  # one fewer than the colours, so that the pairs take long to repeat

POINTS_PER_INCH = 72
MARGIN = 0.12  # inches
TITLE_SIZE, TEXT_SIZE, SMALL_SIZE = 13.0, 9.5, 8.5
MAX_PANELS, MAX_COLUMNS, MAX_TICKS = 18, 3, 7

Item = TypeVar("Item")
Legend = dict[str, Artist]

_SETTINGS: dict[str, Any] = {
    "font.size": TEXT_SIZE,
    "text.color": INK,
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "axes.edgecolor": GREY,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": FAINT,
    "lines.linewidth": 1.8,
    "lines.markersize": 5,
    "legend.frameon": False,
    "legend.fontsize": SMALL_SIZE,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.4,
    **{f"{axis}tick.color": MUTED for axis in "xy"},
    **{f"{axis}tick.labelsize": SMALL_SIZE for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    "figure.dpi": 100,
    "savefig.dpi": 180,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",  # text stays text, which can be searched and read aloud
    "svg.hashsalt": "tilecast",  # the same figure makes the same file
}


@contextmanager
def styled() -> Iterator[None]:
    """Our settings for the length of a block or a call. The user's are back afterwards."""
    with matplotlib.style.context(_SETTINGS, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def marker(index: int) -> str:
    return MARKERS[index % len(MARKERS)]


def darker(shade: str) -> str:
    """A series' colour, dark enough for small text."""
    red, green, blue = (0.75 * part for part in to_rgb(shade))
    return to_hex((red, green, blue))


def shown(text: str, limit: int = 44) -> str:
    """A name on one line. A long one loses its middle, since names differ at their ends."""
    text = printable(text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def extent(text: str, size: float = SMALL_SIZE, weight: str = "normal") -> float:
    """A line's width in points."""
    font = FontProperties(size=size, weight=weight)
    return float(text_to_path.get_text_width_height_descent(text, font, ismath=False)[0])


def in_points(axes: Axes) -> tuple[float, float]:
    """A panel's width and height."""
    scale = POINTS_PER_INCH / axes.figure.dpi
    return scale * axes.bbox.width, scale * axes.bbox.height


def number(value: float) -> str:
    """A round number, for a tick."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def frame(
    title: str,
    subtitle: str = "",
    panels: Sequence[str] = ("",),
    size: tuple[float, float] = (7.6, 4.4),
    shared: bool = True,
) -> tuple[Figure, list[Axes]]:
    """A figure with its heading, and a panel of `size` inches for each name. Their scales may be `shared`."""
    if len(panels) > MAX_PANELS:
        raise InputError(f"a figure holds up to {MAX_PANELS} panels, not {len(panels):,}; vary less at once")
    rows = math.ceil(len(panels) / MAX_COLUMNS)
    columns = math.ceil(len(panels) / rows)
    figure = Figure(figsize=(columns * size[0], rows * size[1]))
    FigureCanvasAgg(figure)
    _head(figure, title, subtitle)
    grid = list(figure.subplots(rows, columns, sharex=shared, sharey=shared, squeeze=False).flat)
    for spare in range(len(panels), len(grid)):
        grid[spare].remove()
        grid[spare - columns].tick_params(labelbottom=True)
    for axes, name in zip(grid, panels, strict=False):
        axes.set_title(_wrapped(name, size[0] - 1, 10.5, "bold", most_lines=2))
    return figure, grid[: len(panels)]


def name_axes(panels: Sequence[Axes], x: str, y: str) -> None:
    """Name each axis on the panels that show its numbers."""
    for axes in panels:
        for axis, name in (axes.xaxis, x), (axes.yaxis, y):
            if axis.majorTicks[0].label1.get_visible():
                axis.set_label_text(shown(name, 60))


def key(form: str, shade: str = MUTED, **look: Any) -> Line2D:
    """A legend's sample of a marker, a line or both, as in "o", "--" or "o-"."""
    shape = form.rstrip("-:")
    look["linestyle"] = form.removeprefix(shape)
    return Line2D([], [], color=shade, marker=shape, **look)


def finish(figure: Figure, legend: Mapping[str, Artist] | None = None) -> Figure:
    """Put the legend underneath and fix the layout, so that labels can then be placed by what is free."""
    if legend:
        width, height = figure.get_size_inches()
        names = [shown(name, int(8 * width)) for name in legend]
        columns = _legend_columns(names, width)
        rows = math.ceil(len(names) / columns)
        figure.legend(list(legend.values()), names, loc="outside lower center", ncols=columns)
        figure.set_figheight(height + 0.19 * rows)
    heading = sum(text.get_window_extent().height / figure.dpi + MARGIN / 2 for text in figure.texts)
    top = 1 - (heading + MARGIN * bool(heading)) / figure.get_figheight()
    ConstrainedLayoutEngine(w_pad=MARGIN, h_pad=MARGIN / 1.5, rect=(0, 0, 1, top)).execute(figure)
    return figure


def log_axis(axis: Axis, low: float, high: float, text: Callable[[float], str] = number) -> None:
    name = "x" if isinstance(axis, XAxis) else "y"
    axis.axes.set(**{f"{name}scale": "log", f"{name}lim": (low, high)})
    set_ticks(axis, round_ticks(low, high), text)


def plain_axis(
    axis: Axis, most_ticks: float, text: Callable[[float], str] = number, whole: bool = False
) -> None:
    """Round ticks on a linear axis."""
    axis.set_major_locator(MaxNLocator(max(2, int(most_ticks)), steps=[1, 2, 5, 10], integer=whole))
    axis.set_major_formatter(FuncFormatter(lambda value, _: text(value)))


def round_ticks(low: float, high: float) -> list[float]:
    """Round numbers for a logarithmic scale, as many as there is room for."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,):
        ticks = [tick for power in decades for step in steps if low <= (tick := step * 10.0**power) <= high]
        if len(ticks) <= MAX_TICKS:
            break
    return list(thinned(ticks, MAX_TICKS))


def thinned(values: Sequence[Item], most: float) -> Sequence[Item]:
    """Every value, or every second, third and so on: as many as `most` allows."""
    return values[:: max(1, math.ceil(len(values) / max(1, int(most))))]


def set_ticks(axis: Axis, ticks: Sequence[float], text: Callable[[float], str]) -> None:
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: text(value)))


def unit_for(values: Iterable[float], units: Mapping[str, float]) -> tuple[str, float]:
    """Of units and their sizes, smallest first, the largest of which the greatest value makes two."""
    greatest = max(values, default=0)
    return max(units.items(), key=lambda unit: unit[1] if 2 * unit[1] <= greatest else -unit[1])


def _head(figure: Figure, title: str, subtitle: str) -> None:
    """Write the heading from the top left corner, and make the figure taller by as much."""
    width, height = figure.get_size_inches()
    used = MARGIN / 2
    below = [(line, TEXT_SIZE, "normal", MUTED) for line in subtitle.splitlines()]
    for text, size, weight, shade in (title, TITLE_SIZE, "bold", INK), *below:
        if text:
            place = figure.transFigure + ScaledTranslation(MARGIN, -used - MARGIN / 2, figure.dpi_scale_trans)
            lines = _wrapped(text, width - 2 * MARGIN, size, weight)
            look = {"size": size, "weight": weight, "color": shade, "linespacing": 1.3}
            written = figure.text(0, 1, lines, look, va="top", transform=place)
            used += written.get_window_extent().height / figure.dpi + MARGIN / 2
    figure.set_figheight(height + used)


def _wrapped(text: str, inches: float, size: float, weight: str, most_lines: int = 4) -> str:
    text, room = shown(text, 600), inches * POINTS_PER_INCH
    if (needed := extent(text, size, weight)) <= 0.97 * room:
        return text
    letters = int(0.93 * len(text) * room / needed)
    return textwrap.fill(text, letters, max_lines=most_lines, placeholder=" …")


def _legend_columns(names: Sequence[str], inches: float) -> int:
    """As few rows as fit the width."""
    widths = [extent(name) + 3.7 * SMALL_SIZE for name in names]
    for columns in sorted({math.ceil(len(names) / rows) for rows in range(1, len(names) + 1)}, reverse=True):
        short, longer = divmod(len(names), columns)  # matplotlib fills the first columns first
        starts = [column * short + min(column, longer) for column in range(columns + 1)]
        if sum(max(widths[a:b]) for a, b in pairwise(starts)) <= inches * POINTS_PER_INCH:
            return columns
    return 1
