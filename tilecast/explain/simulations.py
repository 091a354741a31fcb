"""What a simulated run assumed, and whether its load can be served, in sentences."""

from collections.abc import Iterator

from tilecast.model.llm.description import Model
from tilecast.readable import digits, listed
from tilecast.serving import Simulation

FEWEST_FOR_A_TAIL = 200  # requests; with fewer, p99 is the worst one or two
REPLAYED = "vllm", "h100-sxm"  # the engine and GPU of the recorded servers


def overload(run: Simulation) -> str:
    return (
        f"{digits(run.traffic.rate or 0)} requests/s cannot be sustained: requests pile up as they arrive, "
        f"and only {digits(run.requests_per_s)}/s were served. Latencies then grow with the run's length; "
        "lower `rate` or add `replicas`"
    )


def simulation_notes(run: Simulation) -> Iterator[str]:
    plan, traffic, deployment = run.plan, run.traffic, run.deployment
    yield from traffic.notes
    if traffic.rate and not run.settled and run.sustained:
        yield "The arrivals ended before the server had filled, so this is no steady state; raise `requests`."
    elif run.requests < FEWEST_FOR_A_TAIL:
        yield f"With only {run.requests:,} `requests`, p99 is about the worst case."
    if deployment.model.is_recurrent and any(one.prefix for one in traffic.requests):
        yield "A model with recurrent state runs with no prefix cache, so every prompt is prefilled whole."
    unchecked = {
        "this engine": str(deployment.engine) != REPLAYED[0],
        "this GPU": deployment.gpu.name != REPLAYED[1],
        "several GPUs": plan.gpus > 1,
        "separate prefill": plan.prefill_replicas,
        "speculation without a draft model": plan.draft_len and not isinstance(plan.draft, Model),
    }
    if names := [name for name, applies in unchecked.items() if applies]:
        yield f"No run of a real server checks {listed(names, 'or')}: ours are of vLLM on one H100 SXM."
