"""Simulate plans under the traffic, for long enough to fill them and no longer."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from tilecast.errors import InputError
from tilecast.serving.search import Targets
from tilecast.serving.simulation import Plan, Simulation, Traffic, read_traffic, run
from tilecast.serving.simulation.traffic import DRAWN_REQUESTS

LIVES = 4  # arrivals go on for this many times a request's latency
BRIEF_REQUESTS, FULL_REQUESTS = 2000, 4000  # in a run that compares plans, and in one that confirms the best
BUSIEST_REQUESTS = 1000


class Trials:
    """`given` has the keywords of the traffic."""

    def __init__(self, given: Mapping[str, Any], targets: Targets, percentile: float) -> None:
        self.given, self.targets, self.percentile = given, targets, percentile
        self.traffic = read_traffic(**given)
        if not (rate := given.get("rate") or self.traffic.rate):
            raise InputError("the requests of `trace` all arrive at once, so they have no rate to size for")
        self.rate: float = rate
        self._is_fixed = bool(given.keys() & {"trace", "requests"})
        self._runs: dict[tuple[Plan, float, int | None], Simulation] = {}

    @property
    def count(self) -> int:
        """Of the runs so far."""
        return len(self._runs)

    def ratios(self, simulation: Simulation) -> dict[str, float]:
        """Each latency over its target."""
        limits_ms = self.targets.limits_ms
        return {
            name: simulation.percentile(name.lower(), self.percentile) / limits_ms[name] for name in limits_ms
        }

    def excess(self, simulation: Simulation) -> float:
        """At most 1 if it keeps up and meets every target."""
        worst = max(self.ratios(simulation).values(), default=0.0)
        return worst if worst > 1 or simulation.sustained else math.inf  # which can take another run

    def passes_briefly(self, life_s: float, plan: Plan) -> bool:
        if not self._is_fixed:
            return self.excess(self._share(plan, life_s, self.rate, BRIEF_REQUESTS)) <= 1
        if not self.is_long_trace:
            return self.passes(life_s, plan)
        simulation = self._run(
            plan, self.rate, 0
        )  # requests may pile up in a burst, if they are still in time
        return max(self.ratios(simulation).values() or [self.excess(simulation)]) <= 1

    def passes(self, life_s: float, plan: Plan, rate: float | None = None) -> bool:
        return self.excess(self.steady(plan, life_s, rate or self.rate)) <= 1

    def full(self, plan: Plan, life_s: float, rate: float) -> Simulation:
        """Of the whole fleet."""
        return self._run(plan, rate, None if self._is_fixed else min(FULL_REQUESTS, _enough(rate, life_s)))

    def steady(self, plan: Plan, life_s: float, rate: float) -> Simulation:
        """The same run, unless that is too short to fill so large a fleet."""
        return (
            self._run(plan, rate, None) if self._is_fixed else self._share(plan, life_s, rate, FULL_REQUESTS)
        )

    def failure(self, plan: Plan, life_s: float, rate: float) -> Simulation | None:
        """The first run that misses, ending with just the one that `simulate` makes of the same flags."""
        if self.excess(steady := self.steady(plan, life_s, rate)) > 1:
            return steady
        # These may be too short to show whether it keeps up.
        others = (
            trial()
            for trial in (partial(self.full, plan, life_s, rate), partial(self._run, plan, rate, None))
        )
        return next((one for one in others if max(self.ratios(one).values(), default=0) > 1), None)

    @property
    def is_long_trace(self) -> bool:
        """Then a whole run is slow, and plans are compared on its busiest stretch."""
        return "trace" in self.given and len(self.traffic.requests) > BRIEF_REQUESTS

    @cached_property
    def busiest(self) -> Traffic:
        """Of a long trace, the stretch that brings the most tokens per second."""
        requests, last = self.traffic.requests, BUSIEST_REQUESTS - 1
        if not self.is_long_trace:
            return self.traffic
        tokens = list(accumulate(one.input_len + one.output_len for one in requests))
        start = min(
            range(len(requests) - last),
            key=lambda at: (
                (requests[at + last].arrival_s - requests[at].arrival_s) / (tokens[at + last] - tokens[at])
            ),
        )
        stretch = requests[start : start + BUSIEST_REQUESTS]
        shifted = (one._replace(arrival_s=one.arrival_s - stretch[0].arrival_s) for one in stretch)
        return replace(self.traffic, requests=tuple(shifted))

    def _share(self, plan: Plan, life_s: float, rate: float, most_requests: int) -> Simulation:
        """Some of a large fleet's workers, under their share. Fewer even out less, so they do no better."""
        least = 1 / min(plan.replicas, plan.prefill_replicas or plan.replicas)
        share = min(1.0, max(least, most_requests / _enough(rate, life_s)))
        share = math.ceil(share * plan.replicas - 1e-9) / plan.replicas
        part = replace(
            plan,
            replicas=round(share * plan.replicas),
            prefill_replicas=int(share * plan.prefill_replicas + 1e-9),
        )
        return self._run(part, share * rate, _enough(share * rate, life_s))

    def _run(self, plan: Plan, rate: float, requests: int | None) -> Simulation:
        """With so many drawn requests; or with None the traffic as given, and with 0 its busiest stretch."""
        requests = None if requests == DRAWN_REQUESTS else requests
        if (plan, rate, requests) not in self._runs:
            traffic = self.busiest if requests == 0 else self.traffic
            if requests or ("trace" not in self.given and rate != self.rate):
                traffic = read_traffic(
                    **{**self.given, "rate": rate, "requests": requests or len(traffic.requests)}
                )
            elif rate != self.rate:
                traffic = traffic.at_rate(rate)
            self._runs[plan, rate, requests] = run(plan, traffic)
        return self._runs[plan, rate, requests]


def _enough(rate: float, life_s: float) -> int:
    return max(DRAWN_REQUESTS, 500 * round(LIVES * rate * life_s / 500))
