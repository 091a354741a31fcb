"""A sweep at the terminal: one sentence about the whole, then the columns that vary."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import itemgetter
from statistics import median

from tilecast.cli.render.columns import cell, label, print_constants, print_records, title, varying
from tilecast.cli.render.terminal import Styled, say
from tilecast.explain.results import RESULTS, Record
from tilecast.model.inputs import INPUTS
from tilecast.model.resources import RESOURCES
from tilecast.readable import listed, percent
from tilecast.tables.answers import Answer

MARKED = ("bound", "verify_bound", "splits", "limiter", "fits")
MAX_NAMED = 3
CLIFF = 0.1  # a rise in time that stands out by this much from the sweep's usual step


def print_sweep(
    answers: Sequence[Answer], swept: Sequence[str], results: Sequence[str], in_order: bool
) -> None:
    """`results` are in order of importance. Those that never change are said once, under the table."""
    key, *others = (name for name in results if name not in swept)
    records = [one.record for one in answers]
    answered = [record for record in records if record[key] is not None]
    clauses = [_opening(answered, swept, key), *_bounds(answered, swept, in_order), *_misfits(records)]
    say(f"{'; '.join([*clauses, *(_cliff(answered, swept) if in_order else ())])}.", style="bold")
    say()
    others = [name for name in others if any(record.get(name) is not None for record in answered)]
    changing = varying(answered, others) if len(answered) > 1 else others
    remarks = _marks(records, swept) if in_order else [""] * len(records)
    for row, one in enumerate(answers):
        if defaults := [name for name in swept if name in INPUTS and name not in one.point.arguments]:
            remarks[row] = Styled(f"< default {', '.join(defaults)}", "magenta")
    print_records(records, [*swept, key, *changing], changing, remarks)
    print_constants(answered, [name for name in others if name not in changing])


def _opening(answered: Sequence[Record], swept: Sequence[str], key: str) -> str:
    if not answered:
        return "None of these has an answer"
    subject = f"The {RESULTS[key].title}"
    least, most = min(answered, key=itemgetter(key)), max(answered, key=itemgetter(key))
    if len(answered) == 1:
        return f"{subject} is {_figure(key, least)} with {label(least, swept)}"
    if cell(key, least) == cell(key, most):
        return f"{subject} is {_figure(key, least)} throughout"
    if _same_work(swept) and key in ("time_us", "tokens_per_s"):
        return _race(answered, swept, key)
    low, high = (f"{_figure(key, record)} ({label(record, swept)})" for record in (least, most))
    return f"{subject} ranges from {low} to {high}"


def _race(answered: Sequence[Record], swept: Sequence[str], key: str) -> str:
    """For the same work done in several ways."""
    best, *others = ranking = sorted(answered, key=itemgetter(key), reverse=key != "time_us")
    ways = [name for name in swept if name != "gpu"]
    gpus = dict.fromkeys(record["gpu"] for record in ranking)
    if ways and 1 < len(gpus) <= MAX_NAMED:
        bests = (next(record for record in ranking if record["gpu"] == gpu) for gpu in gpus)
        return "Fastest " + "; ".join(
            f"on {label(one, ['gpu'])} is {label(one, ways)} ({_figure(key, one)})" for one in bests
        )
    ratios = [
        f"{max(one[key] / best[key], best[key] / one[key]):.2f}x as fast as {label(one, swept)}"
        for one in (others if len(others) < MAX_NAMED and len(swept) == 1 else others[-1:])
    ]
    low, high = ("low_us", "high_us") if key == "time_us" else ("low_s", "high_s")
    doubt = ", though the first two ranges overlap" if not ways and best[high] > others[0][low] else ""
    return f"Fastest is {label(best, swept)} ({_figure(key, best)}), {listed(ratios)}{doubt}"


def _figure(key: str, record: Record) -> str:
    return cell(key, record) + " tokens/s" * (key == "tokens_per_s")


def _bounds(answered: Sequence[Record], swept: Sequence[str], in_order: bool) -> Iterator[str]:
    bounds = [RESOURCES[bound] for bound in dict.fromkeys(r["bound"] for r in answered if "bound" in r)]
    turns = [after for before, after in pairwise(answered) if before.get("bound") != after.get("bound")]
    if len(bounds) == 1:
        subject = {1: "it is", 2: "both are"}.get(len(answered), "all are")
        yield f"{subject} bound by {bounds[0]}"
    elif len(turns) == 1 and in_order and len(swept) == 1 and _is_along(answered[0], answered[1], swept):
        yield f"at {label(turns[0], swept)} the bound moves from {bounds[0]} to {bounds[1]}"


def _cliff(answered: Sequence[Record], swept: Sequence[str]) -> Iterator[str]:
    """The step that costs far more than its neighbours, where a new split count or wave explains it."""
    steps = [pair for pair in pairwise(answered) if "waves" in pair[0] and _is_along(*pair, swept)]
    rises = [after["time_us"] / before["time_us"] - 1 for before, after in steps]
    if _same_work(swept) or len(rises) < 5 or median(rises) > CLIFF or max(rises) < median(rises) + CLIFF:
        return
    before, after = steps[rises.index(max(rises))]
    jump = f"the largest jump, {percent(max(rises))} at {label(after, swept)},"
    if before["splits"] != after["splits"]:
        yield f"{jump} comes as the splits go from {before['splits']} to {after['splits']}"
    elif math.ceil(before["waves"]) < math.ceil(after["waves"]):
        yield f"{jump} starts a new wave of blocks"


def _misfits(records: Sequence[Record]) -> Iterator[str]:
    counts = {
        "cannot launch": sum(bool(record.get("reason")) for record in records),
        "will not fit in memory": sum(record.get("fits") is False for record in records),
        "cannot be sustained": sum(record.get("sustained") is False for record in records),
    }
    return (f"{count:,} of {len(records):,} {what}" for what, count in counts.items() if count)


def _marks(records: Sequence[Record], swept: Sequence[str]) -> list[str]:
    """Where a step along the innermost input changes the bottleneck or the split count."""
    marks = [""]
    for before, after in pairwise(records):
        keys = [key for key in MARKED if key not in swept and None not in (before.get(key), after.get(key))]
        changed = varying((before, after), keys) if _is_along(before, after, swept) else []
        marks.append(Styled(f"< {', '.join(map(title, changed))}", "magenta") if changed else "")
    return marks


def _same_work(swept: Sequence[str]) -> bool:
    return not any(INPUTS[name].section == "Shape" for name in swept if name in INPUTS and name != "model")


def _is_along(before: Record, after: Record, swept: Sequence[str]) -> bool:
    """Whether one number has risen, with all else the same."""
    match [(before[name], after[name]) for name in varying((before, after), swept)]:
        case [(int() | float() as first, int() | float() as second)]:
            return first < second
    return False
