"""A simulated server at the terminal: its latencies, where TTFT goes, and how full it ran."""

from statistics import fmean, median_low

from tilecast.cli.render import summary
from tilecast.cli.render.steps import print_operations
from tilecast.cli.render.terminal import INDENT, print_table, say
from tilecast.explain.verdicts import step_cause
from tilecast.model.llm.host import Host
from tilecast.model.llm.operations import Part
from tilecast.model.llm.step import time_step
from tilecast.readable import counted, digits, duration, energy, listed, percent
from tilecast.serving import Simulation
from tilecast.serving.server import STEADY_STEPS

TITLES = {"ttft": "time to first token (TTFT)", "tpot": "time per output token (TPOT)"}
TITLES["itl"] = "inter-token latency (ITL)"
PERCENTILES = (50, 90, 99, 100)


def load_of(run: Simulation) -> str:
    if clients := run.traffic.concurrency:
        return counted(clients, "client")
    return f"{digits(rate)} requests/s" if (rate := run.traffic.rate) else f"{run.requests:,} at once"


def subject(run: Simulation) -> str:
    gpus = run.plan.gpus
    return f"{run.deployment.model.name} on {f'{gpus:,} x ' * (gpus > 1)}{run.deployment.gpu.label}"


def show(run: Simulation) -> None:
    if run.sustained:
        tails = [
            f"a p99 {name.upper()} of {_ms(run.percentile(name, 99))}" for name in _timed(run, "ttft", "itl")
        ]
        say(f"{subject(run)} serves {load_of(run)} with {listed(tails)}.", style="bold")
    else:
        served = f"{digits(run.requests_per_s)}/s"
        say(f"{subject(run)} cannot sustain {load_of(run)}: it served {served}.", style="bold yellow")
    say()
    rows = [
        [TITLES[name], _ms(run.spreads[name].mean), *(_ms(run.percentile(name, at)) for at in PERCENTILES)]
        for name in _timed(run, *TITLES)
    ]
    print_table(["", "mean", "p50", "p90", "p99", "max"], rows, INDENT)
    say()
    budgets = f"{run.chunk_size:,} tokens and {run.max_seqs:,} sequences per step"
    summary.print_facts(
        traffic=_traffic_fact(run),
        set_up=f"{summary.set_up_fact(run.deployment)}; {budgets}",
        fleet=_fleet_fact(run),
        mean_TTFT=_ttft_fact(run),
        latency=f"{duration(1e6 * run.latency_s)} for a whole request, on average",
        throughput=f"{digits(run.tokens_per_s)} output tokens/s and {digits(run.requests_per_s)} requests/s",
        batch=(
            f"at most {max(sample.running for sample in run.samples):,} running "
            f"and {max(sample.waiting for sample in run.samples):,} waiting"
        ),
        KV_cache=_cache_fact(run),
        speculation=f"{run.plan.draft_len} drafted per step; ITL is between steps" * bool(run.plan.draft_len),
        energy=f"{energy(run.joules_per_token)} per output token, idle time included",
    )


def explain(run: Simulation) -> None:
    """Two steps like the run's own, with what the GPU and the host each take."""
    plan, requests = run.plan, run.traffic.requests
    prompt = min(run.chunk_size, median_low(one.input_len for one in requests))
    decoding = sum(one.last_s - one.first_s for one in run.served) / run.duration_s
    batch = max(1, round(decoding / plan.replicas / run.deployment.pp))
    context = round(fmean(one.input_len + one.output_len / 2 for one in requests)) + plan.draft_len
    steps = {
        f"The median prompt's first {prompt:,} tokens": (plan.prefill, Part("prefill", 1, prompt, prompt)),
        f"A decode step of the mean batch, {batch:,},": (
            None,
            Part("decode", batch, 1 + plan.draft_len, context),
        ),
    }
    for name, (own, part) in steps.items():
        step = time_step(deployment := own or run.deployment, part, in_a_row=STEADY_STEPS)
        paced_us = Host.of(deployment).paced_us(step)
        host = f"The host stretches that to {duration(paced_us)}." if paced_us > step.time_us else ""
        say()
        say(f"{name} on the GPU: {duration(step.time_us)}, {step_cause(step)}. {host}", style="bold")
        print_operations(step)


def _timed(run: Simulation, *names: str) -> list[str]:
    return [name for name in names if run.spreads[name].values]


def _ms(time_ms: float) -> str:
    return duration(1e3 * time_ms)


def _traffic_fact(run: Simulation) -> str:
    requests = run.traffic.requests
    prompts, outputs = [one.input_len for one in requests], [one.output_len for one in requests]

    def lengths(each: list[int]) -> str:
        return f"{fmean(each):,.0f}" + f" on average (up to {max(each):,})" * (min(each) < max(each))

    return (
        f"{counted(run.requests, 'request')} in {duration(1e6 * run.duration_s)}; "
        f"prompt tokens {lengths(prompts)}, output tokens {lengths(outputs)}"
    )


def _fleet_fact(run: Simulation) -> str:
    plan = run.plan
    if plan.prefill_replicas:
        layout = (plan.prefill or plan.deployment).layout
        return (
            f"{counted(plan.prefill_replicas, 'prefill worker')} ({layout}) "
            f"and {counted(plan.replicas, 'decode worker')}, at {plan.deployment.network:g} Gb/s per GPU"
        )
    return f"{plan.replicas:,} replicas; a request goes to the least loaded" * (plan.replicas > 1)


def _ttft_fact(run: Simulation) -> str:
    parts = {
        "in the queue": run.ttft_queue_ms,
        "on the host": run.ttft_host_ms,
        "on the GPU": run.ttft_gpu_ms,
        "moving the cache": run.ttft_transfer_ms,
    }
    return listed(
        [f"{_ms(ms)} {name} ({percent(ms / run.ttft_ms)})" for name, ms in parts.items() if ms > 1e-3]
    )


def _cache_fact(run: Simulation) -> str:
    fullest = min(1.0, max(sample.cache_share for sample in run.samples))
    facts = [f"at most {percent(fullest)} full", counted(run.preemptions, "preemption")]
    if any(one.prefix for one in run.traffic.requests):
        facts.append(f"{percent(run.prefix_hit_rate)} of prompt tokens were prefix hits")
    return "; ".join(facts)
