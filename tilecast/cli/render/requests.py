"""Whole requests at the terminal, from the prompt to the last token."""

from tilecast.cli.render import summary, working
from tilecast.cli.render.steps import print_operations
from tilecast.cli.render.terminal import say
from tilecast.explain import remedies, verdicts
from tilecast.explain.gap import step_gap
from tilecast.readable import counted, digits, dollars, duration, percent, span
from tilecast.serving import Generation, Speculation


def print_steps(run: Generation) -> None:
    for step in (run.prefill, run.decode):
        say()
        opening = f"A typical {step.phase} step takes {duration(step.time_us)}"
        say(f"{opening}: {verdicts.step_cause(step)}", style="bold")
        print_operations(step)


def show(run: Generation) -> None:
    opening = (
        f"{run.deployment.model.name} on {summary.where(run.deployment)} has a time to first token (TTFT) of "
        f"{duration(1e3 * run.ttft_ms)} and a time per output token (TPOT) of {duration(1e3 * run.tpot_ms)}"
    )
    summary.say_verdict(opening, verdicts.request_cause(run), remedies.step_remedy(run), run.fits)
    say()
    overhead = f"; {duration(1e3 * run.overhead_ms)} of each step is fixed costs" * bool(run.overhead_ms)
    summary.print_facts(
        requests=verdicts.requests_fact(run),
        set_up=summary.set_up_fact(run.deployment, f"batch {run.batch:,}", run.decode.impl),
        TTFT=_ranged(run, run.ttft_ms),
        TPOT=_ranged(run, run.tpot_ms) + overhead,
        ITL=f"at most {duration(1e3 * run.max_gap_ms)} between two tokens",
        latency=_ranged(run, 1e3 * run.latency_s),
        throughput=_throughput_fact(run),
        power=summary.power_fact(run, run.deployment.gpu, run.deployment.gpus),
        speculation=_speculation_fact(run.speculation) if run.speculation else "",
        memory=summary.memory_fact(run.memory),
        evidence=summary.evidence_fact(run.evidence, run.weakest),
    )


def explain(run: Generation) -> None:
    print_steps(run)
    working.gap(step_gap(run.prefill), "the prefill step")
    working.gap(step_gap(run.decode), "the decode step")
    working.doublings(run)


def _ranged(run: Generation, time_ms: float) -> str:
    time_us = 1e3 * time_ms
    return f"{duration(time_us)} (80% range {span(run.low * time_us, run.high * time_us)})"


def _throughput_fact(run: Generation) -> str:
    facts = [f"{digits(run.tokens_per_s)} output tokens/s"]
    if run.deployment.gpus > 1:
        facts.append(f"{digits(run.tokens_per_s_per_gpu)} per GPU")
    if run.cost_per_mtok is not None:
        facts.append(f"{dollars(run.cost_per_mtok)} per million output tokens")
    if run.users:
        facts.append(f"{counted(run.gpus_needed, 'GPU')} for {counted(run.users, 'user')}")
    return "; ".join(facts)


def _speculation_fact(spec: Speculation) -> str:
    break_even = spec.break_even_acceptance
    pays = "never pays" if break_even is None else f"pays from an acceptance of {percent(break_even)}"
    return (
        f"{spec.speedup:.2f}x the speed of plain decode. Drafting {spec.draft_len} with {spec.draft} "
        f"({duration(1e3 * spec.draft_ms)}) and verifying them ({duration(1e3 * spec.verify_ms)}) yields "
        f"{spec.tokens_per_step:.2f} tokens; a plain step takes {duration(1e3 * spec.plain_ms)}. "
        f"This length {pays}; the best length is {spec.best_draft_len}."
    )
