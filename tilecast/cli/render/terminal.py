"""Sentences, tables and progress on a terminal. Nothing here reads markup, so users' text stays text."""

import sys
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

MAX_WIDTH = 100
QUIET_SECONDS = 1.0  # work that ends sooner shows no progress
LEAST_WRAPPED = 20  # characters; a narrower cell runs past the edge instead
GAP = "  "

Item = TypeVar("Item")


class Styled(str):
    """A cell or a part of a sentence, with a style such as "bold" or "yellow"."""

    style: str

    def __new__(cls, text: str, style: str = "") -> "Styled":
        styled = super().__new__(cls, text)
        styled.style = style
        return styled


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def width() -> int:
    return min(MAX_WIDTH, _Console().width) if sys.stdout.isatty() else MAX_WIDTH


def say(*parts: str, style: str = "", indent: str = "") -> None:
    """A paragraph on standard output, wrapped between words, with `indent` before its first line."""
    console = _Console()
    text = Text.assemble(*((printable(part), _style_of(part)) for part in parts), style=style)
    for line in text.wrap(console, max(20, width() - len(indent))):
        line.rstrip()
        console.print(Text.assemble((indent, _style_of(indent)), line), soft_wrap=True)
        indent = " " * len(indent)


def say_heading(text: str) -> None:
    """Opens one of several answers."""
    say()
    say(f"== {text} ==", style="bold cyan")


def note(message: str) -> None:
    """One line on standard error, after whatever has been printed."""
    sys.stdout.flush()
    print(printable(message), file=sys.stderr)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """Aligned columns: figures to the right, words to the left. The last cell of a short row runs on."""
    lines = [[Styled(title, "dim") for title in header], *rows] if any(header) else list(rows)
    widths = _column_widths(header, rows)
    rightward = [
        _holds_figures([row[i] for row in rows if len(row) == len(header)]) for i in range(len(header))
    ]
    room = width()
    segments = [segment for line in lines for segment in _aligned(line, widths, rightward, indent, room)]
    _Console().print(Segments(segments), crop=False, end="")


def _aligned(
    row: Sequence[str], widths: Sequence[int], rightward: Sequence[bool], indent: str, room: int
) -> Iterator[Segment]:
    """One row. Its last cell wraps under itself if it is a sentence that would pass the edge."""
    last = max((i for i, cell in enumerate(row) if cell), default=0)
    start = len(indent)
    yield Segment(indent)
    for cell, cell_width, right in zip(row[:last], widths, rightward, strict=False):
        padding = " " * (cell_width - cell_len(printable(cell)))
        yield from (
            Segment(padding * right),
            _segment(printable(cell), cell),
            Segment(padding * (not right) + GAP),
        )
        start += cell_width + len(GAP)
    text = printable(row[last])
    if start + len(text) > room >= start + LEAST_WRAPPED:
        text = textwrap.fill(text, room - start).replace("\n", "\n" + " " * start)
    yield from (Segment(" " * (widths[last] - cell_len(text)) * rightward[last]), _segment(text, row[last]))
    yield Segment.line()


def _segment(text: str, cell: str) -> Segment:
    return Segment(text, Style.parse(_style_of(cell) or "none"))


def table_width(header: Sequence[str], rows: Sequence[Sequence[str]]) -> int:
    return sum(_column_widths(header, rows)) + len(GAP) * (len(header) - 1)


def _column_widths(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    spanning = [row if len(row) == len(header) else row[:-1] for row in (header, *rows)]
    return [max(cell_len(row[i]) for row in spanning if i < len(row)) for i in range(len(header))]


def bar(share: float, cells: int = 20) -> Styled:
    """A share as a bar of at most `cells` characters."""
    halves = round(2 * cells * min(1.0, max(0.0, share)))
    whole, half = ("#", "") if _Console().options.ascii_only else ("━", "╸")
    return Styled(whole * (halves // 2) + half * (halves % 2), "cyan")


def progress(items: Iterable[Item], total: int | None, label: str = "predicting") -> Iterator[Item]:
    """The items, with a bar on standard error once they have taken a second, if that is a terminal."""
    remaining, start = iter(items), time.monotonic()
    for done, item in enumerate(remaining, 1):
        yield item
        if time.monotonic() - start > QUIET_SECONDS and sys.stderr.isatty():
            yield from _with_bar(remaining, done, total, label)


def printable(text: str) -> str:
    """The text on one line, with no control character that could drive the terminal."""
    return str(text) if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def _with_bar(items: Iterator[Item], done: int, total: int | None, label: str) -> Iterator[Item]:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, completed=done)
        for item in items:
            yield item
            bar.advance(task)


def _style_of(text: str) -> str:
    return text.style if isinstance(text, Styled) else ""


def _holds_figures(cells: Iterable[str]) -> bool:
    filled = [cell for cell in cells if cell not in ("", "-")]
    return bool(filled) and all(cell.lstrip("+-<$")[:1].isdigit() for cell in filled)
