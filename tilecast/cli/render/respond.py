"""What every predicting command does with its sweep: answer it, rank it and show it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from tilecast.cli.render import (
    comparisons,
    diagnoses,
    kernels,
    memory,
    overview,
    requests,
    simulations,
    steps,
    working,
)
from tilecast.cli.render.columns import label
from tilecast.cli.render.terminal import captured, note, progress, say, say_footnote, say_heading
from tilecast.errors import InputError, flag, respelled
from tilecast.explain import results
from tilecast.explain.diagnosis import Diagnosis
from tilecast.explain.results import Record
from tilecast.explain.verdicts import borrowings
from tilecast.hw_profiles import Gpu
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Memory, Step
from tilecast.model.timing.occupancy import Occupancy
from tilecast.serving import Comparison, Generation, Simulation
from tilecast.tables.answers import Answer, answer, keep_few, records_of
from tilecast.tables.kinds import DECODE, PREFILL, SIMULATED, Kind
from tilecast.tables.ranking import flat_keys, ranked
from tilecast.tables.sweeps import Sweep
from tilecast.tables.write import write_csv, write_json

if TYPE_CHECKING:
    from tilecast.cli.options import View

BATCH_ROWS = 1000  # results are written this many at a time, so a small run that fails has written nothing
MAX_SIDE_BY_SIDE = 4
MAX_EXPLAINED = 12
MAX_NOTES = 8

# How each type of result is shown, and its working where that has not given it all.
Show = Callable[[Any], None]
PAGES: dict[type, tuple[Show, Show | None]] = {
    Estimate: (kernels.show, working.kernel),
    Occupancy: (kernels.show_occupancy, None),
    Step: (steps.show, steps.explain),
    Memory: (memory.show, None),
    Generation: (requests.show, requests.explain),
    Simulation: (simulations.show, simulations.explain),
}


def respond(kind: Kind, sweep: Sweep, view: "View") -> None:
    warnings: dict[str, None] = {}

    def answered() -> Iterator[Answer]:
        for point in sweep if view.scrolls and view.format != "table" else progress(sweep):
            yield (one := answer(kind, point, view.format == "json", view.keep_going))
            keep_few(warnings, one.warnings)

    answers: Iterable[Answer] = answered()
    if view.explain and (count := min(len(sweep), view.top or len(sweep))) > MAX_EXPLAINED:
        raise InputError(
            f"`explain` takes up to {MAX_EXPLAINED} answers, not {count:,}; add `top` to pick some"
        )
    if view.ranks:
        answers = ranked(answers, view.sort or kind.best_first, view.top, attrgetter("record"))
    if view.output:
        from tilecast.cli.render import drawing

        answers = list(answers)
        drawing.draw(kind, answers, sweep.varying, view)
    if view.format == "table":
        _print(kind, list(answers), sweep.varying, view)
    else:
        worked = view.explain and view.format == "json" and "evidence" in kind.results
        write_records((_with_working(kind, one) if worked else one.record for one in answers), view.format)
    print_warnings(warnings)


def explained(result: Any) -> str:
    """What --explain prints for one result."""
    with captured() as text:
        if isinstance(result, Comparison):
            comparisons.show(records_of(result), {"": result}, [], explain=True)
        elif isinstance(result, Diagnosis):
            diagnoses.show(result)
        else:
            show, explain = PAGES[type(result)]
            show(result)
            _print_assumptions(result.notes, [getattr(result, "deployment", result).gpu])
            if explain:
                explain(result)
    return text.getvalue()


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
        note(f"warning: {respelled(warning, flag)}")


def _again(kind: Kind, one: Answer) -> Any:
    """Its typed result, unless it had no answer."""
    return None if one.record[kind.leading.split()[0]] is None else kind.ask(one.point)


def _with_working(kind: Kind, one: Answer) -> Record:
    result = _again(kind, one)
    return one.record | {"working": result and results.working(result)}


def _print(kind: Kind, answers: list[Answer], swept: list[str], view: "View") -> None:
    few = answers if len(answers) <= MAX_EXPLAINED else []
    named = {label(one.record, swept): result for one in few if (result := _again(kind, one))}
    if swept:
        overview.print_sweep(answers, swept, kind.leading.split(), in_order=not view.ranks)
        if kind in (DECODE, PREFILL) and 0 < len(named) <= MAX_SIDE_BY_SIDE and not view.explain:
            steps.side_by_side(named)
    elif named:
        _show(kind, named[""])
    else:
        point, record, *_ = answers[0]
        refusal = record.get("error") or f"This cannot launch on {point.gpu.label}: {record['reason']}."
        say(refusal, style="bold")
    _print_assumptions([note for one in answers for note in one.notes], [one.point.gpu for one in answers])
    for name, result in named.items() if view.explain else ():
        if swept:
            say_heading(name)
            _show(kind, result)
        if explain := PAGES[type(result)][1]:
            explain(result)


def _show(kind: Kind, result: Any) -> None:
    PAGES[type(result)][0](result)
    if kind is SIMULATED:
        working.simulation(result)


def _print_assumptions(notes: Iterable[str], gpus: Iterable[Gpu]) -> None:
    if assumed := [*islice(dict.fromkeys(notes), MAX_NOTES), *borrowings(gpus)]:
        say_footnote(respelled(" ".join(assumed), flag))
