"""A request's length: a number, or a distribution such as uniform:100:900 or lognormal:500:1:8k."""

import math
from random import Random

from tilecast.errors import InputError, require_sizes
from tilecast.model.inputs.values import parse_number, parse_whole

MAX_SIGMA = 5

Length = int | str


def parse_length(text: str) -> Length:
    """A distribution stays text, in its plainest spelling."""
    name, *fields = (field.strip() for field in text.lower().split(":"))
    if not fields:
        return parse_whole(text)
    if name == "uniform" and len(fields) == 2:
        low, high = map(parse_whole, fields)
        if 1 <= low <= high:
            require_sizes(high=high)
            return f"uniform:{low}:{high}"
        raise InputError(f"in {text}, LOW must be from 1 to HIGH")
    if name == "lognormal" and len(fields) in (2, 3):
        median, sigma, most = parse_whole(fields[0]), parse_number(fields[1]), [*map(parse_whole, fields[2:])]
        if 1 <= median <= min(most, default=median) and 0 <= sigma <= MAX_SIGMA:
            return ":".join(map(str, ["lognormal", median, sigma, *most]))
        raise InputError(
            f"in {text}, MEDIAN must be from 1 to MAX, and SIGMA (of the log) from 0 to {MAX_SIGMA}"
        )
    raise InputError(f"{text[:64]!r} is not a number, uniform:LOW:HIGH or lognormal:MEDIAN:SIGMA[:MAX]")


def draw(length: Length, count: int, random: Random) -> list[int]:
    if isinstance(length, int):
        return [length] * count
    name, first, second, *most = length.split(":")
    if name == "uniform":
        return [random.randint(int(first), int(second)) for _ in range(count)]
    drawn = (round(random.lognormvariate(math.log(int(first)), float(second))) for _ in range(count))
    return [max(1, min(one, int(most[0])) if most else one) for one in drawn]
