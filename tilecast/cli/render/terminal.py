"""Sentences, tables and progress on a terminal. Nothing here reads markup, so users' text stays text."""

import io
import sys
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeVar

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilecast.readable import printable

MAX_WIDTH = 100
QUIET_SECONDS = 1.0  # work that ends sooner shows no progress
LEAST_WRAPPED = 20  # characters; a narrower cell runs past the edge instead
GAP = INDENT = "  "

Item = TypeVar("Item")

_CAPTURING: ContextVar[Console | None] = ContextVar("capturing", default=None)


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


def _console() -> Console:
    return _CAPTURING.get() or _Console()


@contextmanager
def captured() -> Iterator[io.StringIO]:
    """What is said meanwhile becomes plain text, even in a notebook."""
    text = io.StringIO()
    token = _CAPTURING.set(Console(file=text, color_system=None, force_jupyter=False))
    try:
        yield text
    finally:
        _CAPTURING.reset(token)


def width() -> int:
    console = _console()
    return min(MAX_WIDTH, console.width) if console.file.isatty() else MAX_WIDTH


def say(*parts: str, style: str = "") -> None:
    """A paragraph on standard output, wrapped between words."""
    console = _console()
    for line in Text.assemble(*map(_text, parts), style=style).wrap(console, width()):
        line.rstrip()
        console.print(line, soft_wrap=True)


def say_heading(text: str) -> None:
    """Opens one of several answers."""
    say()
    say(f"== {text} ==", style="bold cyan")


def say_footnote(text: str) -> None:
    say()
    say(text, style="dim")


def note(message: str) -> None:
    """One line on standard error, after whatever has been printed."""
    sys.stdout.flush()
    print(printable(message), file=sys.stderr)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """Figures to the right, words to the left. Only the last column wraps, so no figure is ever cut."""
    *widths, last = map(column_width, header, *rows)
    widths.append(min(last, max(LEAST_WRAPPED, width() + len(GAP) - len(indent) - sum(widths))))
    table = Table(box=None, padding=(0, len(GAP), 0, 0), show_header=any(header), header_style="dim")
    for index, title in enumerate(header):
        justify: Literal["right", "left"] = "right" if _holds_figures(row[index] for row in rows) else "left"
        table.add_column(_text(title), justify=justify, width=widths[index] - len(GAP), overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    console = _console()
    console.size = sum(widths), console.height
    with console.capture() as laid_out:
        console.print(table)
    console.file.writelines(f"{indent}{line}".rstrip() + "\n" for line in laid_out.get().splitlines())


def column_width(*cells: str) -> int:
    """With the gap after it."""
    return max(1, *map(cell_len, cells)) + len(GAP)


def bar(share: float, cells: int = 20) -> Styled:
    """A share as a bar of at most `cells` characters."""
    halves = round(2 * cells * min(1.0, max(0.0, share)))
    whole, half = ("#", "") if _console().options.ascii_only else ("━", "╸")
    return Styled(whole * (halves // 2) + half * (halves % 2), "cyan")


def progress(items: Iterable[Item], label: str = "predicting") -> Iterator[Item]:
    """The items, with a bar on standard error once they have taken a second, if that is a terminal."""
    remaining, start = iter(items), time.monotonic()
    for done, item in enumerate(remaining, 1):
        yield item
        if time.monotonic() - start > QUIET_SECONDS and sys.stderr.isatty():
            yield from _with_bar(remaining, len(items) - done if isinstance(items, Sized) else None, label)


def _with_bar(items: Iterator[Item], total: int | None, label: str) -> Iterator[Item]:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total)


def _text(part: str) -> Text:
    return Text(printable(part), part.style if isinstance(part, Styled) else "")


def _holds_figures(cells: Iterable[str]) -> bool:
    filled = [cell for cell in cells if cell not in ("", "-")]
    return bool(filled) and all(cell.lstrip("+-<$")[:1].isdigit() and cell.count(" ") <= 1 for cell in filled)
