"""What a table's columns are, and the value of a cell in each."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from tilecast.errors import InputError
from tilecast.hw_profiles import load_gpu
from tilecast.model.inputs import INPUTS, forms
from tilecast.model.inputs.values import parse_number
from tilecast.model.llm import load_model
from tilecast.readable import MICROSECONDS, in_microseconds
from tilecast.tables import settled
from tilecast.tables.dialect import NUMBER, Marks, column_name, plain_number
from tilecast.tables.kinds import KINDS, Kind
from tilecast.tables.sweeps import parse_overrides

MAX_COLUMNS = 1000
TIMES = ("time_us", "latency_s", "tpot_ms", "ttft_ms")  # the first that a row has gives its error_pct
SCORED = (*TIMES, "watts", "sustained_us")  # or else the first of these

_NO_VALUE = {"", "-", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "none", "null", forms.AUTO}
_NO_MEASUREMENT = _NO_VALUE | {"nan", "#n/a"}
_WITH_UNIT = re.compile(rf"(.*\d)\s*({'|'.join(MICROSECONDS)})")


class Column(NamedTuple):
    title: str  # as the file has it
    name: str  # an input's or a result's; the title, if it is neither
    role: Literal["gpu", "input", "measured", "other"]

    @property
    def key(self) -> str:
        """Its name in the output."""
        return f"measured_{self.name}" if self.role == "measured" else self.name

    @property
    def argument(self) -> str:
        return self.name.removeprefix("given_") if self.role == "input" else self.name

    @property
    def holds_numbers(self) -> bool:
        if self.role == "input":
            return INPUTS[self.argument].form not in (forms.LENGTHS, forms.MASK, forms.FILE)
        return self.role == "measured"


def kind_of(titles: Sequence[str], flags: Collection[str] = ()) -> Kind:
    own = set(map(column_name, titles))
    names = own | set(flags)
    kind = next((kind for kind in KINDS if {kind.marker, f"measured_{kind.marker}"} & names), None)
    if kind is None:
        markers = ", ".join(kind.marker for kind in KINDS if kind.marker in INPUTS)
        raise InputError(f"no column says what to predict; the header needs one of {markers}")
    if flags:  # they may narrow the kind, as `input_len` does a table of models, but never change it
        marked = [one for one in KINDS if one.marker in own]
        kind = marked[0] if marked and marked[0].marker not in kind.defaults else kind
    if stray := [name for name in flags if name not in kind.defaults]:
        raise InputError(f"`{stray[0]}` is no input of a table of {kind.name}")
    if missing := ", ".join(name for name in kind.required if name not in names):
        raise InputError(f"the column {kind.marker} makes this a table of {kind.name}; add {missing}")
    return kind


def columns_of(titles: Sequence[str], kind: Kind) -> list[Column]:
    if len(titles) > MAX_COLUMNS:
        raise InputError(f"the header is over the limit of {MAX_COLUMNS:,} columns")
    titles = [title.strip() for title in titles]
    while not titles[-1]:
        titles.pop()
    names, aliases = set(map(column_name, titles)), _aliases(kind)
    columns: dict[str, Column] = {}
    for position, title in enumerate(titles, 1):
        name = column_name(title := title or f"column_{position}")
        if name in aliases and not names & {aliases[name], f"measured_{aliases[name]}"}:
            names.add(name := aliases[name])
        column = _column(title, name, kind, names)
        if column.name in columns and column.role != "other":
            raise InputError(f"two columns are named {column.name}; remove one")
        name = f"{column.name}_{position}" if column.name in columns else column.name
        columns[name] = column._replace(name=name)
    return list(columns.values())


@lru_cache(maxsize=4096)
def value_of(column: Column, cell: str, marks: Marks) -> Any:
    """None where the cell is empty, or says that it is."""
    text = cell.strip()
    if text.lower() in (_NO_MEASUREMENT if column.role == "measured" else _NO_VALUE):
        return None
    if column.role == "gpu":
        return load_gpu(text) if column.name == "gpu" else _overrides(text)
    if column.name == "model":
        load_model(text)  # so that its error names the column
        return text
    plain = unicodedata.normalize("NFKC", text)
    if column.role == "measured":
        if column.name == "watts":
            return _watts(plain, marks)
        return _time(column, plain, marks) if column.name in SCORED else _reading(plain, marks)
    one = INPUTS[column.argument]
    if one.is_number or (column.holds_numbers and NUMBER.fullmatch(plain := plain.removeprefix("$"))):
        return one.take(
            plain_number(plain, marks, whole=one.form in (forms.WHOLE, forms.LENGTH, forms.BYTES))
        )
    return one.take(text if one.form in (forms.SOURCE, forms.MASK, forms.FILE) else plain)


def _aliases(kind: Kind) -> dict[str, str]:
    """Other tools' names for the kind's inputs, and its times in other units. The true name comes first."""
    inputs = {
        alias: column for name, column in kind.columns.items() for alias in INPUTS[name].aliases.split()
    }
    times = (key for key in TIMES if key in kind.results)
    return inputs | {f"{key.partition('_')[0]}_{unit}": key for key in times for unit in MICROSECONDS}


def _column(title: str, name: str, kind: Kind, names: Collection[str]) -> Column:
    if name in ("gpu", "set"):
        return Column(title, name, "gpu")
    if name in kind.columns.values():
        return Column(title, name, "input")
    # In predict's own output, measured_time_us is the measurement and time_us an earlier prediction.
    if name == "error_pct" or (name in kind.results and f"measured_{name}" in names):
        return Column(title, f"earlier_{name}", "other")
    if (result := name.removeprefix("measured_")) in kind.results:
        return Column(title, result, "measured")
    return Column(title, name if name == settled.COLUMN else title, "other")


def _time(column: Column, text: str, marks: Marks) -> float:
    """In the unit that the result's name ends with, whatever unit the title or the cell has."""
    unit = column_name(column.title)
    if with_unit := _WITH_UNIT.fullmatch(text.replace("\N{GREEK SMALL LETTER MU}", "u")):
        text, unit = with_unit.groups()
    scale = in_microseconds(unit, 1) / in_microseconds(column.name, 1)
    if (time := scale * parse_number(plain_number(text, marks, whole=False))) < 1e-9:
        raise InputError(f"a measured time must be positive, not {text}; leave it empty if there is none")
    return time


def _watts(text: str, marks: Marks) -> float:
    """With or without the unit that nvidia-smi writes."""
    if (watts := parse_number(plain_number(text.rstrip("Ww "), marks, whole=False))) < 1e-9:
        raise InputError(f"a measured power must be positive, not {text}; leave it empty if there is none")
    return watts


def _reading(text: str, marks: Marks) -> float | str:
    """A measurement that nothing is worked out from, so it stays text if it is no number."""
    try:
        number = parse_number(plain_number(text, marks, whole=False))
    except InputError:
        return text
    return int(number) if number.is_integer() else number


def _overrides(text: str) -> tuple[tuple[str, str], ...]:
    overrides = parse_overrides([text])
    if any(len(values) > 1 for values in overrides.values()):
        raise InputError("give each figure one value; a table sweeps by having more rows")
    return tuple((name, values[0]) for name, values in overrides.items())
