"""A sweep at the terminal: one sentence about the whole, then the columns that vary."""

from collections.abc import Sequence
from itertools import pairwise

from tilecast.cli.columns import cell, label, print_records, title, varying
from tilecast.cli.terminal import Styled, say
from tilecast.model.explain import RESOURCES
from tilecast.readable import listed
from tilecast.tables.inputs import INPUTS
from tilecast.tables.records import Record

SUBJECTS = {
    "time_us": "The time",
    "tokens_per_s": "Throughput",
    "max_batch": "The largest batch",
    "occupancy": "Occupancy",
}
MARKED = ("bound", "splits", "limiter", "fits")


def verdict(records: Sequence[Record], swept: Sequence[str], key: str) -> str:
    """How `key`, such as the time, moves over the sweep, and what limits it."""
    answered = [record for record in records if record[key] is not None]
    if not answered:
        return f"None of these {len(records):,} has an answer."
    least, most = (pick(answered, key=lambda record: record[key]) for pick in (min, max))
    low, high = (f"{_figure(key, record)} ({label(record, swept)})" for record in (least, most))
    same_work = not any(name in INPUTS and INPUTS[name].section == "Shape" for name in swept)
    if cell(key, least) == cell(key, most):
        opening = f"{SUBJECTS[key]} is {_figure(key, least)}" + (
            f" ({label(least, swept)})" if len(answered) == 1 else " throughout"
        )
    elif same_work and key in ("time_us", "tokens_per_s"):
        opening = _race(answered, swept, key)
    else:
        opening = f"{SUBJECTS[key]} ranges from {low} to {high}"
    return "; ".join([opening, *_bounds(answered, swept), *_misfits(records)]) + "."


def print_sweep(
    records: Sequence[Record], swept: Sequence[str], results: Sequence[str], in_order: bool
) -> None:
    """`results` are in order of importance. Those that never change are said once, under the table."""
    answered = [record for record in records if record[results[0]] is not None] or records
    results = [key for key in results if key not in swept and any(r.get(key) is not None for r in answered)]
    changing = [key for key in results if key in varying(answered, results) or key == results[0]]
    marks = _marks(records, swept) if in_order else []
    print_records(records, [*swept, *changing], changing[1:], marks)
    if constant := [f"{title(key)} {cell(key, answered[0])}" for key in results if key not in changing]:
        say(f"In every row: {', '.join(constant)}.", style="dim")


def _race(answered: Sequence[Record], swept: Sequence[str], key: str) -> str:
    """For the same work done in several ways."""
    best, *others = sorted(answered, key=lambda record: record[key], reverse=key != "time_us")
    ratios = [
        f"{max(one[key] / best[key], best[key] / one[key]):.2f} times as fast as {label(one, swept)}"
        for one in (others if len(others) <= 2 else others[-1:])
    ]
    return f"Fastest is {label(best, swept)} at {_figure(key, best)}, {listed(ratios)}"


def _figure(key: str, record: Record) -> str:
    return cell(key, record) + " tokens/s" * (key == "tokens_per_s")


def _bounds(records: Sequence[Record], swept: Sequence[str]) -> list[str]:
    if "bound" not in records[0]:
        return []
    bounds = list(dict.fromkeys(record["bound"] for record in records))
    if len(bounds) == 1:
        subject = {1: "it is", 2: "both are"}.get(len(records), "all are")
        return [f"{subject} bound by {RESOURCES[bounds[0]]}"]
    turns = [after for before, after in pairwise(records) if before["bound"] != after["bound"]]
    if len(turns) == 1 and len(swept) == 1 and isinstance(turns[0][swept[0]], int | float):
        before, after = (RESOURCES[bound] for bound in bounds)
        return [f"at {label(turns[0], swept)} the bound moves from {before} to {after}"]
    return [f"the bound is {listed([RESOURCES[bound] for bound in bounds], 'or')}"]


def _misfits(records: Sequence[Record]) -> list[str]:
    counts = {
        "cannot launch": sum(bool(record.get("reason")) for record in records),
        "will not fit in memory": sum(record.get("fits") is False for record in records),
    }
    return [f"{count:,} of {len(records):,} {what}" for what, count in counts.items() if count]


def _marks(records: Sequence[Record], swept: Sequence[str]) -> list[str]:
    """Where a step along the innermost input changes the bottleneck or the split count."""
    marks = [""]
    for before, after in pairwise(records):
        along = all(before[name] == after[name] for name in swept[:-1])
        along = along and isinstance(after[swept[-1]], int | float)
        changed = [
            key
            for key in MARKED
            if along
            and key not in swept
            and None not in (before.get(key), after.get(key))
            and before[key] != after[key]
        ]
        marks.append(Styled(f"< {' and '.join(changed)}", "magenta") if changed else "")
    return marks
