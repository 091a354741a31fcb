"""From a question to its record, and the ranking of records."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from tilecast.errors import InputError, unknown
from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.figures import figures
from tilecast.model.timing.occupancy import CannotLaunchError
from tilecast.serving import Comparison
from tilecast.tables import records
from tilecast.tables.kinds import REQUESTS, Kind
from tilecast.tables.records import Record
from tilecast.tables.sweep import Point

MAX_WARNINGS = 5

Item = TypeVar("Item")


class Answer(NamedTuple):
    """A question and its record. The typed result is large and quick to make again, so it is not kept."""

    point: Point
    record: Record
    notes: Sequence[str] = ()  # what was assumed
    warnings: Sequence[str] = ()


class Warnings(list[str]):
    """The first few warnings of a run, once each."""

    def noted(self, one: Answer) -> Answer:
        self.extend(text for text in one.warnings if text not in self and len(self) < MAX_WARNINGS)
        return one


def answer(kind: Kind, point: Point, detailed: bool = False, keep_going: bool = False) -> Answer:
    """The record has the GPU, every input as it was settled, and the results; `detailed` adds nested ones."""
    record = _question(kind, point) | ({"error": None} if keep_going else {})
    try:
        result = kind.ask(point)()
    except CannotLaunchError as refusal:
        if "reason" not in record:
            raise
        block = records.read(records.CANNOT_LAUNCH, refusal.occupancy)
        return Answer(point, record | {key: value for key, value in block.items() if key in record})
    except InputError as error:
        if not keep_going:
            raise
        return Answer(point, record | {"error": error.spelled(str)})
    record |= _results(kind, result, detailed)
    return Answer(point, record, getattr(result, "notes", ()), getattr(result, "warnings", ()))


def choice_records(comparison: Comparison, arguments: Mapping[str, Any], detailed: bool) -> Iterator[Record]:
    """A record for each GPU, best first: that of `generate` for its best set-up, and its place."""
    targets = {"max_ttft_ms": comparison.max_ttft_ms, "max_tpot_ms": comparison.max_tpot_ms}
    for rank, choice in enumerate(comparison.choices, 1):
        question = _question(REQUESTS, Point(choice.gpu, dict(arguments))) | targets
        place = {"rank": rank, "too_close": comparison.too_close and rank <= 2}
        yield (
            question
            | place
            | records.read(records.CHOICE, choice)
            | _results(REQUESTS, choice.best, detailed)
        )


def _question(kind: Kind, point: Point) -> Record:
    # Of a list of prices, the result settles which is this GPU's.
    given = {name: as_cell(value) for name, value in point.arguments.items() if name != "price"}
    return gpu_record(point.gpu) | kind.blank | given


def _results(kind: Kind, result: Any, detailed: bool) -> Record:
    return (
        kind.settled(result) | records.read(kind.results, result) | (kind.detail(result) if detailed else {})
    )


def gpu_record(gpu: Gpu) -> Record:
    """The GPU's name and, if it was changed, `set` and the value that each changed figure now has."""
    if not gpu.overrides:
        return {"gpu": gpu.name}
    changed = [override.partition("=")[0] for override in gpu.overrides]
    values = {figure.name: figure.value for figure in figures(gpu) if figure.name in changed}
    return {"gpu": gpu.name, "set": " ".join(gpu.overrides)} | {name: values[name] for name in changed}


def as_cell(value: Any) -> Any:
    """An input as a cell would spell it."""
    if isinstance(value, tuple):
        return ",".join(f"{len(list(copies))}x{length}" for length, copies in groupby(value))
    if isinstance(value, dict):
        return ",".join(f"{gpu}={dollars:g}".lstrip("=") for gpu, dollars in value.items())
    return value


def flat_keys(record: Record) -> list[str]:
    return [key for key, value in record.items() if not isinstance(value, dict | list)]


def ranked(
    items: Iterable[Item], sort: str, top: int | None, record_of: Callable[[Item], Record]
) -> list[Item]:
    """Ordered by the keys in `sort`, where -KEY is largest first. Those with no value come last."""
    order = [(key.strip().lstrip("-+"), key.strip().startswith("-")) for key in sort.split(",")]

    def place(item: Item) -> list[tuple[bool, bool, Any]]:
        record = record_of(item)
        values = [(record[_key(name, record)], falling) for name, falling in order]
        return [
            (value is None, isinstance(value, str), _Falling(value) if falling else value)
            for value, falling in values
        ]

    placed = ((place(item), item) for item in items)  # as they come, so that a bad key fails at once
    first = itemgetter(0)
    return [item for _, item in (heapq.nsmallest(top, placed, first) if top else sorted(placed, key=first))]


class _Falling(NamedTuple):
    value: Any

    def __lt__(self, other: Sequence[Any]) -> bool:
        return bool(other[0] < self.value)


def _key(name: str, record: Record) -> str:
    """The record's key for a name as typed, in which the unit may be left out."""
    name = name.lower().replace("-", "_")
    for key in (name, f"{name}_us", f"{name}_ms", f"{name}_s"):
        if key in record and not isinstance(record[key], dict | list):
            return key
    raise unknown("`sort` key", name, flat_keys(record))
