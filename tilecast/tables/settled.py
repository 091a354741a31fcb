"""The column that lets a row be read back as the question that was asked.

A row shows each input as it was settled, and giving that value can be another question: a checkpoint with
MXFP4 experts shows bf16 weights, and a config's path shows as its name. So `settled_inputs` lists each such
cell as NAME=SHOWN, with <ASKED after it if a value was given. A cell that still holds SHOWN is read as what
was asked, and one that a user has since changed is read as it stands.
"""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any
from urllib.parse import quote, unquote

from tilecast.model.inputs import INPUTS
from tilecast.model.llm import Model, load_model, model_names
from tilecast.tables.kinds import Kind
from tilecast.tables.sweeps import Point

COLUMN = "settled_inputs"


def settled_cell(kind: Kind, point: Point, record: Mapping[str, Any]) -> str | None:
    asked = {"gpu": point.gpu.file or point.gpu.name, **point.arguments}
    entries = []
    for name, column in {"gpu": "gpu", **kind.columns}.items():
        if (shown := record.get(column)) is None or name == "price":  # a list's price for this GPU
            continue
        if name not in asked:
            if kind.defaults[name] is None and (INPUTS[name].auto or shown != INPUTS[name].default):
                entries.append(f"{column}={_quoted(shown)}")
        elif shown != (given := as_cell(asked[name])):
            entries.append(f"{column}={_quoted(shown)}<{_quoted(given)}")
    return " ".join(entries) or None


def entries_of(cell: str) -> Iterator[tuple[str, str, str]]:
    """Each column that it names, what that showed, and what was asked."""
    for entry in cell.split() if "=" in cell else ():  # a frame of data writes an empty cell as NA
        column, _, values = entry.partition("=")
        shown, _, asked = values.partition("<")
        yield column, unquote(shown), unquote(asked)


def as_cell(value: Any) -> Any:
    """An input as a cell would spell it."""
    if isinstance(value, tuple):
        return ",".join(f"{len(list(copies))}x{length}" for length, copies in groupby(value))
    if isinstance(value, dict):
        return ",".join(f"{gpu}={dollars:.15g}".lstrip("=") for gpu, dollars in value.items())
    if isinstance(value, Model):
        return value.name if value.name in model_names() and value == load_model(value.name) else value.source
    return value if isinstance(value, int | float | None) else str(value)


def _quoted(value: Any) -> str:
    return quote(str(value), safe="/\\:", errors="replace")
