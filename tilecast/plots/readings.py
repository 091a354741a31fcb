"""A sweep's results as plain numbers, which is all that its figures need."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilecast.errors import InputError
from tilecast.plots import style
from tilecast.readable import digits

WIDE = 20  # values that span a greater ratio get a logarithmic scale
TOO_BIG = "does not fit in memory"


class Reading(NamedTuple):
    """One result of a sweep. A `value` of None is a gap."""

    value: float | None
    x: float = 0
    y: float = 0  # a heat map's second input
    series: str = ""  # its line, its bar, or its heat map's panel
    span: tuple[float, float] | None = None  # an 80% range
    note: str = ""  # on a line, what changes there; on a heat map, the region that it is in
    fits: bool = True


class Input(NamedTuple):
    """What an axis is called, and how it writes a value."""

    name: str
    text: Callable[[float], str] = style.number


def answered(readings: Sequence[Reading]) -> list[Reading]:
    if known := [reading for reading in readings if reading.value is not None]:
        return known
    raise InputError("no row has that result, so there is nothing to draw")


def written(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) and value < 1e15 else digits(value)


def is_wide(values: Sequence[float]) -> bool:
    return 0 < WIDE * min(values) < max(values)
