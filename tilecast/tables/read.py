"""Read a CSV table into typed rows, one at a time."""

import io
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu, load_gpu
from tilecast.tables import dialect
from tilecast.tables.inputs import INPUTS
from tilecast.tables.kinds import KINDS, Kind
from tilecast.tables.sweep import overridden, parse_overrides
from tilecast.tables.values import parse_number

MAX_COLUMNS = 1000
HEADER_LINES = 30  # the header is among the first of these
SAMPLE_ROWS = 200  # these settle the decimal mark

TIMES = ("time_us", "latency_s", "tpot_ms", "ttft_ms")  # the first that a row has gives its error_pct
_NO_VALUE = {"", "-", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "none", "null"}
_WORDS = {"bound", "evidence", "limiter", "reason", "fits", "weakest", "layout"}


class Column(NamedTuple):
    title: str  # as the file has it
    name: str
    role: Literal["gpu", "input", "measured", "other"]


@dataclass(frozen=True)
class Row:
    line: int
    kind: Kind
    gpu: Gpu | None  # with the row's `set` applied; None if it names none
    arguments: Mapping[str, Any]  # the inputs that are not empty, typed
    measured: Mapping[str, Any]  # the columns with a result's name that are not empty
    cells: Mapping[str, str]  # every column's text, by name; an unknown column's name is its title
    overrides: tuple[tuple[str, str], ...] = ()  # its `set`
    error: InputError | None = None  # of the first cell that cannot be read

    def predict(self, gpu: Gpu) -> Any:
        """The model's own typed result for this row on `gpu`."""
        return self.kind.call(gpu=gpu, **self.arguments)


class Table:
    """A table whose header has been read. Iterate over it once."""

    def __init__(self, name: str, stream: io.BufferedReader) -> None:
        self.name = name
        lines = dialect.lines_of(stream)
        with self._naming_the_file():
            start = list(islice(lines, HEADER_LINES))
            if not "".join(start).strip():
                raise InputError("there is no header; the first line must name the columns")
            header = dialect.find_header(start, {"gpu", *INPUTS})
            rows = dialect.split_rows(chain(start[header.skipped_lines :], lines), header)
            _, self._titles = next(rows, (0, []))
            self.kind = _kind_of(self._titles)
            self.columns = _columns(self._titles, self.kind)
            sample = list(islice(rows, SAMPLE_ROWS))
        self._rows = chain(sample, rows)
        numeric = [i for i, column in enumerate(self.columns) if _is_number(column)]
        numbers = (cells[i] for _, cells in sample for i in numeric if i < len(cells))
        self._decimal_mark = dialect.decimal_mark(numbers, header.delimiter)

    def __iter__(self) -> Iterator[Row]:
        with self._naming_the_file():
            for line, cells in self._rows:
                if cells != self._titles:  # files joined end to end repeat it
                    yield self._row(line, cells)

    def locate(self, line: int, error: InputError) -> InputError:
        """The error with its line and column in front."""
        titles = {column.name: column.title for column in self.columns}
        column = next((f", column {titles[name]}" for name in error.inputs if name in titles), "")
        cause = error.spelled(lambda name: "" if str(error).startswith(f"`{name}`: ") else name)
        return InputError(f"line {line}{column}: {cause.removeprefix(': ')}")

    def _row(self, line: int, cells: Sequence[str]) -> Row:
        texts = {column.name: cell for column, cell in zip(self.columns, cells, strict=False)}
        values: dict[str, dict[str, Any]] = {"gpu": {}, "input": {}, "measured": {}}
        errors = []
        if any(cell.strip() for cell in cells[len(self.columns) :]):
            errors.append(
                f"{len(cells)} cells under {len(self.columns)} columns; quote a cell that has a comma"
            )
        for column in self.columns:
            text = texts.setdefault(column.name, "").strip()
            if column.role != "other" and text.lower() not in _NO_VALUE:
                try:
                    values[column.role][column.name] = _value(column, text, self._decimal_mark)
                except InputError as error:
                    errors.append(f"`{column.name}`: {error}")
        errors += [f"`{name}`: give a value" for name in self.kind.required if name not in values["input"]]
        gpu, overrides = values["gpu"].get("gpu"), values["gpu"].get("set", ())
        try:
            gpu = gpu and overridden(gpu, overrides)
        except InputError as error:
            errors.append(f"`set`: {error}")
        first_error = InputError(errors[0]) if errors else None
        return Row(line, self.kind, gpu, values["input"], values["measured"], texts, overrides, first_error)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None


