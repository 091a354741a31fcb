"""`generate`: whole requests, from the prompt to the last token."""

from tilecast.cli.commands.steps import print_operations
from tilecast.cli.options import View, sweeps
from tilecast.cli.render import working
from tilecast.cli.render.respond import Page, respond
from tilecast.cli.render.summary import (
    evidence_fact,
    memory_fact,
    print_facts,
    say_verdict,
    set_up_fact,
    where,
)
from tilecast.cli.render.terminal import say
from tilecast.explain import remedies, verdicts
from tilecast.explain.gap import step_gap
from tilecast.explain.remedies import Ask
from tilecast.readable import counted, digits, dollars, duration, percent, span
from tilecast.serving import Generation, Speculation
from tilecast.tables.kinds import REQUESTS
from tilecast.tables.sweep import Sweep

COLUMNS = (
    *("tokens_per_s", "ttft_ms", "tpot_ms", "cost_per_mtok", "gpus_needed", "fits"),
    *("speedup", "best_draft_len", "break_even_acceptance", "verify_bound"),
    *("max_gap_ms", "bound", "evidence", "latency_s"),
)


@sweeps(REQUESTS.defaults)
def generate(sweep: Sweep, view: View) -> None:
    """Predict whole requests: time to first token, time a token, and throughput.

    tilecast generate llama-3.1-8b --batch 1..64:x4 --input-len 2k --output-len 256
    """
    columns = [key for key in COLUMNS if key != "gpus_needed" or "users" in sweep.axes]
    respond(Page(REQUESTS, columns, _show, _explain), sweep, view)


def print_steps(run: Generation) -> None:
    for step in (run.prefill, run.decode):
        say()
        say(
            f"A typical {step.phase} step takes {duration(step.time_us)}: {verdicts.step_cause(step)}",
            style="bold",
        )
        print_operations(step)


def _show(ask: Ask) -> None:
    run: Generation = ask()
    opening = (
        f"{run.deployment.model.name} on {where(run.deployment)} gives the first token in "
        f"{duration(1e3 * run.ttft_ms)} and then one every {duration(1e3 * run.tpot_ms)}"
    )
    say_verdict(opening, verdicts.request_cause(run), remedies.step_remedy(ask, run), run.fits)
    say()
    overhead = f"; {duration(1e3 * run.overhead_ms)} of each step is fixed costs" * bool(run.overhead_ms)
    print_facts(
        requests=verdicts.requests_fact(run),
        set_up=set_up_fact(run.deployment, f"batch {run.batch:,}", run.decode.impl),
        first_token=_ranged(run, run.ttft_ms),
        each_token=f"{_ranged(run, run.tpot_ms)}; worst gap {duration(1e3 * run.max_gap_ms)}{overhead}",
        request=_ranged(run, 1e3 * run.latency_s),
        throughput=_throughput_fact(run),
        speculation=_speculation_fact(run.speculation) if run.speculation else "",
        memory=memory_fact(run.memory),
        evidence=evidence_fact(run.evidence, run.weakest),
    )


def _explain(ask: Ask) -> None:
    run: Generation = ask()
    print_steps(run)
    working.gap(step_gap(run.prefill), "the prefill step")
    working.gap(step_gap(run.decode), "the decode step")
    working.doublings(ask, run.deployment.gpu)


def _ranged(run: Generation, time_ms: float) -> str:
    time_us = 1e3 * time_ms
    return f"{duration(time_us)} (80% range {span(run.low * time_us, run.high * time_us)})"


def _throughput_fact(run: Generation) -> str:
    facts = [f"{digits(run.tokens_per_s)} output tokens/s"]
    if run.deployment.gpus > 1:
        facts.append(f"{digits(run.tokens_per_s_per_gpu)} a GPU")
    if run.cost_per_mtok is not None:
        facts.append(f"{dollars(run.cost_per_mtok)} a million")
    if run.users:
        facts.append(f"{counted(run.gpus_needed, 'GPU')} for {counted(run.users, 'user')}")
    return "; ".join(facts)


def _speculation_fact(spec: Speculation) -> str:
    break_even = spec.break_even_acceptance
    pays = "never pays" if break_even is None else f"pays from an acceptance of {percent(break_even)}"
    return (
        f"{spec.speedup:.2f} times the speed of plain decode. Drafting {spec.draft_len} with {spec.draft} "
        f"({duration(1e3 * spec.draft_ms)}) and verifying them ({duration(1e3 * spec.verify_ms)}) yields "
        f"{spec.tokens_per_step:.2f} tokens; a plain step takes {duration(1e3 * spec.plain_ms)}. "
        f"This length {pays}; the best length is {spec.best_draft_len}."
    )
