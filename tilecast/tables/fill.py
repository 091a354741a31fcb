"""Fill a table in: each row with its prediction, and its error where it has a measured time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilecast.errors import InputError
from tilecast.explain.results import Record
from tilecast.hw_profiles import Gpu
from tilecast.tables import settled
from tilecast.tables.answers import answer, gpu_record, keep_few
from tilecast.tables.cells import SCORED, TIMES, Column
from tilecast.tables.read import Row, Table
from tilecast.tables.sweeps import Point, Sweep


@dataclass
class Errors:
    """A running summary of `error_pct`."""

    rows: int = 0
    total_pct: float = 0.0
    total_absolute_pct: float = 0.0
    worst_pct: float = 0.0
    worst_line: int = 0

    def add(self, line: int, error_pct: float) -> None:
        self.rows += 1
        self.total_pct += error_pct
        self.total_absolute_pct += abs(error_pct)
        if abs(error_pct) >= abs(self.worst_pct):
            self.worst_pct, self.worst_line = error_pct, line


@dataclass
class Filling:
    """The records of a table's rows, made as they are asked for, and tallies of those made so far."""

    table: Table
    hardware: Mapping[str, Sequence[Any]]  # `gpu` for rows that have none, and overrides for every row
    detailed: bool = False
    keep_going: bool = False
    errors: dict[str, Errors] = field(default_factory=dict)  # by what was measured
    refused: int = 0
    warnings: dict[str, None] = field(default_factory=dict)
    gpus: dict[str, Gpu] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if "gpu" not in self.hardware and not any(column.name == "gpu" for column in self.table.columns):
            raise InputError(f"{self.table.name} has no gpu column; add one, or give `gpu`")
        self._overrides = {name: values for name, values in self.hardware.items() if name != "gpu"}
        self._blank: Record = dict.fromkeys(self.keys)

    @property
    def keys(self) -> list[str]:
        """The table's own columns, then those that are added."""
        kind, columns = self.table.kind, self.table.columns
        keys = [*(column.key for column in columns), "gpu"]
        keys += ["set", *self._overrides] if self._overrides else []
        keys += ["impl"] if "impl" in kind.defaults else []
        keys += kind.results
        keys += ["error_pct"] if any(f"measured_{key}" in keys for key in SCORED) else []
        keys += [settled.COLUMN]
        keys += ["error"] if self.keep_going else []
        return list(dict.fromkeys(keys))

    def __iter__(self) -> Iterator[Record]:
        for row in self.table:
            try:
                yield from [self._record(row, gpu) for gpu in self._gpus_of(row)]
            except InputError as error:
                located = self.table.locate(row.line, error)
                if not self.keep_going:
                    raise InputError(f"{self.table.name}, {located}") from None
                self.refused += 1
                yield self._blank | self._cells(row) | {"error": str(located)}

    def _gpus_of(self, row: Row) -> Sequence[Gpu]:
        if row.error:
            raise row.error
        if row.gpu and not self._overrides:
            return [row.gpu]
        if not row.gpu and "gpu" not in self.hardware:
            raise InputError("`gpu`: name one, or give --gpu for the rows that have none")
        axes = {name: [value] for name, value in row.overrides} if not row.gpu else {"gpu": [row.gpu]}
        return Sweep({**self.hardware, **axes}).gpus

    def _record(self, row: Row, gpu: Gpu) -> Record:
        self.gpus[gpu.name] = gpu
        kind, point = row.kind, Point(gpu, dict(row.arguments))
        _, answered, _, warnings = answer(kind, point, self.detailed)
        keep_few(self.warnings, warnings)
        record: Record = self._blank | self._cells(row)
        record |= {key: value for key, value in gpu_record(gpu).items() if key in record}
        record |= {key: answered[key] for key in kind.results if kind.columns.get(key) != key}
        echoed = (name for name, *_ in settled.entries_of(row.cells.get(settled.COLUMN, "")))
        unasked = (name for name in ("impl", *kind.results) if name not in row.arguments)
        record |= {key: answered[key] for key in (*echoed, *unasked) if key in record and key in answered}
        record[settled.COLUMN] = settled.settled_cell(kind, point, record)
        scored = [key for key in SCORED if key in row.measured and answered[key] is not None]
        for key in (key for key in scored if key == scored[0] or key not in TIMES):
            error_pct = 100 * (answered[key] / row.measured[key] - 1)
            self.errors.setdefault(key, Errors()).add(row.line, error_pct)
            if key == scored[0]:
                record["error_pct"] = error_pct
        if self.detailed:
            nested = (key for key, value in answered.items() if isinstance(value, dict | list))
            record |= {key: answered[key] for key in nested if key not in record}
        return record

    def _cells(self, row: Row) -> Record:
        return {column.key: _cell(row, column) for column in self.table.columns}


def _cell(row: Row, column: Column) -> Any:
    """A cell that was read gives its value, so that every spelling of a table gives one result."""
    text = row.cells[column.name]
    if column.role == "other":
        return text
    value = (row.measured if column.role == "measured" else row.arguments).get(column.argument)
    if isinstance(value, bool):
        return int(value)
    if value is None and row.error:  # it may be the cell that could not be read
        return text.strip() or None
    return settled.as_cell(value)
