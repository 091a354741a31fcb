"""`compare`: each GPU's best set-up, ranked."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilecast import serving
from tilecast.cli.commands.generate import print_steps
from tilecast.cli.options import View, sweeps
from tilecast.cli.render.columns import label, print_records
from tilecast.cli.render.respond import print_warnings, write_records
from tilecast.cli.render.summary import print_facts
from tilecast.cli.render.terminal import Styled, progress, say, say_heading
from tilecast.errors import InputError
from tilecast.explain.verdicts import borrowings, requests_fact
from tilecast.hw_profiles import Gpu
from tilecast.readable import dollars, listed
from tilecast.serving import Choice, Comparison
from tilecast.tables.answers import choice_records, ranked
from tilecast.tables.inputs import ANY_GPU, INPUTS
from tilecast.tables.kinds import defaults_of
from tilecast.tables.records import Record
from tilecast.tables.sweep import Sweep

GPUS = "a100,h100,mi300x"
MAX_COMPARISONS = 1000  # each searches hundreds of set-ups
MAX_VERDICTS = 12
SET_UP = ("gpu", "set", "layout", "batch", "meets_targets", "ttft_ms", "tpot_ms")
MERITS = ("tokens_per_s_per_gpu", "cost_per_mtok", "break_even_price", "gpus_needed", "evidence")
OPTIONAL = ("gpus_needed", "evidence", "break_even_price", "ttft_ms")


@sweeps(defaults_of(serving.compare), gpu=GPUS, without=("keep_going", "plot"))
def compare(sweep: Sweep, view: View) -> None:
    """Find the best set-up on each GPU, and rank the GPUs by throughput or cost.

    It searches the batch and the parallel layout unless they are given, for steady serving with vLLM.

    tilecast compare llama-3.1-70b --max-tpot-ms 40 --price a100=1.5,h100=3,mi300x=2.5
    """
    if len(sweep) > MAX_COMPARISONS:
        raise InputError(f"that is over the limit of {MAX_COMPARISONS:,} searches; shorten a list")
    questions, gpus = list(sweep.across_gpus()), sweep.gpus
    if view.output and len(questions) > 1:
        raise InputError("-o draws one comparison; give one value of everything but `gpu` and `set`")
    swept = [name for name in sweep.varying if name in INPUTS]
    records: list[Record] = []
    shown: dict[str, Comparison] = {}  # by label, if they are few
    warnings: dict[str, None] = {}
    for arguments in progress(questions, len(questions), "comparing"):
        comparison = comparison_of(gpus, arguments)
        records += choice_records(comparison, arguments, view.format == "json")
        warnings |= dict.fromkeys(comparison.warnings)
        if len(questions) <= MAX_VERDICTS:
            shown[label(records[-1], swept)] = comparison
    if view.ranks:
        records = ranked(records, view.sort or "rank", view.top, lambda record: record)
    if view.output:
        from tilecast import plots

        plots.save(plots.latency_throughput(comparison), view.output)
    if view.format == "table":
        _print(records, shown, swept, view.explain)
    else:
        write_records(records, view.format)
    print_warnings(warnings)


def comparison_of(gpus: Sequence[Gpu], arguments: Mapping[str, Any]) -> Comparison:
    prices = arguments.get("price") or {}
    if ANY_GPU in prices:
        prices = {gpu.name: prices[ANY_GPU] for gpu in gpus}
    return serving.compare(**{**arguments, "gpu": gpus, "price": prices})


def _print(records: list[Record], shown: dict[str, Comparison], swept: list[str], explain: bool) -> None:
    for name, comparison in shown.items():
        say(
            *(
                [Styled(f"{name}: ", "bold"), comparison.verdict]
                if name
                else [Styled(comparison.verdict, "bold")]
            )
        )
    if shown:
        say()
    hidden = {
        "set": "set" not in records[0],
        "meets_targets": all(record["meets_targets"] for record in records),
        "cost_per_mtok": not any(record["price"] for record in records),
        "break_even_price": not swept or not any(record["break_even_price"] for record in records),
        "gpus_needed": not records[0]["users"],
    }
    print_records(
        records, [key for key in dict.fromkeys([*swept, *SET_UP, *MERITS]) if not hidden.get(key)], OPTIONAL
    )
    if not swept:
        _print_reasons(shown[""])
    for choice in (choice for comparison in shown.values() for choice in comparison.choices if explain):
        say_heading(f"{choice.gpu.label}, {choice.best.deployment.layout}, batch {choice.best.batch}")
        print_steps(choice.best)


def _print_reasons(comparison: Comparison) -> None:
    choices = comparison.choices
    say()
    print_facts({choice.gpu.label: " ".join(_reasons(choice, comparison)) for choice in choices})
    say()
    best = choices[0].best
    engine = f"{best.deployment.engine}'s" if best.deployment.engine else "no engine's"
    notes = dict.fromkeys(note for choice in choices for note in choice.best.notes)
    assumed = f"Assumed: {requests_fact(best)}; {best.deployment.weight_dtype} weights; {engine} fixed costs."
    say(" ".join([assumed, *notes, *borrowings(choice.gpu for choice in choices)]), style="dim")


def _reasons(choice: Choice, comparison: Comparison) -> Iterator[str]:
    yield choice.reason
    if choice.break_even_price is not None:
        side = "It wins up to" if choice is comparison.winner else "It would win below"
        yield f"{side} {dollars(choice.break_even_price)} an hour."
    if choice.best.evidence == "extrapolated" and not choice.gpu.overrides:
        yield f"No timing on it checks {listed(choice.best.weakest)}."
