"""Why an estimate is what it is: its cause, and the terms between it and the ideal."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from operator import itemgetter
from typing import NamedTuple

from tilecast.hw_profiles import Evidence, Gpu
from tilecast.model.dtypes import peak_flops
from tilecast.model.estimate import Bound, Busy, Estimate, TimedLaunch, Traffic
from tilecast.model.llm import Generation, Operation, Step
from tilecast.readable import counted, metric, percent, size

RESOURCES: dict[Bound, str] = {
    "tensor": "tensor cores",
    "softmax": "softmax and other CUDA-core work",
    "sram": "shared memory",
    "l2": "L2",
    "hbm": "HBM",
    "latency": "latency",
    "launch": "launch cost",
    "link": "the links between GPUs",
}
EVIDENCE: dict[Evidence, str] = {
    "measured": "checked against tilecast's own timings on this GPU",
    "published": "checked against other people's timings on this GPU",
    "extrapolated": "no timing on this GPU checks it",
}
OVERHEADS = {  # a step's groups of operations that its ideal leaves out
    "elementwise": "element-wise kernels",
    "communication": "communication",
    "engine": "the engine's fixed costs",
}
POWER_LIMIT, THE_REST = "power limit", "the rest"
STARVED = 0.6  # a launch that has work for less than this share of the SMs is worth remarking on


class Term(NamedTuple):
    name: str
    time_us: float


class Share(NamedTuple):
    """A step's operations of one name."""

    name: str
    calls: int
    time_us: float
    bound: Bound | None  # None for a mixture


def cause(estimate: Estimate) -> str:
    """What sets the time, as a clause."""
    gpu, main, bound = estimate.gpu, estimate.main, estimate.bound
    longest = max(estimate.launches, key=lambda timed: timed.time_us)
    if bound == "launch":
        share = percent(estimate.busy_us.launch / estimate.time_us)
        return f"launching {counted(len(estimate.launches), 'kernel')} is {share} of that"
    if longest.launch.auxiliary:
        return f"the {longest.launch.kernel} outlasts the {main.launch.kernel}"
    if bound not in ("hbm", "link") and main.busy_sms < STARVED * gpu.sms:
        return f"{main.busy_sms:,} of {gpu.sms:,} SMs {'has' if main.busy_sms == 1 else 'have'} work"
    if bound == "hbm":
        return _streaming(estimate)
    rate = estimate.flops / estimate.time_us * 1e6
    pace = f"at {metric(rate, 'FLOP/s')} ({percent(rate / peak_flops(gpu, estimate.workload.dtype))} of peak)"
    idle = 1 - main.balance
    tail = f", with SMs idle for {percent(idle)} of it as the last blocks finish" if idle > 0.2 else ""
    return f"bound by {RESOURCES[bound]}" + (f" {pace}{tail}" if estimate.flops else "")


def gap(estimate: Estimate) -> list[Term]:
    """Terms that add up to `time_us`, of which the first is `ideal_us`."""
    own = [timed for timed in estimate.launches if timed.tensor_us] or [estimate.main]
    busy = Busy.total(timed.busy_us for timed in own)
    running_us = sum(timed.time_us for timed in own) - busy.launch
    terms = _limiting_resource(estimate, own, busy)
    left_us = running_us - sum(term.time_us for term in terms)
    idle_us = sum((timed.time_us - timed.busy_us.launch) * (1 - timed.balance) for timed in own)
    idle_us = max(0.0, min(idle_us, left_us))
    terms += [
        Term("idle SMs and the last wave", idle_us),
        Term("other work and stalls, not overlapped", left_us - idle_us),
        Term("launch cost", busy.launch),
        *(Term(timed.launch.kernel, timed.time_us) for timed in estimate.launches if timed not in own),
        Term(POWER_LIMIT, estimate.throttle_us),
    ]
    return _summed(terms)


def step_cause(step: Step) -> str:
    """What sets a step's time, as a clause."""
    if step.bound == "hbm":
        return f"HBM-bound, moving {size(step.traffic.hbm_bytes)} ({_what_moves(step)})"
    if step.bound == "tensor":
        return f"bound by tensor cores, at {metric(step.flops / step.time_us * 1e6, 'FLOP/s')} a GPU"
    bounds = ("launch", "latency") if step.bound in ("launch", "latency") else (step.bound,)
    held = percent(sum(op.time_us for op in step.operations if op.estimate.bound in bounds) / step.time_us)
    limit = "launches, latency and fixed costs" if len(bounds) > 1 else RESOURCES[step.bound]
    return f"bound by {limit} for {held} of the step"


