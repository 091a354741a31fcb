"""What a table's columns are, and the value of a cell in each."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from tilecast.errors import InputError
from tilecast.hw_profiles import load_gpu
from tilecast.model.llm import load_model
from tilecast.tables.dialect import column_name, plain_number
from tilecast.tables.inputs import AUTO, INPUTS
from tilecast.tables.kinds import KINDS, Kind
from tilecast.tables.sweep import parse_overrides
from tilecast.tables.values import parse_number

MAX_COLUMNS = 1000
TIMES = ("time_us", "latency_s", "tpot_ms", "ttft_ms")  # the first that a row has gives its error_pct

_NO_VALUE = {"", "-", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "none", "null", AUTO}
_NO_MEASUREMENT = _NO_VALUE | {"nan", "#n/a"}
_WORDS = {"bound", "evidence", "limiter", "reason", "fits", "weakest", "layout", "verify_bound"}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6, "ms": 1e-3, "s": 1.0}
_WITH_UNIT = re.compile(rf"(.*\d)\s*({'|'.join(_SECONDS)})")


class Column(NamedTuple):
    title: str  # as the file has it
    name: str  # an input's or a result's; the title, if it is neither
    role: Literal["gpu", "input", "measured", "other"]

    @property
    def key(self) -> str:
        """Its name in the output."""
        return f"measured_{self.name}" if self.role == "measured" else self.name

    @property
    def holds_numbers(self) -> bool:
        if self.role == "input":
            return INPUTS[self.name].is_number
        return self.role == "measured" and self.name not in _WORDS


def kind_of(titles: Sequence[str]) -> Kind:
    names = set(map(column_name, titles))
    kind = next((kind for kind in KINDS if kind.marker in names), None)
    if kind is None:
        markers = ", ".join(kind.marker for kind in KINDS)
        raise InputError(f"no column says what to predict; the header needs one of {markers}")
    if missing := ", ".join(name for name in kind.required if name not in names):
        raise InputError(f"the column {kind.marker} makes this a table of {kind.name}; add {missing}")
    return kind


def columns_of(titles: Sequence[str], kind: Kind) -> list[Column]:
    if len(titles) > MAX_COLUMNS:
        raise InputError(f"the header is over the limit of {MAX_COLUMNS:,} columns")
    titles = [title.strip() for title in titles]
    while not titles[-1]:
        titles.pop()
    names = set(map(column_name, titles))
    columns: dict[str, Column] = {}
    for position, title in enumerate(titles, 1):
        column = _column(title or f"column_{position}", kind, names)
        if column.name in columns and column.role != "other":
            raise InputError(f"two columns are named {column.name}; remove one")
        name = f"{column.name}_{position}" if column.name in columns else column.name
        columns[name] = column._replace(name=name)
    return list(columns.values())


@lru_cache(maxsize=4096)
def value_of(column: Column, cell: str, decimal_mark: str | None) -> Any:
    """None where the cell is empty, or says that it is."""
    text = cell.strip()
    if text.lower() in (_NO_MEASUREMENT if column.role == "measured" else _NO_VALUE):
        return None
    if column.role == "gpu":
        return load_gpu(text) if column.name == "gpu" else _overrides(text)
    if column.name == "model":
        load_model(text)  # so that its error names the column
        return text
    text = unicodedata.normalize("NFKC", text)
    if column.role == "measured":
        return (
            _time(column.name, text, decimal_mark) if column.name in TIMES else _reading(text, decimal_mark)
        )
    one = INPUTS[column.name]
    return one.parse(
        plain_number(text, decimal_mark, one.parse is not parse_number) if one.is_number else text
    )


def _column(title: str, kind: Kind, names: Collection[str]) -> Column:
    name = column_name(title)
    if name in ("gpu", "set"):
        return Column(title, name, "gpu")
    if name in kind.columns:
        return Column(title, name, "input")
    # In predict's own output, measured_time_us is the measurement and time_us an earlier prediction.
    if name == "error_pct" or (name in kind.results and f"measured_{name}" in names):
        return Column(title, f"earlier_{name}", "other")
    if (result := name.removeprefix("measured_")) in kind.results:
        return Column(title, result, "measured")
    return Column(title, title, "other")


def _time(name: str, text: str, decimal_mark: str | None) -> float:
    """In the unit that the column's name ends with, whatever unit the cell adds."""
    scale = 1.0
    if with_unit := _WITH_UNIT.fullmatch(text):
        text, scale = with_unit[1], _SECONDS[with_unit[2]] / _SECONDS[name.rpartition("_")[2]]
    time = scale * parse_number(plain_number(text, decimal_mark, whole=False))
    if time < 1e-9:
        raise InputError(f"a measured time must be positive, not {text}; leave it empty if there is none")
    return time


def _reading(text: str, decimal_mark: str | None) -> float | str:
    """A measurement that nothing is worked out from, so it stays text if it is no number."""
    try:
        number = parse_number(plain_number(text, decimal_mark, whole=False))
    except InputError:
        return text
    return int(number) if number.is_integer() else number


def _overrides(text: str) -> tuple[tuple[str, str], ...]:
    overrides = parse_overrides([text])
    if any(len(values) > 1 for values in overrides.values()):
        raise InputError("give each figure one value; a table sweeps by having more rows")
    return tuple((name, values[0]) for name, values in overrides.items())
