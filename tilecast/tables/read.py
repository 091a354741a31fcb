"""Read a CSV table into typed rows, one at a time."""

import io
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from tilecast.errors import InputError, respelled
from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.figures import DIMENSIONS
from tilecast.model.inputs import INPUTS
from tilecast.tables import dialect, settled
from tilecast.tables.cells import Column, columns_of, kind_of, value_of
from tilecast.tables.kinds import Kind
from tilecast.tables.sweeps import overridden

HEADER_LINES = 30  # the header is among the first of these
SAMPLE_ROWS = 200  # these settle the decimal mark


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

    def with_arguments(self, **arguments: Any) -> "Row":
        return replace(self, arguments={**self.arguments, **arguments})


class Table:
    """A table whose header has been read. Iterate over it once."""

    def __init__(self, name: str, stream: io.BufferedReader, flags: Mapping[str, Any] | None = None) -> None:
        """`flags` are values for the inputs whose columns are missing or empty."""
        self.name, self._flags = name, flags or {}
        lines = dialect.lines_of(stream)
        with self._naming_the_file():
            start = list(islice(lines, HEADER_LINES))
            if not "".join(start).strip():
                raise InputError("there is no header; the first line must name the columns")
            header = dialect.find_header(start, {"gpu", *INPUTS})
            rows = dialect.split_rows(chain(start[header.skipped_lines :], lines), header)
            _, self._titles = next(rows, (0, []))
            self.kind = kind_of(self._titles, self._flags)
            self.columns = columns_of(self._titles, self.kind)
            self._width, inputs = (
                len(self.columns),
                {one.argument for one in self.columns if one.role == "input"},
            )
            self.columns += [
                Column(name, self.kind.columns[name], "input") for name in self._flags if name not in inputs
            ]
            sample = list(islice(rows, SAMPLE_ROWS))
        self._rows = chain(sample, rows)
        numeric = [i for i, column in enumerate(self.columns) if column.holds_numbers]
        numbers = (cells[i] for _, cells in sample for i in numeric if i < len(cells))
        self._marks = dialect.marks_of(numbers, header.delimiter)

    def __iter__(self) -> Iterator[Row]:
        with self._naming_the_file():
            for line, cells in self._rows:
                if cells != self._titles:  # files joined end to end repeat it
                    yield self._row(line, cells)

    def locate(self, line: int, error: InputError) -> InputError:
        """The error with its line and column in front."""
        titles = {column.argument: column.title for column in self.columns if column.role != "measured"}
        titles = {column.name: column.title for column in self.columns} | titles
        column = next((f", column {titles[name]}" for name in error.inputs if name in titles), "")
        cause = re.sub(r"^`\w+`: ", "", str(error)) if column else str(error)
        return InputError(f"line {line}{column}: {respelled(cause, str)}")

    def unused(self) -> Iterator[str]:
        """A line that names the columns which change no answer, but for those that tilecast wrote itself."""
        names = {column.name for column in self.columns}
        own = {settled.COLUMN, *(DIMENSIONS if "set" in names else ())}
        others = (column for column in self.columns if column.role == "other" and column.name not in own)
        if titles := [column.title for column in others if not column.name.startswith("earlier_")]:
            yield f"{self.name}: columns not used in a table of {self.kind.name}: {', '.join(titles)}"

    def _row(self, line: int, cells: Sequence[str]) -> Row:
        width, errors = self._width, []
        if any(cell.strip() for cell in cells[width:]):
            errors.append(f"{len(cells)} cells under {width} columns; quote a cell that holds the delimiter")
        texts = dict(zip_longest((column.name for column in self.columns), cells[:width], fillvalue=""))
        values: dict[str, dict[str, Any]] = {"gpu": {}, "input": {}, "measured": {}}
        asked = dict(texts)
        for name, shown, text in settled.entries_of(texts.get(settled.COLUMN, "")):
            if name != "gpu" and name not in self.kind.columns.values():
                errors.append(
                    f"`{settled.COLUMN}`: {name[:80]!r} is no input; leave this cell as it was written"
                )
            elif name in texts and self._still_shows(texts[name], shown):
                asked[name] = text
        for column in (column for column in self.columns if column.role != "other"):
            try:
                if (value := value_of(column, asked[column.name], self._marks)) is not None:
                    values[column.role][column.argument] = value
            except InputError as error:
                errors.append(f"`{column.name}`: {error}")
        values["input"] = {**self._flags, **values["input"]}
        errors += [f"`{name}`: give a value" for name in self.kind.required if name not in values["input"]]
        gpu, overrides = values["gpu"].get("gpu"), values["gpu"].get("set", ())
        try:
            gpu = overridden(gpu, overrides) if gpu and overrides else gpu
        except InputError as error:
            errors.append(str(error))
        first_error = InputError(errors[0]) if errors else None
        return Row(line, self.kind, gpu, values["input"], values["measured"], texts, overrides, first_error)

    def _still_shows(self, cell: str, shown: str) -> bool:
        """Even after a spreadsheet has written 0.9 as 0,9, or a frame of data 8 as 8.0."""
        with suppress(ValueError):
            number = dialect.plain_number(cell.strip(), self._marks, whole=shown.isdigit())
            return float(number) == float(shown)
        return cell.strip().removeprefix("'").lower() == shown.lower()

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None


@contextmanager
def open_table(path: Path, flags: Mapping[str, Any] | None = None) -> Iterator[Table]:
    """The table in a file, or on standard input if the path is "-"."""
    piped = str(path) == "-"
    try:
        stream = open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped)  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    with stream:
        yield Table("standard input" if piped else str(path), stream, flags)


def read_rows(
    path: Path, tell: Callable[[str], object] = str, flags: Mapping[str, Any] | None = None
) -> list[Row]:
    """Every row of a table, all of which must be sound. `tell` hears of the columns that are not used."""
    with open_table(path, flags) as table:
        rows = list(table)
    for row in rows:
        if row.error:
            raise InputError(f"{table.name}, {table.locate(row.line, row.error)}")
    for line in table.unused():
        tell(line)
    return rows