def step_gap(step: Step) -> list[Term]:
    """As `gap`, summed over a step."""
    terms, overheads = [], []
    for op in step.operations:
        if op.group in OVERHEADS:
            unthrottled_us = op.estimate.time_us - op.estimate.throttle_us
            overheads.append(Term(OVERHEADS[op.group], op.count * unthrottled_us))
        else:
            terms += [Term(name, op.count * us) for name, us in gap(op.estimate) if name != POWER_LIMIT]
    return _summed([*terms, *overheads, Term(POWER_LIMIT, step.throttle_us)])


def shares(step: Step, names: Collection[str] | None = None) -> list[Share]:
    """The step's time by operation, the largest first. Those not in `names` come last, together."""
    named: defaultdict[str, list[Operation]] = defaultdict(list)
    for op in step.operations:
        named[op.name if names is None or op.name in names else THE_REST].append(op)
    merged = [
        Share(
            name,
            sum(op.count for op in ops),
            sum(op.time_us for op in ops),
            None if name == THE_REST else max(ops, key=lambda op: op.time_us).estimate.bound,
        )
        for name, ops in named.items()
    ]
    return sorted(merged, key=lambda share: (share.name == THE_REST, -share.time_us))


def longer_phase(run: Generation) -> Step:
    """A typical step of the phase that takes more of a request's time."""
    return run.prefill if run.prefill_share > 0.5 else run.decode


def request_cause(run: Generation) -> str:
    step, share = longer_phase(run), max(run.prefill_share, 1 - run.prefill_share)
    return f"{step.phase} takes {percent(share)} of the time and is {step_cause(step)}"


def gpu_label(gpu: Gpu) -> str:
    return f"{gpu.name} with {', '.join(gpu.overrides)}" if gpu.overrides else gpu.name


def _what_moves(step: Step) -> str:
    moved = [
        (op.count * op.estimate.traffic.hbm_bytes / step.traffic.hbm_bytes, op) for op in step.operations
    ]
    if step.phase != "decode":
        return f"the most in {max(moved, key=itemgetter(0))[1].name}"
    cache = sum(share for share, op in moved if op.group == "attention")
    return f"{percent(cache)} of it KV cache" if cache >= 0.05 else "nearly all of it weights"


def _streaming(estimate: Estimate) -> str:
    moved = estimate.traffic.hbm_bytes
    rate = moved / estimate.time_us * 1e6
    largest = max(estimate.main.launch.operands, key=lambda operand: operand.bytes)
    return (
        f"HBM-bound, moving {size(moved)} (mostly {largest.name}) "
        f"at {percent(rate / estimate.gpu.hbm_bandwidth)} of the rated bandwidth"
    )


def _limiting_resource(estimate: Estimate, launches: list[TimedLaunch], busy: Busy) -> list[Term]:
    """From the ideal to the time that the resource which sets it would take alone, evenly loaded."""
    gpu, work, ideal_us = estimate.gpu, estimate.workload, estimate.ideal_us
    ideal = Term("ideal", ideal_us)
    if busy.link:
        return [ideal, Term("link latency and protocol", busy.link - ideal_us)]
    if work.flops / peak_flops(gpu, work.dtype) > work.min_bytes / gpu.hbm_bandwidth:
        issued_us = sum(timed.tensor_us for timed in launches)
        achieved_us = sum(timed.busy_us.tensor * timed.balance for timed in launches)
        return [
            ideal,
            Term("padding and masked work", issued_us - ideal_us),
            Term("tensor cores below their peak", max(0.0, achieved_us - issued_us)),
        ]
    rated_us = 1e6 * Traffic.total(timed.traffic for timed in launches).hbm_bytes / gpu.hbm_bandwidth
    traffic = "extra HBM traffic" if rated_us > ideal_us else "traffic that caches absorb"
    return [
        ideal,
        Term(traffic, rated_us - ideal_us),
        Term("HBM below its rated bandwidth", busy.hbm - rated_us),
    ]


def _summed(terms: Iterable[Term]) -> list[Term]:
    totals: defaultdict[str, float] = defaultdict(float)
    for name, time_us in terms:
        totals[name] += time_us
    return [Term(name, time_us) for name, time_us in totals.items() if abs(time_us) > 1e-9]
