"""Why an estimate is what it is: its cause, and the terms between it and the ideal."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tilecast.model.dtypes import peak_flops
from tilecast.model.estimate import Bound, Busy, Estimate, TimedLaunch, Traffic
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
STARVED = 0.6  # a launch that has work for less than this share of the SMs is worth remarking on


class Term(NamedTuple):
    name: str
    time_us: float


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
    idle = 1 - _balance(main, gpu.sms)
    tail = f", with SMs idle for {percent(idle)} of it as the last blocks finish" if idle > 0.2 else ""
    return f"bound by {RESOURCES[bound]}" + (f" {pace}{tail}" if estimate.flops else "")


def gap(estimate: Estimate) -> list[Term]:
    """Terms that add up to `time_us`, of which the first is `ideal_us`."""
    own = [timed for timed in estimate.launches if not timed.launch.auxiliary] or list(estimate.launches)
    busy = Busy.total(timed.busy_us for timed in own)
    running_us = sum(timed.time_us for timed in own) - busy.launch
    terms = _limiting_resource(estimate, own, busy)
    left_us = running_us - sum(term.time_us for term in terms)
    idle_us = sum(
        (timed.time_us - timed.busy_us.launch) * (1 - _balance(timed, estimate.gpu.sms)) for timed in own
    )
    idle_us = max(0.0, min(idle_us, left_us))
    terms += [
        Term("idle SMs and the last wave", idle_us),
        Term("other work and stalls, not overlapped", left_us - idle_us),
        Term("launch cost", busy.launch),
        *(Term(timed.launch.kernel, timed.time_us) for timed in estimate.launches if timed not in own),
        Term("power limit", estimate.throttle_us),
    ]
    return _summed(terms)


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
        achieved_us = sum(timed.busy_us.tensor * _balance(timed, gpu.sms) for timed in launches)
        return [
            ideal,
            Term("padding and masked work", issued_us - ideal_us),
            Term("tensor cores below their peak", max(0.0, achieved_us - issued_us)),
        ]
    rated_us = 1e6 * Traffic.total(timed.traffic for timed in launches).hbm_bytes / gpu.hbm_bandwidth
    return [
        ideal,
        Term(
            "extra HBM traffic" if rated_us > ideal_us else "traffic that caches absorb", rated_us - ideal_us
        ),
        Term("HBM below its rated bandwidth", busy.hbm - rated_us),
    ]


def _balance(timed: TimedLaunch, sms: int) -> float:
    """The average SM's work over the busiest one's."""
    per_sm = timed.launch.block_count / sms
    return per_sm / math.ceil(per_sm)


def _summed(terms: Iterable[Term]) -> list[Term]:
    totals: dict[str, float] = Counter()  # type: ignore[assignment]
    for name, time_us in terms:
        totals[name] += time_us
    return [Term(name, time_us) for name, time_us in totals.items() if abs(time_us) > 1e-9]
