"""`predict`: every row of a table."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from tilecast.cli.columns import cell, print_records, title, varying
from tilecast.cli.options import View, sweeps
from tilecast.cli.respond import batches, borrowings, write_records
from tilecast.cli.terminal import note, progress, say
from tilecast.errors import InputError
from tilecast.readable import counted
from tilecast.tables.answers import ranked
from tilecast.tables.fill import Filling, key_of
from tilecast.tables.read import TIMES, open_table
from tilecast.tables.records import Record
from tilecast.tables.sweep import Sweep

SHOWN = ("bound", "fits", "tokens_per_s", "evidence")
OCCUPANCY = ("blocks_per_sm", "occupancy", "limiter")


@sweeps({}, gpu=None)
def predict(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A CSV table, or - for standard input.")],
    sweep: Sweep,
    view: View,
) -> None:
    """Predict every row of a CSV table, and score the rows that have a measured time.

    The columns are the flags' names with underscores. --gpu fills in for a missing gpu column.
    """
    if view.explain:
        raise InputError("`explain` is for one answer; give the row's values to its own command")
    with open_table(file) as table:
        filling = Filling(table, sweep.axes, view.format == "json", view.keep_going)
        # Rows that scroll by on a terminal are their own progress.
        streams = sys.stdout.isatty() and not (view.sort or view.top)
        records: Iterable[Record] = filling if streams else progress(filling, None)
        if view.sort or view.top:
            records = ranked(records, view.sort or table.kind.best_first, view.top, lambda record: record)
        if view.format == "table":
            _print_table(filling, records)
        else:
            write_records(records, view.format, filling.keys)
    for line in (*borrowings(filling.gpus.values()), *_summary(filling)):
        note(line)


def _print_table(filling: Filling, records: Iterable[Record]) -> None:
    """A page at a time, so that memory stays flat. Each page leaves out the columns that it would repeat."""
    columns = filling.table.columns
    inputs = list(dict.fromkeys(["gpu", *(c.name for c in columns if c.role in ("gpu", "input"))]))
    inputs += [name for name in filling.hardware if name != "gpu"]
    others = [key_of(column) for column in columns if column.role == "other"]
    times = [key for time in reversed(TIMES) for key in (time, f"measured_{time}") if key in filling.keys]
    times += ["error_pct"] if "error_pct" in filling.keys else []
    results = [key for key in (SHOWN if times else OCCUPANCY) if key in filling.table.kind.results]
    shown = 0
    for page in batches(records):
        changing = varying(page, inputs) or inputs
        same = [key for key in inputs if key not in changing and page[0][key] is not None]
        rest = [key for key in others if key not in (*times, *results)]
        optional = [*(results if times else ()), *rest]
        if shown:
            say()
        print_records(page, [*changing, *times, *results, *rest], optional)
        if same:
            say(
                f"In every row: {', '.join(f'{title(key)} {cell(key, page[0])}' for key in same)}.",
                style="dim",
            )
        shown += len(page)
    if not shown:
        say(f"{filling.table.name} has no rows.")


def _summary(filling: Filling) -> Iterator[str]:
    yield from (f"warning: {warning}" for warning in filling.warnings)
    for time, errors in filling.errors.items():
        yield (
            f"{time} on {counted(errors.rows, 'measured row')}: "
            f"mean absolute error {errors.total_absolute_pct / errors.rows:.1f}%, "
            f"bias {errors.total_pct / errors.rows:+.1f}%, "
            f"worst {errors.worst_pct:+.1f}% (line {errors.worst_line})"
        )
    if filling.refused:
        yield f"{counted(filling.refused, 'row')} could not be answered; each has its cause under `error`"
