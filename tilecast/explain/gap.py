"""The gap between the ideal time and the estimate, in named terms that add up."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tilecast.explain.stalls import stalls_us
from tilecast.model.dtypes import peak_flops
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Step
from tilecast.model.resources import Busy, Traffic
from tilecast.model.timing.core import TimedLaunch

POWER_LIMIT = "power limit"
IDLE_SMS = "idle SMs and the last wave"
THE_REMAINDER = "other work and stalls, not overlapped"
OVERHEADS = {  # a step's groups of operations that its ideal leaves out
    "elementwise": "element-wise kernels",
    "communication": "communication",
    "engine": "the engine's fixed costs",
}


class Term(NamedTuple):
    name: str
    time_us: float


def gap(estimate: Estimate) -> list[Term]:
    """Terms that add up to `time_us`, of which the first is `ideal_us`."""
    own = [timed for timed in estimate.launches if timed.tensor_us] or [estimate.main]
    busy = Busy.total(timed.busy_us for timed in own)
    running_us = sum(timed.time_us for timed in own) - busy.launch
    terms = [("ideal", estimate.ideal_us), *_limiting_resource(estimate, own, busy).items()]
    left_us = running_us - sum(time_us for _, time_us in terms)
    idle_us = sum((timed.time_us - timed.busy_us.launch) * (1 - timed.balance) for timed in own)
    idle_us = max(0.0, min(idle_us, left_us))
    terms += [
        Term(IDLE_SMS, idle_us),
        *_stalls(own, left_us - idle_us),
        Term("launch cost", busy.launch),
        *(Term(timed.launch.kernel, timed.time_us) for timed in estimate.launches if timed not in own),
        Term("graph replay", estimate.host_us),
        Term(POWER_LIMIT, estimate.throttle_us),
    ]
    return _summed(terms)


def step_gap(step: Step) -> list[Term]:
    """As `gap`, summed over a step."""
    terms, overheads = [], []
    for op in step.operations:
        if op.group in OVERHEADS:
            unthrottled_us = op.estimate.time_us - op.estimate.throttle_us
            overheads.append(Term(OVERHEADS[op.group], op.count * unthrottled_us))
        else:
            terms += [Term(name, op.count * us) for name, us in gap(op.estimate) if name != POWER_LIMIT]
    apart_us = sum(op.count * (op.estimate.time_us - op.estimate.throttle_us) for op in step.operations)
    if (hidden_us := apart_us - step.time_us + step.throttle_us) > 1e-6 * step.time_us:
        overheads.append(Term("hidden by fusion or overlap", -hidden_us))
    return _summed([*terms, *overheads, Term(POWER_LIMIT, step.throttle_us)])


def _stalls(launches: list[TimedLaunch], left_us: float) -> list[Term]:
    """`left_us` by its causes. What remains is mostly memory filling and draining at a launch's ends."""
    named = _summed(term for timed in launches for term in stalls_us(timed).items())
    named_us = sum(time_us for _, time_us in named)
    share = min(1.0, max(0.0, left_us) / named_us) if named else 0.0
    return [*(Term(name, share * us) for name, us in named), Term(THE_REMAINDER, left_us - share * named_us)]


def _limiting_resource(estimate: Estimate, launches: list[TimedLaunch], busy: Busy) -> dict[str, float]:
    """From the ideal to the time that the resource which sets it would take alone, evenly loaded."""
    gpu, work, ideal_us = estimate.gpu, estimate.workload, estimate.ideal_us
    if busy.link:
        return {"link latency and protocol": busy.link - ideal_us}
    if work.flops / peak_flops(gpu, work.dtype) > work.min_bytes / gpu.hbm_bandwidth:
        issued_us = sum(timed.tensor_us for timed in launches)
        achieved_us = sum(timed.busy_us.tensor * timed.balance for timed in launches)
        slow_us = max(0.0, achieved_us - issued_us)
        return {"padding and masked work": issued_us - ideal_us, "tensor cores below their peak": slow_us}
    rated_us = 1e6 * Traffic.total(timed.traffic for timed in launches).hbm_bytes / gpu.hbm_bandwidth
    traffic = "extra HBM traffic" if rated_us > ideal_us else "traffic that caches absorb"
    return {traffic: rated_us - ideal_us, "HBM below its rated bandwidth": busy.hbm - rated_us}


def _summed(terms: Iterable[tuple[str, float]]) -> list[Term]:
    totals: defaultdict[str, float] = defaultdict(float)
    for name, time_us in terms:
        totals[name] += time_us
    return [
        Term(name, time_us)
        for name, time_us in totals.items()
        if abs(time_us) > 1e-9 or name == THE_REMAINDER
    ]
