"""One value as people type it: a size such as 128k, a number, a switch."""

import re
from decimal import Decimal

from tilecast.errors import InputError

MAX_VALUE_CHARS = 64
MAX_MAGNITUDE = 1e30  # so that nothing worked out from a value overflows

_BINARY = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_NUMBER = re.compile(r"([-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?)\s*(.*)", re.ASCII | re.DOTALL)
_SWITCHES = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y", "on"), True) | dict.fromkeys(
    ("0", "0.0", "false", "f", "no", "n", "off"), False
)


def parse_whole(text: str) -> int:
    """A count: 4096, 4096.0, 4e3, or 4k, where k is 1,024 and m is 1,024 k."""
    if text.isascii() and text.isdigit() and len(text) < MAX_VALUE_CHARS:
        return int(text)
    number, unit = _split(text, "a whole number")
    size = number * _BINARY.get(unit, 1)
    if unit not in ("", "k", "m") or size != int(size):
        raise _not(text, "a whole number such as 8, 4096 or 128k")
    return int(size)


def parse_bytes(text: str) -> int:
    """A size in bytes. KB, MB and GB are binary, as they are in a GPU's profile and in engines' logs."""
    number, unit = _split(text, "a size")
    prefix = re.fullmatch(r"(?:([kmgt])i?)?b?", unit)
    if not prefix or (not prefix[1] and number != int(number)):
        raise _not(text, "a size such as 65536, 96KiB or 57.75GiB")
    return round(number * _BINARY.get(prefix[1], 1))


def parse_number(text: str) -> float:
    """A finite number. 90% is 0.9."""
    number, unit = _split(text, "a number")
    if unit not in ("", "%"):
        raise _not(text, "a number")
    return float(number / 100 if unit else number)


def parse_gbps(text: str) -> float:
    """A link's rate in Gb/s, which a bare number is. Only a capital B means bytes."""
    number, unit = _split(text, "a rate such as 400Gb/s or 50GB/s")
    match = re.fullmatch(r"(?:([mgt])(?:(?:b|bit|bits)(?:/s|ps)?)?)?", unit)
    gbps = float(number) * {"m": 1e-3, "t": 1e3}.get(match[1], 1) if match else 0
    gbps *= 8 if re.search("B(?![iI])", text) else 1
    if not 0.01 <= gbps <= 1e6:
        raise _not(text, "a rate from 0.01 to 1,000,000 Gb/s, such as 400Gb/s or 50GB/s")
    return gbps


def parse_switch(text: str) -> bool:
    try:
        return _SWITCHES[text.strip().lower()]
    except KeyError:
        raise _not(text, "true or false (or 1 or 0)") from None


def _split(text: str, wanted: str) -> tuple[Decimal, str]:
    """The number that a value starts with, and the unit after it in lower case."""
    match = len(text) <= MAX_VALUE_CHARS and _NUMBER.fullmatch(text.strip().lower())
    if not match:
        raise _not(text, wanted)
    if (size := abs(Decimal(match[1]))) and not 1 / MAX_MAGNITUDE <= size <= MAX_MAGNITUDE:
        raise InputError(f"{text.strip()} is too {'large' if size > 1 else 'small'} to be meant")
    return Decimal(match[1]), match[2]


def _not(text: str, wanted: str) -> InputError:
    return InputError(f"{text[:MAX_VALUE_CHARS]!r} is not {wanted}")
