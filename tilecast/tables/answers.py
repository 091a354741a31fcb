"""From a question or a result to its record: the flat row of a CSV, with JSON's nested detail on request."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilecast import serving
from tilecast.errors import InputError
from tilecast.explain import results
from tilecast.explain.results import Record
from tilecast.hw_profiles import Gpu, load_gpu
from tilecast.hw_profiles.figures import figures
from tilecast.model.result import Result
from tilecast.model.timing.occupancy import CannotLaunchError
from tilecast.readable import digits
from tilecast.serving.calls import COMPARED_GPUS, SEARCHED
from tilecast.serving.comparison import overlaps, targets_of
from tilecast.tables import settled
from tilecast.tables.kinds import BY_CALL, BY_RESULT, SERVER, Kind
from tilecast.tables.sweeps import DEFAULT_GPU, Point, sweep_of

MAX_WARNINGS = 5


class Answer(NamedTuple):
    """A question and its record. The typed result is large and quick to make again, so it is not kept."""

    point: Point
    record: Record
    notes: Sequence[str] = ()  # what was assumed
    warnings: Sequence[str] = ()


def keep_few(kept: dict[str, None], warnings: Sequence[str]) -> None:
    """The first few warnings of a run, once each."""
    kept.update((text, None) for text in warnings if len(kept) < MAX_WARNINGS)


def answer(kind: Kind, point: Point, detailed: bool = False, keep_going: bool = False) -> Answer:
    """The record has the GPU, every input as it was settled, and the results; `detailed` adds nested ones."""
    found: Record = {"error": None} if keep_going else {}
    try:
        result = kind.ask(point)
    except InputError as error:
        if isinstance(error, CannotLaunchError) and "reason" in kind.results:
            block = results.read(results.CANNOT_LAUNCH, error.occupancy)
            found |= {key: value for key, value in block.items() if key in kind.results}
        elif keep_going:
            found["error"] = error.spelled(str)
        else:
            raise
        return Answer(point, _record(kind, point, found))
    record = _record(kind, point, found | _results(kind, result, detailed))
    return Answer(point, record, result.notes, result.warnings)


def sweep(call: Callable[..., Result], model: Any = None, **inputs: Any) -> list[Record]:
    """The flat rows of `call` over every combination of its inputs, ready for `pandas.DataFrame`.

    Each input is a value, a list, a range, an array, or a text of the command line such as "1k..128k:x2".
    The first changes slowest. A GPU's figure is an input too, as in sms=[64, 132] or set="clock=1x,2x".
    """
    if call is not serving.compare and call not in BY_CALL:
        raise InputError("sweep takes one of tilecast's predictions, such as tilecast.decode")
    gpus = COMPARED_GPUS if call is serving.compare else DEFAULT_GPU
    points = sweep_of({"model": model, **inputs} | ({"gpu": gpus} if inputs.get("gpu") is None else {}))
    if call is serving.compare:
        return [row for given in points.across_gpus() for row in records_of(call(gpu=points.gpus, **given))]
    return [answer(BY_CALL[call], point).record for point in points]


def records_of(result: Result, detailed: bool = False) -> list[Record]:
    """Its one record. A comparison has one for each GPU: that of its best set-up, with its place."""
    if isinstance(result, serving.Comparison):
        return list(_choices(result, detailed))
    if not result.question:
        return [results.read(BY_RESULT[type(result)].results, result)]
    call, arguments = result.question
    point = Point(load_gpu(arguments["gpu"]), {name: arguments[name] for name in arguments if name != "gpu"})
    return [_record(BY_CALL[call], point, _results(BY_CALL[call], result, detailed))]


def brief(result: Result) -> str:
    """What was asked, and the few results that matter most."""
    kind = BY_RESULT[type(result)]
    keys = [key for key in kind.leading.split() if key in kind.results][:3]
    found = ", ".join(f"{key}={_short(kind.results[key](result))}" for key in keys)
    asked = result.question[1] if result.question else {}
    return f"{found} for {', '.join(f'{name}={_short(asked[name])}' for name in asked)}" if asked else found


def _short(value: Any) -> str:
    if isinstance(value, float):
        return digits(value).replace(",", "")
    return str(value.label if isinstance(value, Gpu) else settled.as_cell(value))[:80]


def _choices(comparison: serving.Comparison, detailed: bool) -> Iterator[Record]:
    targets = targets_of(comparison)._asdict()
    for rank, choice in enumerate(comparison.choices, 1):
        place = {
            "rank": rank,
            "too_close": overlaps(comparison, choice) if rank > 1 else comparison.too_close,
        }
        record = (
            _fleet(comparison, choice, detailed)
            if comparison.trials
            else records_of(choice.best, detailed)[0]
        )
        yield record | targets | place | results.read(results.CHOICE, choice)


def _fleet(comparison: serving.Comparison, choice: serving.Choice, detailed: bool) -> Record:
    """The row that `simulate` gives for the plan, with no results where nothing fits."""
    assert comparison.trials
    run = choice.best
    if choice.fleet:
        [record] = records_of(choice.fleet.simulation, detailed)
    else:
        asked = comparison.question[1] if comparison.question else {}
        given = {name: asked[name] for name in SERVER.defaults.keys() & asked.keys() - {*SEARCHED}}
        layout = {name: getattr(run.deployment, name) for name in ("tp", "pp", "ep", "dp_attention")}
        record = _record(SERVER, Point(choice.gpu, given | layout), {})
    shared = {key: results.REQUESTS[key](run) for key in ("layout", "fits", "evidence", "weakest")}
    return record | shared | {"price": run.price, "percentile": comparison.trials.percentile}


def _record(kind: Kind, point: Point, found: Record) -> Record:
    # Of a list of prices, the result settles which is this GPU's.
    given = {name: settled.as_cell(value) for name, value in point.arguments.items() if name != "price"}
    record = gpu_record(point.gpu) | kind.blank | given | {kind.columns[name]: given[name] for name in given}
    record |= found
    return record | {settled.COLUMN: settled.settled_cell(kind, point, record)}


def _results(kind: Kind, result: Any, detailed: bool) -> Record:
    record = kind.settled(result) | results.read(kind.results, result)
    return record | results.detail(result) if detailed else record


def gpu_record(gpu: Gpu) -> Record:
    """The GPU's name and, if it was changed, `set` and the value that each changed figure now has."""
    if not gpu.overrides:
        return {"gpu": gpu.name}
    changed = [override.partition("=")[0] for override in gpu.overrides]
    values = {figure.name: figure.value for figure in figures(gpu) if figure.name in changed}
    return {"gpu": gpu.name, "set": " ".join(gpu.overrides)} | {name: values[name] for name in changed}
