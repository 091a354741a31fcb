"""Several values as people type them: lists, ranges such as 1k..128k:x2, uneven batches and prices."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice, takewhile
from typing import TypeVar

from tilecast.errors import InputError
from tilecast.model.inputs.values import parse_number, parse_whole

MAX_POINTS = 100_000
MAX_SEQUENCES = 2**20
ANY_GPU = ""

_TIMES = re.compile(r"[x*\N{MULTIPLICATION SIGN}]", re.IGNORECASE)
Number = TypeVar("Number", int, float)
Value = TypeVar("Value")


def items_of(text: str) -> list[str]:
    """The items of a list, which commas separate."""
    items = [item.strip() for item in text.split(",") if item.strip()]
    if not items:
        raise InputError("give at least one value")
    return items


def refuse_grouping(text: str) -> None:
    """Refuse 4,096, which no one means as the list of 4 and 96."""
    if grouped := re.search(r"\d+,0\d\d\b", text):
        raise InputError(f"commas separate values, so write {grouped[0]} as {grouped[0].replace(',', '')}")


def parse_numbers(item: str, parse: Callable[[str], Number]) -> list[Number]:
    """One number, or every value of a range."""
    return capped(_range(item, parse)) if ".." in item else [parse(item)]


def capped(values: Iterable[Value]) -> list[Value]:
    kept = list(islice(values, MAX_POINTS + 1))
    if len(kept) > MAX_POINTS:
        raise InputError(f"that is over the limit of {MAX_POINTS:,} values; add a step, as in 1k..128k:x2")
    return kept


def parse_lengths(text: str) -> tuple[int, ...]:
    """An uneven batch: 31x512,1x64k is 31 sequences of 512 and one of 65,536."""
    lengths: list[int] = []
    for item in items_of(re.sub(r"[;+]", ",", text)):
        *times, length = _TIMES.split(item, maxsplit=1)
        copies = parse_whole(times[0]) if times else 1
        if not 1 <= copies <= MAX_SEQUENCES - len(lengths):
            raise InputError(f"{item[:80]!r}: a batch holds 1 to {MAX_SEQUENCES:,} sequences of each length")
        lengths += [parse_whole(length)] * copies
    return tuple(lengths)


def parse_prices(text: str) -> dict[str, float]:
    """Dollars per hour by GPU name. A number alone is the price of ANY_GPU."""
    prices: dict[str, float] = {}
    items = items_of(text)
    for item in items:
        gpu, equals, dollars = item.rpartition("=")
        if len(items) > 1 and not equals:
            raise InputError(f"{item[:80]!r} is not GPU=DOLLARS_PER_HOUR, as in a100=1.5,h100=3")
        if prices.setdefault(gpu.strip(), price := parse_price(dollars)) != price:
            raise InputError(f"{gpu.strip()[:80]!r} has two prices")
    return prices


def parse_price(text: str) -> float:
    if (dollars := parse_number(text.strip().removeprefix("$"))) <= 0:
        raise InputError(f"a price must be above 0, not {text.strip()}")
    return dollars


def _range(text: str, parse: Callable[[str], Number]) -> Iterator[Number]:
    """FIRST..LAST, both included; then :STEP to add at each step, or :xFACTOR to multiply."""
    ends, colon, step = (part.strip() for part in text.partition(":"))
    first_text, _, last_text = ends.partition("..")
    if not first_text or not last_text or last_text.startswith(".") or (colon and not step):
        raise InputError(f"{text[:80]!r} is not a range such as 10..49, 0..4k:512 or 1k..128k:x2")
    first, last = parse(first_text.strip()), parse(last_text.strip())
    if last < first:
        raise InputError(f"the range {text} is empty; put the smaller end first")
    if _TIMES.match(step):
        return _geometric(first, last, parse_number(step[1:]))
    stride = parse(step) if step else 1
    if stride <= 0:
        raise InputError(f"the step of {text} must be positive")
    return takewhile(lambda value: value <= last, (_like(first, first + stride * i) for i in count()))


def _geometric(first: Number, last: Number, factor: float) -> Iterator[Number]:
    if factor < 1.001 or first <= 0:
        raise InputError(
            "a range that multiplies must start above 0 and have a factor above 1, as in 1..64:x2"
        )
    steps = math.floor((math.log(last) - math.log(first)) / math.log(factor) + 1e-9)
    values = (min(last, _like(first, first * factor**i)) for i in range(min(steps, MAX_POINTS) + 1))
    return iter(dict.fromkeys(values))  # rounding may repeat a whole number


def _like(example: Number, value: float) -> Number:
    """The value as a whole number if `example` is one, else without the noise of 0.1 + 0.2."""
    return round(value) if isinstance(example, int) else float(f"{value:.12g}")