@contextmanager
def open_table(path: Path) -> Iterator[Table]:
    """The table in a file, or on standard input if the path is "-"."""
    piped = str(path) == "-"
    try:
        stream = open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped)  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    with stream:
        yield Table("standard input" if piped else str(path), stream)


def read_rows(path: Path) -> list[Row]:
    """Every row of a table, all of which must be sound."""
    with open_table(path) as table:
        rows = list(table)
    for row in rows:
        if row.error:
            raise InputError(f"{table.name}, {table.locate(row.line, row.error)}")
    return rows


def _kind_of(titles: Sequence[str]) -> Kind:
    names = {dialect.column_name(title) for title in titles}
    kind = next((kind for kind in KINDS if kind.marker in names), None)
    if kind is None:
        markers = ", ".join(kind.marker for kind in KINDS)
        raise InputError(f"no column says what to predict; the header needs one of {markers}")
    if missing := [name for name in kind.required if name not in names]:
        raise InputError(
            f"its {kind.marker} column makes it a table of {kind.name}; add {', '.join(missing)}"
        )
    return kind


def _columns(titles: Sequence[str], kind: Kind) -> list[Column]:
    if len(titles) > MAX_COLUMNS:
        raise InputError(f"the header is over the limit of {MAX_COLUMNS:,} columns")
    titles = [title.strip() for title in titles]
    while not titles[-1]:
        titles.pop()
    names = set(map(dialect.column_name, titles))
    columns: dict[str, Column] = {}
    for position, title in enumerate(titles, 1):
        column = _column(title or f"column_{position}", kind, names)
        if column.name in columns and column.role != "other":
            raise InputError(f"two columns are named {column.name}; remove one")
        name = f"{column.name}_{position}" if column.name in columns else column.name
        columns[name] = column._replace(name=name)
    return list(columns.values())


def _column(title: str, kind: Kind, names: Collection[str]) -> Column:
    name = dialect.column_name(title)
    if name in ("gpu", "set"):
        return Column(title, name, "gpu")
    if name in kind.columns:
        return Column(title, name, "input")
    # In predict's own output, measured_time_us is the measurement, and time_us is a prediction to make again.
    if name in kind.results and f"measured_{name}" in names:
        return Column(title, f"earlier_{name}", "other")
    if (result := name.removeprefix("measured_")) in kind.results:
        return Column(title, result, "measured")
    return Column(title, title, "other")


def _is_number(column: Column) -> bool:
    if column.role == "input":
        return INPUTS[column.name].is_number
    return column.role == "measured" and column.name not in _WORDS


@lru_cache(maxsize=4096)
def _value(column: Column, text: str, decimal_mark: str | None) -> Any:
    if column.role == "gpu":
        return load_gpu(text) if column.name == "gpu" else _one_value_each(text)
    if column.role == "measured":
        return _measurement(column, text, decimal_mark)
    one = INPUTS[column.name]
    if one.is_number:
        text = dialect.plain_number(text, decimal_mark, whole=one.parse is not parse_number)
    return one.parse(text)


def _measurement(column: Column, text: str, decimal_mark: str | None) -> Any:
    """A number where the cell is one. Only a time has to be."""
    try:
        number = parse_number(dialect.plain_number(text, decimal_mark, whole=False))
    except InputError:
        if column.name in TIMES:
            raise
        return text
    if column.name in TIMES and number <= 0:
        raise InputError(f"a measured time must be positive, not {text}; leave it empty if there is none")
    return int(number) if number.is_integer() and column.name not in TIMES else number


def _one_value_each(text: str) -> tuple[tuple[str, str], ...]:
    overrides = parse_overrides([text])
    if any(len(values) > 1 for values in overrides.values()):
        raise InputError("give each figure one value; a table sweeps by having more rows")
    return tuple((name, values[0]) for name, values in overrides.items())
