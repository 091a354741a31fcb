"""Why an estimate is what it is, and what it rests on, in words."""

from collections.abc import Callable, Collection, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from tilecast.explain.gap import gap
from tilecast.grouping import grouped
from tilecast.hw_profiles import Evidence, Gpu, load_gpu
from tilecast.hw_profiles.figures import figures
from tilecast.model.dtypes import peak_flops
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Operation, Step
from tilecast.model.resources import RESOURCES, Bound, Traffic
from tilecast.model.workloads import Attention, Experts
from tilecast.readable import counted, listed, metric, percent, size
from tilecast.serving import Generation

EVIDENCE: dict[Evidence, str] = {
    "measured": "checked against tilecast's own timings on this GPU",
    "published": "checked against other people's timings on this GPU",
    "extrapolated": "no timing on this GPU checks it",
}
THE_REST = "the rest"
LEAST_SHARE = 0.01  # operations with less of the time than this are counted in THE_REST
NOTABLE = 0.2  # of the time
POWER_BOUND = 0.25  # of the time: a power limit that adds more is part of the verdict
STARVED = 0.6  # a launch that has work for less than this share of the SMs is worth remarking on


class Share(NamedTuple):
    """Some of a step's operations, over all their calls."""

    name: str
    group: str
    calls: int
    time_us: float
    flops: float
    traffic: Traffic
    bound: Bound  # of the longest


# Figures that differ between cards of one architecture.
VARY_BY_CARD = {"smem_per_sm", "l2_capacity", "max_warps_per_sm", "power_limit", "link_bandwidth"}


def label_of(operation: str) -> str:
    """An operation's name in the field's words, where the name that JSON keeps has others."""
    name = operation.replace("activation times up", "SwiGLU").replace("fixed cost a", "host cost per")
    return "LM head" if name == "head" else name


def cause(estimate: Estimate) -> str:
    """What sets the time, as a clause."""
    gpu, main, bound = estimate.gpu, estimate.main, estimate.bound
    if not estimate.launches:
        return "the GPU waits for the engine's host"
    if estimate.throttle_us > POWER_BOUND * estimate.time_us:
        return _throttled(estimate, gpu)
    longest = max(estimate.launches, key=lambda timed: timed.time_us)
    if bound == "launch":
        share = percent(estimate.busy_us.launch / estimate.time_us)
        return f"launching {counted(len(estimate.launches), 'kernel')} is {share} of that"
    if longest.launch.auxiliary:
        return f"the {longest.launch.kernel} outlasts the {main.launch.kernel}"
    if bound not in ("hbm", "link") and main.busy_sms < STARVED * gpu.sms:
        return f"{main.busy_sms:,} of {gpu.sms:,} SMs {'has' if main.busy_sms == 1 else 'have'} work"
    if bound not in ("hbm", "link") and main.balance < STARVED * main.busy_sms / gpu.sms:
        return _straggling(estimate)
    if bound == "hbm":
        largest = max(main.launch.operands, key=lambda operand: operand.bytes)
        moved = size(estimate.traffic.hbm_bytes)
        return f"HBM-bound, moving {moved} (mostly {largest.name}) {_pace(estimate)}"
    pace = "" if bound == "link" else f", {_pace(estimate)}{_drag(estimate)}"
    limit = "register spills" if bound == "sram" and main.launch.spills else RESOURCES[bound]
    return f"bound by {limit}{pace}"


def step_cause(step: Step) -> str:
    """What sets a step's time, as a clause."""
    if step.throttle_us > POWER_BOUND * step.time_us:
        return _throttled(step, step.deployment.gpu)
    if step.bound == "hbm":
        return f"HBM-bound, moving {size(step.traffic.hbm_bytes)} ({_what_moves(step)})"
    if step.bound == "tensor":
        return f"bound by tensor cores, at {metric(step.flops / step.time_us * 1e6, 'FLOP/s')} per GPU"
    bounds = ("launch", "latency") if step.bound in ("launch", "latency") else (step.bound,)
    held = percent(sum(op.time_us for op in step.operations if op.estimate.bound in bounds) / step.time_us)
    limit = "launches, latency and fixed costs" if len(bounds) > 1 else RESOURCES[step.bound]
    return f"bound by {limit} for {held} of the step"


def _throttled(timed: Estimate | Step, gpu: Gpu) -> str:
    share = percent(timed.throttle_us / timed.time_us)
    return (
        f"bound by {RESOURCES[timed.bound]}, and the {gpu.power_limit:,.0f} W power limit is {share} of that"
    )


def totals(operations: Iterable[Operation], name: Callable[[Operation], str]) -> list[Share]:
    """The operations that `name` gives one name, added up, the longest first and THE_REST last."""
    merged = [
        Share(
            shared,
            ops[0].group,
            sum(op.count for op in ops),
            sum(op.time_us for op in ops),
            sum(op.count * op.estimate.flops for op in ops),
            Traffic.total(Traffic(*(op.count * n for n in op.estimate.traffic)) for op in ops),
            max(ops, key=lambda op: op.time_us).estimate.bound,
        )
        for shared, ops in grouped(operations, lambda op: label_of(name(op))).items()
    ]
    return sorted(merged, key=lambda share: (share.name == THE_REST, -share.time_us))


