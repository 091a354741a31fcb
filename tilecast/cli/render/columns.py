"""Records as a table in human units that fits the terminal."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from rich.cells import cell_len

from tilecast import readable
from tilecast.cli.render.terminal import GAP, Styled, print_table, say, width
from tilecast.hw_profiles.figures import DIMENSIONS
from tilecast.tables.inputs import INPUTS
from tilecast.tables.records import Record

MAX_CELL_CHARS = 40
NO_VALUE = "-"
SELF_EXPLAINING = ("gpu", "model", "impl", "phase", "dtype", "engine", "mode")

TITLES = {
    "time_us": "time",
    "low_us": "80% range",
    "ideal_us": "ideal",
    "measured_time_us": "measured",
    "error_pct": "error",
    "simulated_us": "simulated",
    "simulated_hbm_read_bytes": "simulated read",
    "hbm_read_bytes": "HBM read",
    "hbm_write_bytes": "HBM written",
    "l2_bytes": "L2",
    "sram_bytes": "SRAM",
    "l2_hit_rate": "L2 hits",
    "smem_bytes": "smem",
    "blocks_per_sm": "blocks/SM",
    "weight_bytes": "weights",
    "kv_bytes": "KV cache",
    "free_bytes": "free",
    "ttft_ms": "TTFT",
    "tpot_ms": "TPOT",
    "max_gap_ms": "worst gap",
    "latency_s": "latency",
    "tokens_per_s": "tok/s",
    "tokens_per_s_per_gpu": "tok/s/GPU",
    "cost_per_mtok": "$/Mtok",
    "gpus_needed": "GPUs",
    "meets_targets": "on target",
    "break_even_acceptance": "break-even",
    "break_even_price": "break-even $/h",
    "experts_touched": "experts",
    "best_draft_len": "best length",
    "verify_bound": "verify",
    "active_parameters": "active",
    "token_capacity": "cache tokens",
    "measured_ttft_ms": "measured",
    "measured_tpot_ms": "measured",
    "measured_latency_s": "measured",
}
_FORMATS: dict[str, Callable[[Any], str]] = {
    "error_pct": "{:+.1f}%".format,
    "occupancy": lambda share: f"{100 * share:.3g}%",
    "l2_hit_rate": readable.percent,
    "waves": "{:,.2f}".format,
    "flops": lambda flops: readable.metric(flops, "FLOP"),
    "tokens_per_s": readable.digits,
    "smem_bytes": "{:,} B".format,
    "cost_per_mtok": readable.dollars,
    "break_even_price": readable.dollars,
    "speedup": "{:.2f}x".format,
    "break_even_acceptance": readable.percent,
    "parameters": readable.parameters,
    "_us": readable.duration,
    "_ms": lambda ms: readable.duration(1e3 * ms),
    "_s": lambda seconds: readable.duration(1e6 * seconds),
    "bytes": readable.size,
}
_WARNINGS = {("evidence", "extrapolated"), ("fits", False), ("meets_targets", False)}


def title(key: str) -> str:
    return TITLES.get(key, key)


def cell(key: str, record: Record) -> Styled:
    value = record.get(key)
    return Styled(_text(key, value, record), "yellow" if (key, value) in _WARNINGS else "")


def label(record: Record, keys: Sequence[str]) -> str:
    """What tells one record from the others: "h100-sxm, batch 8"."""
    return ", ".join(_in_words(key, record) for key in keys)


def _in_words(key: str, record: Record) -> str:
    if record[key] is None or isinstance(record[key], bool):
        return key if record[key] else f"no {key}"
    return cell(key, record) if key in SELF_EXPLAINING else f"{key} {cell(key, record)}"


def varying(records: Sequence[Record], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if any(record.get(key) != records[0].get(key) for record in records)]


def print_records(
    records: Sequence[Record], keys: Sequence[str], optional: Sequence[str] = (), remarks: Sequence[str] = ()
) -> list[str]:
    """Print the columns `keys`, with a remark after each row, and return the keys that there was room for.

    Those also in `optional` are kept, in that order, only while the table fits.
    """
    remarks = remarks or [""] * len(records)
    columns = {key: [cell(key, record) for record in records] for key in keys}
    widths = {key: max(map(cell_len, [title(key), *cells])) + len(GAP) for key, cells in columns.items()}
    room = width() + len(GAP) - max(len(GAP + remark) if remark else 0 for remark in remarks)
    room -= sum(widths[key] for key in keys if key not in optional)
    for key in (key for key in optional if key in widths):
        if widths[key] <= room:
            room -= widths[key]
        else:
            del columns[key]
    rows = [[*cells, remark] for *cells, remark in zip(*columns.values(), remarks, strict=True)]
    print_table([*map(title, columns), ""], list(map(_with_refusal, rows, records)))
    return list(columns)


def print_constants(records: Sequence[Record], keys: Sequence[str]) -> None:
    """The columns that a table left out because they never change."""
    if keys:
        constants = ", ".join(f"{title(key)} {cell(key, records[0])}" for key in keys)
        say(f"In every row: {constants}.", style="dim")


def _with_refusal(row: list[str], record: Record) -> list[str]:
    """A row with no answer gives the reason in place of its empty cells."""
    answered = record.get("evidence") or record.get("limiter")
    if answered or not (why := record.get("error") or record.get("reason")):
        return row
    return [*takewhile(lambda cell: cell not in (NO_VALUE, ""), row), Styled(why, "red")]


def _text(key: str, value: Any, record: Record) -> str:
    if value is None:
        return NO_VALUE
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str):
        return value if len(value) <= MAX_CELL_CHARS else f"{value[: MAX_CELL_CHARS - 3]}..."
    if key == "low_us":
        return readable.span(value, record["high_us"])
    if key in DIMENSIONS:
        return DIMENSIONS[key].format(value)
    if form := _FORMATS.get(key) or next((form for end, form in _FORMATS.items() if key.endswith(end)), None):
        return form(value)
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:g}" if key in INPUTS else readable.digits(value)
