"""What every predicting command does with its sweep: answer it, rank it and show it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter

from tilecast.cli.options import View
from tilecast.cli.render import overview
from tilecast.cli.render.columns import label
from tilecast.cli.render.terminal import note, progress, say, say_heading
from tilecast.errors import InputError
from tilecast.explain.remedies import Ask
from tilecast.explain.verdicts import borrowings
from tilecast.tables import records
from tilecast.tables.answers import Answer, Warnings, answer, flat_keys, ranked
from tilecast.tables.kinds import Kind
from tilecast.tables.records import Record
from tilecast.tables.sweep import Sweep
from tilecast.tables.write import write_csv, write_json

BATCH_ROWS = 1000  # results are written this many at a time, so a small run that fails has written nothing
MAX_SIDE_BY_SIDE = 4
MAX_EXPLAINED = 12
MAX_NOTES = 8


@dataclass(frozen=True)
class Page:
    """How the answers of one kind look at the terminal."""

    kind: Kind
    columns: Sequence[str]  # of a sweep, in order of importance; the verdict is about the first
    show: Callable[[Ask], None]  # one answer
    explain: Callable[[Ask], None] | None = None  # its working, where `show` has not given it all
    side_by_side: Callable[[dict[str, Ask]], None] | None = None  # a few answers, by their labels

    def ask(self, one: Answer) -> Ask | None:
        """The question again, unless it had no answer."""
        return None if one.record[self.columns[0]] is None else self.kind.ask(one.point)


def respond(page: Page, sweep: Sweep, view: View) -> None:
    warnings = Warnings()
    points = sweep if view.scrolls and view.format != "table" else progress(sweep, len(sweep))
    answers: Iterable[Answer] = (
        warnings.noted(answer(page.kind, point, view.format == "json", view.keep_going)) for point in points
    )
    if view.explain and (count := min(len(sweep), view.top or len(sweep))) > MAX_EXPLAINED:
        raise InputError(
            f"`explain` takes up to {MAX_EXPLAINED} answers, not {count:,}; add `top` to pick some"
        )
    if view.ranks:
        answers = ranked(answers, view.sort or page.kind.best_first, view.top, attrgetter("record"))
    if view.output:
        from tilecast.cli.render import drawing

        answers = list(answers)
        drawing.draw(page.kind, page.columns[0], answers, sweep.varying, view)
    if view.format == "table":
        _print(page, list(answers), sweep.varying, view)
    else:
        explained = view.explain and view.format == "json" and page.explain
        write_records((_with_working(page, one) if explained else one.record for one in answers), view.format)
    print_warnings(warnings)


def write_records(rows: Iterable[Record], format: str, keys: Sequence[str] = ()) -> None:
    """As JSON or CSV, on standard output. Without `keys`, the first record gives the columns."""
    rows = chain.from_iterable(batches(rows))
    if format == "json":
        write_json(rows, sys.stdout)
    else:
        first = list(islice(rows, 1))
        write_csv(chain(first, rows), keys or flat_keys(first[0]), sys.stdout)


def batches(rows: Iterable[Record]) -> Iterator[list[Record]]:
    remaining = iter(rows)
    return iter(lambda: list(islice(remaining, BATCH_ROWS)), [])


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"warning: {warning}")


def _with_working(page: Page, one: Answer) -> Record:
    ask = page.ask(one)
    return one.record | {"working": ask and records.working(ask, one.point.gpu)}


def _print(page: Page, answers: list[Answer], swept: list[str], view: View) -> None:
    few = answers if len(answers) <= MAX_EXPLAINED else []
    asks = {label(one.record, swept): ask for one in few if (ask := page.ask(one))}
    if swept:
        overview.print_sweep(answers, swept, page.columns, in_order=not view.ranks)
        if page.side_by_side and 0 < len(asks) <= MAX_SIDE_BY_SIDE and not view.explain:
            page.side_by_side(asks)
    elif asks:
        page.show(asks[""])
    else:
        record = answers[0].record
        say(
            record.get("error") or f"This cannot launch on {record['gpu']}: {record['reason']}.", style="bold"
        )
    _print_assumptions(answers)
    for name, ask in asks.items() if view.explain else ():
        if swept:
            say_heading(name)
            page.show(ask)
        if page.explain:
            page.explain(ask)


def _print_assumptions(answers: Sequence[Answer]) -> None:
    notes = dict.fromkeys(note for one in answers for note in one.notes)
    if assumed := [*islice(notes, MAX_NOTES), *borrowings(one.point.gpu for one in answers)]:
        say()
        say(" ".join(assumed), style="dim")