def shares(step: Step, names: Collection[str] | None = None) -> list[Share]:
    """The step's time by operation. Those not in `names` come together."""
    return totals(
        step.operations, lambda op: op.name if names is None or label_of(op.name) in names else THE_REST
    )


def worth_listing(steps: Iterable[Step]) -> list[str]:
    """The operations that matter in any of the steps, the largest first."""
    parts = [(share.time_us / step.time_us, share.name) for step in steps for share in shares(step)]
    return list(dict.fromkeys(name for part, name in sorted(parts, reverse=True) if part >= LEAST_SHARE))


def experts_touched(step: Step) -> float | None:
    """The distinct experts whose weights one GPU is expected to read in a layer. None for a dense model."""
    works = (op.estimate.workload for op in step.operations)
    return next((work.touched for work in works if isinstance(work, Experts)), None)


def longer_phase(run: Generation) -> Step:
    """A typical step of the phase that takes more of a request's time."""
    return run.prefill if run.prefill_share > 0.5 else run.decode


def request_cause(run: Generation) -> str:
    if run.streaming_share:
        return f"the front end limits it, and the GPU idles {percent(run.streaming_share)} of the time"
    step, share = longer_phase(run), max(run.prefill_share, 1 - run.prefill_share)
    return f"{step.phase} takes {percent(share)} of the time and is {step_cause(step)}"


def borrowings(gpus: Iterable[Gpu]) -> Iterator[str]:
    gpus = list(gpus)
    for name, lender in {gpu.name: gpu.borrowed_from for gpu in gpus if gpu.borrowed_from}.items():
        yield f"{name} has no measurements of its own; its efficiencies are borrowed from {lender}."
    yield from dict.fromkeys(filter(None, map(_unstated, gpus)))


def _unstated(gpu: Gpu) -> str:
    left = set(gpu.unstated) - {override.partition("=")[0] for override in gpu.overrides}
    if not left:
        return ""
    shown = [f"{one.name} {one.text}" for one in figures(gpu) if one.name in left & VARY_BY_CARD]
    others = [counted(len(left) - len(shown), "more figure" if shown else "figure")] * (
        len(left) > len(shown)
    )
    lender = load_gpu(gpu.arch.reference_gpu).label
    return f"{gpu.name}'s file leaves some figures out, so it borrows {listed(shown + others)} from {lender}."


def requests_fact(run: Generation) -> str:
    chunks = f", prefilled {run.chunk_size:,} at a time" if run.chunk_size else ""
    mode = "in steady serving" if run.mode == "serving" else "as one static batch"
    return f"{run.input_len:,} tokens in{chunks} and {run.output_len:,} out, {mode}, with no queueing"


def _what_moves(step: Step) -> str:
    moved = [
        (op.count * op.estimate.traffic.hbm_bytes / step.traffic.hbm_bytes, op) for op in step.operations
    ]
    if step.phase != "decode":
        return f"the most in {label_of(max(moved, key=itemgetter(0))[1].name)}"
    cache = sum(share for share, op in moved if op.group == "attention")
    return f"{percent(cache)} of it KV cache" if cache >= 0.05 else "nearly all of it weights"


def _pace(estimate: Estimate) -> str:
    """Its rate against a rated peak: HBM's where it mostly waits for data, else the tensor cores'."""
    gpu, seconds = estimate.gpu, estimate.time_us / 1e6
    of_bandwidth = estimate.traffic.hbm_bytes / seconds / gpu.hbm_bandwidth
    of_peak = estimate.flops / seconds / peak_flops(gpu, estimate.workload.dtype)
    if estimate.bound == "hbm" or (estimate.bound in ("latency", "l2") and of_bandwidth > of_peak):
        return f"at {percent(of_bandwidth)} of the rated bandwidth"
    return f"at {metric(estimate.flops / seconds, 'FLOP/s')} ({percent(of_peak)} of peak)"


def _straggling(estimate: Estimate) -> str:
    work, longest = estimate.workload, estimate.main.grid.longest
    if not isinstance(work, Attention) or len(work.sequences) == 1:
        return (
            f"the last blocks to finish leave SMs idle for {percent(1 - estimate.main.balance)} of the time"
        )
    count = max(work.sequences, key=lambda run: run.kv_len).batch
    who = "one long sequence keeps" if count == 1 else f"{count:,} long sequences keep"
    busy = min(longest.length * longest.copies, estimate.gpu.sms)
    return f"{who} {busy:,} of {estimate.gpu.sms:,} SMs busy long after the rest have finished"


def _drag(estimate: Estimate) -> str:
    """A second cause, if there is a large one."""
    for timed in estimate.launches:
        if timed.launch.auxiliary and (share := timed.time_us / estimate.time_us) > NOTABLE:
            return f", and the {timed.launch.kernel} takes {percent(share)} of the time"
    issued_s = sum(timed.tensor_us for timed in estimate.launches) / 1e6
    if (
        estimate.bound == "tensor"
        and (useful := estimate.flops / peak_flops(estimate.gpu, estimate.main.launch.dtype) / issued_s) < 0.5
    ):
        return f", as {percent(1 - useful)} of their work is on the padding of part-filled tiles"
    _, *losses = gap(estimate)
    name, lost_us = max(losses, key=itemgetter(1))
    return f"; {percent(lost_us / estimate.time_us)} of the time goes on {name}" * (
        lost_us > NOTABLE * estimate.time_us
    )
