"""Figures as a reader wants them: three digits and a unit. Sentences, tables and plots all use these."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

MICROSECONDS = {"ns": 1e-3, "us": 1, "ms": 1e3, "s": 1e6}
TIME_UNITS = {unit.replace("u", "µ"): us for unit, us in MICROSECONDS.items() if us >= 1}
SIZE_UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_PREFIXES = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}


def digits(value: float) -> str:
    """Three significant digits, or every digit of the whole part: 0.0123, 1.20, 45.6, 7,890."""
    if abs(value) >= 1e15:
        return f"{value:.3g}"
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value else "0"


def duration(us: float) -> str:
    unit, scale = _unit(us, TIME_UNITS)
    return f"{us:.2f} {unit}" if 0 < abs(us) < 1 else f"{digits(us / scale)} {unit}"


def in_microseconds(key: str, time: float) -> float:
    """A time whose key, such as tpot_ms, ends with its unit."""
    return time * MICROSECONDS[key.rpartition("_")[2]]


def span(low_us: float, high_us: float) -> str:
    """Both ends in one unit: 5.80-6.41 ms."""
    unit, scale = _unit(high_us, TIME_UNITS)
    return f"{digits(low_us / scale)}-{digits(high_us / scale)} {unit}"


def size(size_bytes: float) -> str:
    unit, scale = _unit(size_bytes, SIZE_UNITS)
    return f"{size_bytes:.0f} B" if scale == 1 else f"{digits(size_bytes / scale)} {unit}"


def metric(value: float, unit: str) -> str:
    """With a decimal prefix: 3.35 TB/s, 650 TFLOP/s."""
    prefix, scale = _unit(value, _PREFIXES)
    return f"{digits(value / scale)} {prefix}{unit}"


def energy(joules: float) -> str:
    unit, scale = _unit(joules, {"µJ": 1e-6, "mJ": 1e-3, "J": 1, "kJ": 1e3, "MJ": 1e6})
    return f"{digits(joules / scale)} {unit}"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def parameters(count: float) -> str:
    """As models are named: 494M, 8.03B, 1,026B."""
    return f"{digits(count / 1e9)}B" if count >= 999.5e6 else f"{digits(count / 1e6)}M"


def dollars(amount: float) -> str:
    if 0 < amount < 1e-4:  # one request's cost, which `digits` would write with an exponent
        return f"${Decimal(digits(amount)):f}"
    return f"${amount:,.2f}" if amount >= 0.1 else f"${digits(amount)}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def listed(words: Sequence[str], conjunction: str = "and") -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)


def shell_parts(command: str) -> list[str]:
    """The program, and then each flag with its value, as they were quoted."""
    parts: list[str] = []
    for word in re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", command):
        parts.append(word if word.startswith("-") or not parts else f"{parts.pop()} {word}")
    return parts


def printable(text: str) -> str:
    """The text on one line, with no control character that could drive a terminal."""
    return str(text) if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def _unit(value: float, units: Mapping[str, float]) -> tuple[str, float]:
    """The smallest unit in which the value rounds to under 1,000."""
    *smaller, largest = units.items()
    return next((unit for unit in smaller if abs(value) < 999.5 * unit[1]), largest)
