"""Records in order, by keys as people type them."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from tilecast.errors import unknown
from tilecast.explain.results import Record
from tilecast.readable import MICROSECONDS

Item = TypeVar("Item")


def ranked(
    items: Iterable[Item], sort: str, top: int | None, record_of: Callable[[Item], Record]
) -> list[Item]:
    """Ordered by the keys in `sort`, where -KEY is largest first. What is of no use comes last."""
    order = {key.strip().lstrip("-+"): key.strip().startswith("-") for key in sort.split(",")}

    def place(item: Item) -> list[Any]:
        record = record_of(item)
        rank: list[Any] = [record.get(key) is False for key in ("fits", "meets_targets") if key not in order]
        for name, down in order.items():
            value = record[key_named(name, flat_keys(record), "sort")]
            rank += value is None, isinstance(value, str), _Falling(value) if down else value
        return rank

    placed = ((place(item), index, item) for index, item in enumerate(items))  # so a bad key fails at once
    return [item for *_, item in (heapq.nsmallest(top, placed) if top else sorted(placed))]


class _Falling(NamedTuple):
    value: Any

    def __lt__(self, other: Sequence[Any]) -> bool:
        return bool(other[0] < self.value)


def flat_keys(record: Record) -> list[str]:
    return [key for key, value in record.items() if not isinstance(value, dict | list)]


def key_named(name: str, keys: Sequence[str], argument: str) -> str:
    """The key for a name as typed, in which a time's unit may be left out."""
    name = name.strip().lower().replace("-", "_")
    for key in (name, *(f"{name}_{unit}" for unit in MICROSECONDS)):
        if key in keys:
            return key
    raise unknown(f"`{argument}` key", name, keys)
