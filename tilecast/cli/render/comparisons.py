"""Comparisons at the terminal: the verdicts, the ranking and the reasons."""

import sys
from collections.abc import Iterator

from tilecast.cli.render.columns import print_records
from tilecast.cli.render.requests import print_steps
from tilecast.cli.render.summary import print_facts
from tilecast.cli.render.terminal import Styled, say, say_footnote, say_heading, width
from tilecast.errors import flag, respelled
from tilecast.explain.checkpoints import weights_fact
from tilecast.explain.fleets import engine_name, launch_fact, load_fact, notes_of, unchecked_operations
from tilecast.explain.results import Record
from tilecast.explain.verdicts import borrowings
from tilecast.readable import dollars, printable, shell_parts
from tilecast.serving import Choice, Comparison

SET_UP = ("gpu", "set", "layout", "batch", "meets_targets", "ttft_ms", "tpot_ms", "max_gap_ms")
MERITS = ("tokens_per_s_per_gpu", "cost_per_mtok", "break_even_price", "gpus_needed", "cost_per_hour")
FLEET = (
    "gpu",
    "set",
    "gpus_needed",
    "meets_targets",
    "ttft_p99_ms",
    "tpot_p99_ms",
    "itl_p99_ms",
    "max_rate",
    "cost_per_hour",
)
EXTRAS = ("cost_per_request", "joules_per_token", "win_probability", "evidence")
OPTIONAL = ("gpus_needed", "cost_per_hour", "max_gap_ms", "ttft_ms", *EXTRAS[::-1], "break_even_price")


def show(records: list[Record], shown: dict[str, Comparison], swept: list[str], explain: bool) -> None:
    for name, comparison in shown.items():
        say(Styled(f"{name}: " * bool(name), "bold"), Styled(comparison.verdict, "" if name else "bold"))
    if shown:
        say()
    sized = any(record.get("percentile") for record in records)
    loaded = sized or any(record["users"] for record in records)
    hidden = {
        "meets_targets": all(record["meets_targets"] for record in records),
        "break_even_price": not swept,
        "gpus_needed": not loaded,
        "cost_per_hour": not loaded,
        "win_probability": all(record["rank"] == 1 or not record["meets_targets"] for record in records),
        "tpot_p99_ms": not any(record["max_tpot_ms"] for record in records),
        "itl_p99_ms": all(record["max_tpot_ms"] and not record["max_itl_ms"] for record in records),
    }
    keys = [*(FLEET if sized else SET_UP + MERITS), *EXTRAS]
    known = [key for key in keys if any(record.get(key) is not None for record in records)]
    print_records(records, [*swept, *(key for key in known if not hidden.get(key))], OPTIONAL)
    if not swept:
        _print_reasons(shown[""])
    for choice in (choice for comparison in shown.values() for choice in comparison.choices if explain):
        say_heading(f"{choice.gpu.label}, {choice.set_up}")
        print_steps(choice.best)


def _print_reasons(comparison: Comparison) -> None:
    choices = comparison.choices
    say()
    print_facts({choice.gpu.label: " ".join(_reasons(choice, comparison)) for choice in choices})
    if (winner := comparison.winner) and winner.fleet and winner.launch_command:
        say()
        say(launch_fact(winner))
        for line in winner.launch_command.splitlines():
            sys.stdout.write(f"  {_continued(line)}\n")
    best = choices[0].best
    engine = f"{engine_name(choices[0])}'s"
    notes = dict.fromkeys(
        note for one in choices[: 1 if comparison.trials else None] for note in notes_of(one)
    )
    assumed = f"Assumed: {load_fact(comparison)}; {weights_fact(best.deployment)}; {engine} fixed costs."
    if (trials := comparison.trials) and trials.percentile != 99:
        assumed += f" The targets hold at p{trials.percentile:g}, though the table shows p99."
    say_footnote(respelled(" ".join([assumed, *notes, *borrowings(choice.gpu for choice in choices)]), flag))


def _continued(command: str) -> str:
    """Over as many lines as the terminal needs, which a shell reads as one."""
    parts = shell_parts(printable(command))
    lines = parts[:1]
    for part in parts[1:]:
        lines.append(f"{lines.pop()} {part}" if len(lines[-1]) + len(part) + 8 <= width() else part)
    return " \\\n    ".join(lines)


def _reasons(choice: Choice, comparison: Comparison) -> Iterator[str]:
    yield choice.reason
    if choice.break_even_price is not None:
        side = "It wins up to" if choice is comparison.winner else "It would win below"
        yield f"{side} {dollars(choice.break_even_price)} per GPU-hour."
    if operations := unchecked_operations(choice):
        yield f"No timing on it checks {operations}."
