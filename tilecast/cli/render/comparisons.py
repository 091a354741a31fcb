"""Comparisons at the terminal: the verdicts, the ranking and the reasons."""

from collections.abc import Iterator

from tilecast.cli.render.columns import print_records
from tilecast.cli.render.requests import print_steps
from tilecast.cli.render.summary import print_facts
from tilecast.cli.render.terminal import Styled, say, say_footnote, say_heading
from tilecast.explain.checkpoints import weights_fact
from tilecast.explain.results import Record
from tilecast.explain.verdicts import borrowings, label_of, requests_fact
from tilecast.readable import dollars, listed
from tilecast.serving import Choice, Comparison

SET_UP = ("gpu", "set", "layout", "batch", "meets_targets", "ttft_ms", "tpot_ms")
MERITS = ("tokens_per_s_per_gpu", "cost_per_mtok", "break_even_price", "gpus_needed", "evidence")
OPTIONAL = ("gpus_needed", "evidence", "break_even_price", "ttft_ms")


def show(records: list[Record], shown: dict[str, Comparison], swept: list[str], explain: bool) -> None:
    for name, comparison in shown.items():
        say(Styled(f"{name}: " * bool(name), "bold"), Styled(comparison.verdict, "" if name else "bold"))
    if shown:
        say()
    hidden = {
        "set": "set" not in records[0],
        "meets_targets": all(record["meets_targets"] for record in records),
        "cost_per_mtok": not any(record["price"] for record in records),
        "break_even_price": not swept or not any(record["break_even_price"] for record in records),
        "gpus_needed": not records[0]["users"],
    }
    print_records(records, [key for key in (*swept, *SET_UP, *MERITS) if not hidden.get(key)], OPTIONAL)
    if not swept:
        _print_reasons(shown[""])
    for choice in (choice for comparison in shown.values() for choice in comparison.choices if explain):
        say_heading(f"{choice.gpu.label}, {choice.set_up}")
        print_steps(choice.best)


def _print_reasons(comparison: Comparison) -> None:
    choices = comparison.choices
    say()
    print_facts({choice.gpu.label: " ".join(_reasons(choice, comparison)) for choice in choices})
    best = choices[0].best
    engine = f"{best.deployment.engine}'s" if best.deployment.engine else "no engine's"
    notes = dict.fromkeys(note for choice in choices for note in choice.best.notes)
    assumed = f"Assumed: {requests_fact(best)}; {weights_fact(best.deployment)}; {engine} fixed costs."
    say_footnote(" ".join([assumed, *notes, *borrowings(choice.gpu for choice in choices)]))


def _reasons(choice: Choice, comparison: Comparison) -> Iterator[str]:
    yield choice.reason
    if choice.break_even_price is not None:
        side = "It wins up to" if choice is comparison.winner else "It would win below"
        yield f"{side} {dollars(choice.break_even_price)} per hour."
    if choice.best.evidence == "extrapolated" and not choice.gpu.overrides:
        yield f"No timing on it checks {listed([*map(label_of, choice.best.weakest)])}."
