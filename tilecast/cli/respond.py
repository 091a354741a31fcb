"""What every predicting command does with its sweep: answer it, rank it and show it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from operator import attrgetter

from tilecast.cli import overview
from tilecast.cli.columns import label
from tilecast.cli.options import View
from tilecast.cli.terminal import note, progress, say
from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.what_if import Ask
from tilecast.tables.answers import Answer, answer, flat_keys, ranked
from tilecast.tables.fill import MAX_WARNINGS
from tilecast.tables.kinds import Kind
from tilecast.tables.records import Record
from tilecast.tables.sweep import Sweep
from tilecast.tables.write import write_csv, write_json

BATCH_ROWS = 1000  # results are written this many at a time, so a small run that fails has written nothing
MAX_EXPLAINED = 12
MAX_NOTES = 8


@dataclass(frozen=True)
class Page:
    """How the answers of one kind look at the terminal."""

    kind: Kind
    columns: Sequence[str]  # of a sweep, in order of importance; the verdict is about the first
    show: Callable[[Ask], None]  # one answer
    explain: Callable[[Ask], None] | None = None  # its working
    side_by_side: Callable[[Sequence[str], Sequence[Ask]], None] | None = (
        None  # a few answers, by their labels
    )


def respond(page: Page, sweep: Sweep, view: View) -> None:
    detailed = view.format == "json"
    answers: Iterable[Answer] = (
        answer(page.kind, point, detailed, view.keep_going) for point in progress(sweep, len(sweep))
    )
    answers = _warning(answers, warnings := {})
    if view.sort or view.top:
        answers = ranked(answers, view.sort or page.kind.best_first, view.top, attrgetter("record"))
    if view.format == "table":
        _print(page, list(answers), sweep, view)
    else:
        write_records((one.record for one in answers), view.format)
    for warning in islice(warnings, MAX_WARNINGS):
        note(f"warning: {warning}")


def write_records(records: Iterable[Record], format: str, keys: Sequence[str] = ()) -> None:
    """As JSON or CSV, on standard output. Without `keys`, the first record gives the columns."""
    records = chain.from_iterable(batches(records))
    if format == "json":
        write_json(records, sys.stdout)
    else:
        first = list(islice(records, 1))
        write_csv(chain(first, records), keys or flat_keys(first[0]), sys.stdout)


def batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    remaining = iter(records)
    return iter(lambda: list(islice(remaining, BATCH_ROWS)), [])


def borrowings(gpus: Iterable[Gpu]) -> Iterator[str]:
    for name, lender in {gpu.name: gpu.borrowed_from for gpu in gpus if gpu.borrowed_from}.items():
        yield f"{name} has no measurements of its own; its efficiencies are borrowed from {lender}."


def _warning(answers: Iterable[Answer], warnings: dict[str, None]) -> Iterator[Answer]:
    """The answers, whose warnings are gathered as they pass."""
    for one in answers:
        warnings |= dict.fromkeys(one.warnings)
        yield one


def _print(page: Page, answers: list[Answer], sweep: Sweep, view: View) -> None:
    records = [one.record for one in answers]
    asks = [
        (label(record, sweep.varying), partial(page.kind.call, gpu=point.gpu, **point.arguments))
        for point, record, *_ in answers[: MAX_EXPLAINED + 1]
        if record[page.columns[0]] is not None
    ]
    if view.explain and len(answers) > MAX_EXPLAINED:
        raise InputError(f"`explain` shows up to {MAX_EXPLAINED} answers, not {len(answers):,}; add `top`")
    if sweep.varying:
        say(overview.verdict(records, sweep.varying, page.columns[0]), style="bold")
        say()
        overview.print_sweep(records, sweep.varying, page.columns, in_order=not (view.sort or view.top))
        if page.side_by_side and asks and len(answers) <= 4:
            page.side_by_side(*zip(*asks, strict=True))
    elif asks:
        page.show(asks[0][1])
    else:
        say(
            records[0].get("error") or f"This cannot launch on {records[0]['gpu']}: {records[0]['reason']}.",
            style="bold",
        )
    notes = dict.fromkeys(note for one in answers for note in one.notes)
    if assumed := [*islice(notes, MAX_NOTES), *borrowings(one.point.gpu for one in answers)]:
        say()
        say(" ".join(assumed), style="dim")
    for name, ask in asks if view.explain and page.explain else ():
        if name:
            say()
            say(name, style="bold reverse")
        assert page.explain
        page.explain(ask)
