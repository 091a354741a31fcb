"""Records as a table in human units that fits the terminal."""

from collections.abc import Callable, Sequence
from typing import Any

from tilecast import readable
from tilecast.cli.render.terminal import GAP, Styled, column_width, print_table, say, width
from tilecast.explain.results import RESULTS, Record
from tilecast.hw_profiles import gpu_names, load_gpu
from tilecast.hw_profiles.figures import DIMENSIONS
from tilecast.model.inputs import INPUTS

MAX_CELL_CHARS = 40
NO_VALUE = "-"
SELF_EXPLAINING = ("gpu", "model", "impl", "phase", "dtype", "engine", "mode")

# How a figure in each unit is written, and the units that head their column, since its cells lack them.
_FORMATS: dict[str, Callable[[Any], str]] = {
    "%": "{:+.1f}%".format,
    "share": readable.percent,
    "share of warp slots": lambda share: f"{100 * share:.3g}%",
    "waves": "{:,.2f}".format,
    "x": "{:.2f}x".format,
    "B": "{:,} B".format,
    "bytes": readable.size,
    "FLOP": lambda flops: readable.metric(flops, "FLOP"),
    "W": "{:,.0f} W".format,
    "J": readable.energy,
    "parameters": readable.parameters,
    "$": readable.dollars,
}
_HEADS = {"$ per million output tokens": "$/M tokens", "$ per hour": "break-even $/h"}
_WARNINGS = {("evidence", "extrapolated"), ("fits", False), ("sustained", False), ("meets_targets", False)}


def title(key: str) -> str:
    if key not in RESULTS:  # such as measured_time_us, beside the result that it goes with
        return key.partition("_")[0] if key.startswith(("measured_", "active_")) else key
    unit = RESULTS[key].unit
    return unit if unit.startswith("tokens/s") else _HEADS.get(unit, RESULTS[key].title)


def unit_of(key: str) -> str:
    declared = RESULTS.get(key.removeprefix("measured_").removeprefix("active_")) or INPUTS.get(key)
    return declared.unit if declared else ""


def cell(key: str, record: Record) -> Styled:
    value = record.get(key)
    return Styled(_text(key, value, record), "yellow" if (key, value) in _WARNINGS else "")


def label(record: Record, keys: Sequence[str]) -> str:
    """What tells one record from the others: "h100-sxm, batch 8"."""
    return ", ".join(_in_words(key, record) for key in keys)


def _in_words(key: str, record: Record) -> str:
    if record[key] is None or isinstance(record[key], bool):
        return key if record[key] else f"no {key}"
    if key == "gpu" and record[key] in gpu_names():
        return load_gpu(record[key]).label
    return cell(key, record) if key in SELF_EXPLAINING else f"{key} {cell(key, record)}"


def varying(records: Sequence[Record], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if any(record.get(key) != records[0].get(key) for record in records)]


def print_records(
    records: Sequence[Record], keys: Sequence[str], optional: Sequence[str] = (), remarks: Sequence[str] = ()
) -> list[str]:
    """Print the columns `keys`, with a remark after each row, and return the keys that there was room for.

    Those also in `optional` are kept, in that order, only while the table fits.
    """
    keys = list(dict.fromkeys(keys))
    remarks = [_refusal(record) or (remarks[row] if remarks else "") for row, record in enumerate(records)]
    columns = {key: [cell(key, record) for record in records] for key in keys}
    widths = {key: column_width(title(key), *cells) for key, cells in columns.items()}
    room = width() + len(GAP) - min(MAX_CELL_CHARS, max(len(remark and GAP + remark) for remark in remarks))
    room -= sum(widths[key] for key in keys if key not in optional)
    for key in (key for key in optional if key in widths):
        if widths[key] <= room:
            room -= widths[key]
        else:
            del columns[key]
    print_table([*map(title, columns), ""], [*zip(*columns.values(), remarks, strict=True)])
    return list(columns)


def print_constants(records: Sequence[Record], keys: Sequence[str]) -> None:
    """The columns that a table left out because they never change."""
    if keys:
        constants = ", ".join(f"{title(key)} {cell(key, records[0])}" for key in keys)
        say(f"In every row: {constants}.", style="dim")


def _refusal(record: Record) -> str:
    """Why a row has no answer, if it has none."""
    answered = record.get("evidence") or record.get("limiter")
    return Styled("" if answered else record.get("error") or record.get("reason") or "", "red")


def _text(key: str, value: Any, record: Record) -> str:
    if value is None:
        return NO_VALUE
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        text = str(value)
        return text if len(text) <= MAX_CELL_CHARS else f"{text[: MAX_CELL_CHARS - 3]}..."
    if key == "low_us":
        return readable.span(value, record["high_us"])
    if key in DIMENSIONS:
        return DIMENSIONS[key].format(value)
    if (unit := unit_of(key)) in readable.MICROSECONDS:
        return readable.duration(value * readable.MICROSECONDS[unit])
    if form := _FORMATS.get("$" if unit.startswith("$") else unit):
        return form(value)
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:g}" if key in INPUTS else readable.digits(value)
