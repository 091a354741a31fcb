"""`predict`: every row of a table, or every run of a benchmark."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from tilecast.cli.options import View, fills_columns, sweeps
from tilecast.cli.render.columns import print_constants, print_records, varying
from tilecast.cli.render.replays import print_replay
from tilecast.cli.render.respond import batches, print_warnings, write_records
from tilecast.cli.render.terminal import note, progress, say
from tilecast.errors import InputError, flag, respelled
from tilecast.explain.results import Record
from tilecast.explain.verdicts import borrowings
from tilecast.model.inputs import INPUTS
from tilecast.readable import counted, in_microseconds, listed
from tilecast.tables.benchmarks import is_benchmark, read_benchmarks
from tilecast.tables.cells import SCORED, TIMES
from tilecast.tables.fill import Filling
from tilecast.tables.ranking import ranked
from tilecast.tables.read import open_table
from tilecast.tables.replay import replay_of
from tilecast.tables.settled import COLUMN
from tilecast.tables.sweeps import Sweep

EXTRAS = ("bound", "fits", "tokens_per_s", "evidence")


@sweeps({}, gpu=None, without=("explain", "plot"))
@fills_columns()
def predict(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A CSV table (- is standard input), or a benchmark's JSON.")
    ],
    sweep: Sweep,
    view: View,
    flags: Mapping[str, Any],
) -> None:
    """Predict every row of a CSV table, and score the rows that have a measured time or power.

    The columns are the flags' names with underscores. A flag fills in for a column that is missing or empty.
    The result of vllm bench serve, SGLang's benchmark, AIPerf or GuideLLM is replayed in the simulation.
    """
    if is_benchmark(file):
        _replay(file, sweep, view, flags)
        return
    with open_table(file, flags) as table:
        filling = Filling(table, sweep.axes, view.format == "json", view.keep_going)
        records: Iterable[Record] = filling if view.scrolls else progress(filling)
        if view.ranks:
            records = ranked(records, view.sort or table.kind.best_first, view.top, lambda record: record)
        if view.output:
            _draw(records := list(records), view.output)
        if view.format == "table":
            _print_table(filling, records)
        else:
            write_records(records, view.format, filling.keys)
    print_warnings(filling.warnings)
    for line in (*borrowings(filling.gpus.values()), *_summary(filling), *table.unused()):
        note(line)


def _replay(file: Path, sweep: Sweep, view: View, flags: Mapping[str, Any]) -> None:
    benchmarks, notes = read_benchmarks(file), dict[str, None]()
    if "gpu" not in sweep.axes:
        raise InputError(f"{file} does not say which GPU it ran on; give `gpu`")
    answers = []
    for benchmark, gpu in progress(list(product(benchmarks, sweep.gpus)), "simulating"):
        try:
            run = (replay := replay_of(benchmark, flags)).run(gpu)
        except InputError as error:
            if not view.keep_going:
                raise
            note(f"Left out {error.spelled(flag)}")
            continue
        answers.append((replay.record(run), replay, run))
        notes |= dict.fromkeys([*replay.notes, *(f"warning: {text}" for text in run.warnings)])
    if not answers:
        raise InputError(f"no run of {file} could be replayed")
    if view.ranks:
        answers = list(ranked(answers, view.sort or "-tokens_per_s", view.top, lambda answer: answer[0]))
    records = [record for record, *_ in answers]
    if view.output:
        _draw(records, view.output)
    if view.format != "table":
        write_records(records, view.format)
    for number, (_, replay, run) in enumerate(answers if view.format == "table" else ()):
        if number:
            say()
        print_replay(replay, run)
    for text in notes:
        note(respelled(text, flag))


def _draw(records: Sequence[Record], path: Path) -> None:
    from tilecast import plots

    pairs = []
    for record in (record for record in records if record.get("error_pct") is not None):
        if not (time := next((key for key in TIMES if record.get(f"measured_{key}")), None)):
            continue
        times_us = (in_microseconds(time, record[key]) for key in (time, f"measured_{time}"))
        pairs.append((record["gpu"], record.get("impl") or "", *times_us))
    if not pairs:
        raise InputError(f"-o draws predicted against measured, so the table needs {listed(TIMES, 'or')}")
    gpus, impls, predicted_us, measured_us = zip(*pairs, strict=True)
    plots.save(plots.predicted_against_measured(predicted_us, measured_us, labels=impls, panels=gpus), path)


def _print_table(filling: Filling, records: Iterable[Record]) -> None:
    """A page at a time, so that memory stays flat."""
    pages = 0
    for pages, page in enumerate(batches(records), 1):
        if pages > 1:
            say()
        _print_page(filling, page)
    if not pages:
        say(f"{filling.table.name} has no rows.")


def _print_page(filling: Filling, page: Sequence[Record]) -> None:
    columns, keys = filling.table.columns, filling.keys
    inputs = [column.key for column in columns if column.role in ("gpu", "input")]
    inputs = list(dict.fromkeys(["gpu", *inputs, *filling.hardware]))
    changing = varying(page, inputs) or [key for key in inputs if page[0][key] is not None]
    measured = [key for key in SCORED if f"measured_{key}" in keys]
    main = [key for key in (*reversed(TIMES), "error_pct") if key in keys]
    if measured and measured[0] not in TIMES:
        main = [measured[0], f"measured_{measured[0]}", "error_pct"]
    main = main or filling.table.kind.leading.split()[:3]
    pairs = (key for name in (*main, *measured) for key in (name, f"measured_{name}"))
    results = [key for key in dict.fromkeys(pairs) if key in keys]
    others = [column.key for column in columns if column.role == "other" and column.key != COLUMN]
    extra = [key for key in dict.fromkeys([*EXTRAS, *others]) if key in keys and key not in results]
    # Room goes first to the inputs that are words, then to the measurements, and last to the extras.
    words = [key for key in changing if key in INPUTS and key != "model" and not INPUTS[key].is_number]
    optional = [*words, *(key for key in results if key not in main), *extra]
    shown = print_records(page, [*changing, *results, *extra], optional)
    print_constants(page, [key for key in inputs if key not in changing and page[0][key] is not None])
    if hidden := [key for key in changing if key not in shown]:
        say(f"There is no room for {listed(hidden)}; --format csv has every column.", style="dim")


def _summary(filling: Filling) -> Iterator[str]:
    for time, errors in filling.errors.items():
        yield (
            f"{time} on {counted(errors.rows, 'measured row')}: "
            f"mean absolute error {errors.total_absolute_pct / errors.rows:.1f}%, "
            f"bias {errors.total_pct / errors.rows:+.1f}%, "
            f"worst {errors.worst_pct:+.1f}% (line {errors.worst_line})"
        )
    if filling.refused:
        yield f"{counted(filling.refused, 'row')} could not be answered; each has its cause under `error`"
