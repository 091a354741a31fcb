"""Read a trace of requests: our own table, Azure's CSV or Mooncake's JSON lines. Write a run's as ours."""

import json
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from tilecast.errors import MAX_SIZE, InputError
from tilecast.grouping import grouped
from tilecast.model.inputs.values import parse_number, parse_whole
from tilecast.serving import Simulation
from tilecast.serving.simulation.batch import Served
from tilecast.serving.simulation.traffic import MAX_REQUESTS, MAX_SPAN_S, Request, Traffic
from tilecast.tables import dialect
from tilecast.tables.read import HEADER_LINES, SAMPLE_ROWS
from tilecast.tables.write import write_csv

MOONCAKE_BLOCK = 512  # tokens that each of its hash_ids stands for
# Each column's names: ours, and then Azure's and Mooncake's.
COLUMNS = {
    "arrival_s": ("arrival_s", "timestamp"),
    "input_len": ("input_len", "context_tokens", "contexttokens", "input_length"),
    "output_len": ("output_len", "generated_tokens", "generatedtokens", "output_length"),
    "prefix_id": ("prefix_id",),
    "prefix_len": ("prefix_len",),
}
_COLUMN_OF = {name: column for column, names in COLUMNS.items() for name in names}
_RESULTS = ("replica", "cached_tokens", "preemptions", "latency_s", "tpot_ms", "ttft_ms")
_MOONCAKE_KEYS = ("timestamp", "input_length", "output_length", "hash_ids")


def read_trace(path: Path, first: int | None = None, timed: bool = True) -> Traffic:
    """The file's `first` requests, or all. Unless `timed`, they keep the file's order and need no times."""
    notes: list[str] = []
    try:
        with path.open("rb") as stream:
            lines = dialect.lines_of(stream)
            start = list(islice(lines, HEADER_LINES))
            is_json = any(line.lstrip("[ \t").startswith("{") for line in start)
            rows = _mooncake(chain(start, lines), notes) if is_json else _table(start, lines, timed, notes)
            requests = list(islice(rows, first or MAX_REQUESTS + 1))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not requests:
        raise InputError(f"{path} holds no requests")
    if len(requests) > MAX_REQUESTS:
        raise InputError(f"{path} is over the limit of {MAX_REQUESTS:,} requests; `requests` takes its first")
    if first and len(requests) < first:
        notes.append(f"it holds only {len(requests):,} of the {first:,} `requests`.")
    if empty := sum(not (one.input_len and one.output_len) for one in requests):
        notes.append(f"{empty:,} requests have a length of 0, which is taken as 1.")
    names = sorted({name for one in requests for name, _ in one.prefix if isinstance(name, str)})
    if alike := next((its for its in grouped(names, _folded).values() if len(its) > 1), None):
        notes.append(f"the prefix_ids {alike[0]!a} and {alike[1]!a} look alike, but are two prefixes.")
    if timed:
        requests.sort(key=lambda one: one.arrival_s)
        if requests[-1].arrival_s - requests[0].arrival_s > MAX_SPAN_S:
            raise InputError(f"{path}: its arrivals span over three years; give them in seconds")
    began_s = requests[0].arrival_s
    rebased = (Request(at - began_s, read or 1, made or 1, prefix) for at, read, made, prefix in requests)
    return Traffic(tuple(rebased), notes=tuple(f"{path.name}: {note}" for note in notes))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def write_requests(run: Simulation, file: TextIO) -> None:
    """A prefix of several blocks, as Mooncake's are, has no place in the table."""

    def record(one: Served) -> dict[str, Any]:
        request = one.request
        prefix_id, prefix_len = request.prefix[0] if len(request.prefix) == 1 else (None, 0)
        sent = (
            one.arrival_s,
            request.input_len,
            request.output_len,
            prefix_id,
            min(prefix_len, request.input_len),
        )
        waits_ms = {
            f"ttft_{name}_ms": 1e3 * getattr(one, f"{name}_s") for name in ("queue", "gpu", "transfer")
        }
        waits_ms["ttft_host_ms"] = max(0.0, one.ttft_ms - sum(waits_ms.values()))
        results = {key: getattr(one, key) for key in _RESULTS}
        cells = dict(zip(COLUMNS, sent, strict=True)) | results | waits_ms
        return {key: round(value, 6) if isinstance(value, float) else value for key, value in cells.items()}

    write_csv(map(record, run.served), list(record(run.served[0])), file)


