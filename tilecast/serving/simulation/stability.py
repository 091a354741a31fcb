"""Whether a load is sustained, or its requests pile up for as long as they arrive."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import sqrt
from statistics import fmean, median

from tilecast.serving.simulation.batch import Served
from tilecast.serving.simulation.traffic import Request, Traffic

GROWTH = 0.03  # of waits or latencies, as a share of the time that passes
UNSERVED = 0.05  # of the requests that arrive in the second half of a run
FEWEST_JUDGED, MOST_REPEATED = 20, 5000  # requests


def is_settled(served: Sequence[Served]) -> bool:
    """Whether arrivals went on for long enough to fill the server: twice a request's time in it."""
    return served[-1].arrival_s >= 2 * fmean(one.last_s - one.first_s for one in served)


def is_sustained(
    served: Sequence[Served], traffic: Traffic, serve: Callable[[Traffic], Sequence[Served]]
) -> bool:
    """A closed loop cannot pile up. A batch can swell for a long time before any request has to wait."""
    if not traffic.rate or len(served) < FEWEST_JUDGED:
        return True
    if _queue_grows(served):
        return False
    if not (is_settled(served) and _falls_behind(served)):
        return True
    # That may be a late burst, or the server still filling. In the same traffic over again, neither grows.
    if len(served) <= MOST_REPEATED:
        served = serve(_repeated(traffic, 4, len(served) / traffic.rate))
    quarter = len(served) // 4
    second_s, third_s = (
        fmean(one.latency_s for one in served[at : at + quarter]) for at in (quarter, 2 * quarter)
    )
    return third_s - second_s <= GROWTH * quarter / traffic.rate


def _queue_grows(served: Sequence[Served]) -> bool:
    quarter = len(served) // 4
    early_s, middle_s, late_s = (
        median(one.queue_s + one.transfer_s for one in served[start : start + quarter])
        for start in (0, 3 * quarter // 2, 3 * quarter)
    )
    least_s = max(GROWTH * served[-1].arrival_s, 4 * fmean(one.gpu_s for one in served))
    return early_s <= middle_s < late_s and late_s - early_s > least_s


def _falls_behind(served: Sequence[Served]) -> bool:
    span_s = served[-1].arrival_s
    arrived = sum(one.arrival_s > span_s / 2 for one in served)
    ended = sum(span_s / 2 < one.last_s <= span_s for one in served)
    in_flight = sum(one.last_s > span_s for one in served)
    return arrived - ended > max(UNSERVED * arrived, 2 * sqrt(in_flight))


def _repeated(traffic: Traffic, times: int, period_s: float) -> Traffic:
    """Each time has prefixes of its own, or it would find every prompt in the cache."""

    def copy(one: Request, turn: int) -> Request:
        prefix = tuple(((turn, name), tokens) for name, tokens in one.prefix)
        return one._replace(arrival_s=one.arrival_s + turn * period_s, prefix=prefix)

    return replace(
        traffic, requests=tuple(copy(one, turn) for turn in range(times) for one in traffic.requests)
    )
