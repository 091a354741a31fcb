"""Write records as CSV or JSON, one at a time."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?%?|-")


def write_csv(records: Iterable[Mapping[str, Any]], keys: Sequence[str], file: TextIO) -> None:
    """Only `keys` are written. A key that a record lacks, or whose value is None, is an empty cell."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_inert, keys))
    writer.writerows([_cell(record.get(key)) for key in keys] for record in records)


def write_json(records: Iterable[Mapping[str, Any]], file: TextIO) -> None:
    """A list of objects, one a line."""
    lead = "["
    for record in records:
        file.write(f"{lead}\n{json.dumps(record, allow_nan=False)}")
        lead = ","
    file.write("[]\n" if lead == "[" else "\n]\n")


def markdown_table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """Of tilecast's own words, which need no escaping."""
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows))


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return "true" if value else "false"
    return _inert(value) if isinstance(value, str) else value


def _inert(text: str) -> str:
    """Text that a spreadsheet will not run as a formula. A leading apostrophe marks text there."""
    text = text.replace("\r\n", "\n")
    if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text):
        text = f"'{text}"
    return text.replace("\r", "\n")