def _table(start: list[str], lines: Iterable[str], timed: bool, notes: list[str]) -> Iterator[Request]:
    if not "".join(start).strip():
        return
    header = dialect.find_header(start, _COLUMN_OF)
    rows = dialect.split_rows(chain(start[header.skipped_lines :], lines), header)
    _, titles = next(rows, (0, []))
    places = _places(titles, timed)
    if others := [
        title for place, title in enumerate(titles) if place not in places.values() and title.strip()
    ]:
        notes.append(f"columns not used: {', '.join(others)}.")
    sample = list(islice(rows, SAMPLE_ROWS))
    numeric = [place for name, place in places.items() if name != "prefix_id"]
    marks = dialect.marks_of((row[i] for _, row in sample for i in numeric if i < len(row)), header.delimiter)

    def length(text: str) -> int:
        return _length(text if text.isdigit() else dialect.plain_number(text, marks, whole=True))

    def seconds(text: str) -> float:
        if ":" in text:
            return _date_s(text)
        if dialect.column_name(titles[places["arrival_s"]]) == "timestamp":
            raise InputError(f"{text[:64]!r} has no unit; call the column arrival_s if it is in seconds")
        return parse_number(dialect.plain_number(text, marks, whole=False))

    def cell(name: str, read: Callable[[str], Any], empty: Any = None) -> Any:
        text = cells[places[name]].strip() if places.get(name, len(cells)) < len(cells) else ""
        try:
            if not text and empty is None:
                raise InputError("give a value")
            return read(text) if text else empty
        except InputError as error:
            raise InputError(f"line {line}, column {titles[places[name]]}: {error}") from None

    for line, cells in chain(sample, rows):
        if cells == titles:  # files joined end to end repeat it
            continue
        if any(extra.strip() for extra in cells[len(titles) :]):
            raise InputError(f"line {line} has {len(cells)} cells under {len(titles)} columns")
        input_len, prefix_len = cell("input_len", length), cell("prefix_len", length, 0)
        if prefix_len > input_len:
            raise InputError(f"line {line}: prefix_len is a part of input_len, so it cannot be longer")
        prefix_id = cell("prefix_id", str, "") if "prefix_id" in places else "all"
        if prefix_len and not prefix_id:
            raise InputError(f"line {line} has a prefix_len, so it needs a prefix_id")
        prefix = ((prefix_id, prefix_len),) if prefix_len else ()
        yield Request(
            cell("arrival_s", seconds) if timed else 0.0, input_len, cell("output_len", length), prefix
        )


def _places(titles: list[str], timed: bool) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, title in enumerate(titles):
        if (name := _COLUMN_OF.get(dialect.column_name(title))) and places.setdefault(name, place) != place:
            raise InputError(f"the columns {titles[places[name]]} and {title} both give {name}; remove one")
    if not timed:
        places.pop("arrival_s", None)
    needed = ["arrival_s"] * timed + ["input_len", "output_len"] + ["prefix_len"] * ("prefix_id" in places)
    if missing := [name for name in needed if name not in places]:
        way_out = ", or give `concurrency`" if missing == ["arrival_s"] else ""
        raise InputError(f"a trace's header needs {', '.join(missing)}; add that{way_out}")
    return places


def _date_s(text: str) -> float:
    try:
        date = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{text[:64]!r} is not a time such as 2023-11-16 18:17:03.98") from None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def _length(text: str) -> int:
    if not 0 <= (tokens := parse_whole(text)) <= MAX_SIZE:
        raise InputError(f"{text} is not a number of tokens")
    return tokens


def _value(keys: dict[str, Any], key: str, read: Callable[[str], Any]) -> Any:
    try:
        return read(keys[key] if isinstance(keys[key], str) else json.dumps(keys[key]))
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _mooncake(lines: Iterable[str], notes: list[str]) -> Iterator[Request]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            keys = json.loads(line)
            lengths = _value(keys, "input_length", _length), _value(keys, "output_length", _length)
            blocks = dict.fromkeys(keys.get("hash_ids") or (), MOONCAKE_BLOCK)
            request = Request(_value(keys, "timestamp", parse_number) / 1e3, *lengths, tuple(blocks.items()))
        except InputError as error:
            raise InputError(f"line {number}, {error}") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            wanted = "timestamp, input_length and output_length, and any hash_ids as a list of numbers"
            raise InputError(f"line {number} must be one JSON object with {wanted}") from None
        if not notes and (others := [key for key in keys if key not in _MOONCAKE_KEYS]):
            notes.append(f"keys not used: {', '.join(others)}.")
        yield request
