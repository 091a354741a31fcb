"""What a simulated run gives: every request's times, and the figures that sum them up."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import sqrt
from statistics import fmean, median

from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.footprint import Memory
from tilecast.model.result import Result
from tilecast.model.timing.power import idle_watts
from tilecast.serving.simulation.batch import Served
from tilecast.serving.simulation.log import Sample
from tilecast.serving.simulation.plan import Plan
from tilecast.serving.simulation.traffic import Traffic

# A load is not sustained if waits grow by this share of the time that passes, or this share goes unserved.
GROWING_WAIT, UNSERVED = 0.03, 0.05
FEWEST_JUDGED = 20  # requests


class Spread:
    """Times in milliseconds, each with how often it came."""

    def __init__(self, counted: list[tuple[float, int]]) -> None:
        self.values = [value for value, _ in counted]
        self.ranks = list(accumulate(count for _, count in counted))
        self.mean = sum(value * count for value, count in counted) / self.ranks[-1] if counted else 0.0

    def percentile(self, percent: float) -> float:
        """Between the two nearest ranks, as NumPy's and the engines' benchmarks' is."""
        if not self.values:
            return 0.0
        rank, above = divmod((self.ranks[-1] - 1) * percent / 100, 1)
        low, high = (self.values[bisect_right(self.ranks, at)] for at in (rank, rank + (above > 0)))
        return low + above * (high - low)


def _figure(name: str, percent: float | None = None) -> property:
    return property(lambda run: run.percentile(name, percent) if percent else run.spreads[name].mean)


@dataclass(frozen=True)
class Simulation(Result):
    """Some traffic, served by a plan. Totals are those of the whole fleet."""

    plan: Plan
    traffic: Traffic
    served: tuple[Served, ...]  # in the order of arrival
    _gaps: tuple[tuple[int, int], ...]
    samples: tuple[Sample, ...]
    _work_joules: float

    ttft_ms, ttft_p50_ms, ttft_p99_ms = _figure("ttft"), _figure("ttft", 50), _figure("ttft", 99)
    tpot_ms, tpot_p50_ms, tpot_p99_ms = _figure("tpot"), _figure("tpot", 50), _figure("tpot", 99)
    itl_ms, itl_p50_ms, itl_p99_ms = _figure("itl"), _figure("itl", 50), _figure("itl", 99)

    def percentile(self, name: str, percent: float) -> float:
        """Of "ttft", "tpot" or "itl", in milliseconds. The last two are 0 with no second token."""
        return self.spreads[name].percentile(percent)

    @cached_property
    def spreads(self) -> dict[str, Spread]:
        tpots = (tpot_ms for one in self.served if (tpot_ms := one.tpot_ms) is not None)
        return {
            "ttft": Spread(sorted(Counter(one.ttft_ms for one in self.served).items())),
            "tpot": Spread(sorted(Counter(tpots).items())),
            "itl": Spread([(gap_us / 1e3, count) for gap_us, count in self._gaps]),
        }

    @property
    def deployment(self) -> Deployment:
        return self.plan.deployment

    @property
    def chunk_size(self) -> int:
        return self.plan.chunk_size or self.deployment.budget.chunk_size

    @property
    def max_seqs(self) -> int:
        return self.plan.max_seqs or self.deployment.budget.max_seqs

    @property
    def replicas(self) -> int:
        return self.plan.replicas

    @property
    def prefill_replicas(self) -> int:
        return self.plan.prefill_replicas

    @property
    def memory(self) -> Memory:
        """With the longest request alone."""
        return Memory(self.deployment, 1, self.traffic.longest)

    @property
    def requests(self) -> int:
        return len(self.served)

    @cached_property
    def duration_s(self) -> float:
        return max(one.last_s for one in self.served)

    @property
    def requests_per_s(self) -> float:
        return self.requests / self.duration_s

    @property
    def tokens_per_s(self) -> float:
        """Output tokens."""
        return sum(one.request.output_len for one in self.served) / self.duration_s

    @property
    def tokens_per_s_per_gpu(self) -> float:
        return self.tokens_per_s / self.plan.gpus

    @property
    def latency_s(self) -> float:
        return fmean(one.latency_s for one in self.served)

    @property
    def preemptions(self) -> int:
        return sum(one.preemptions for one in self.served)

    @property
    def prefix_hit_rate(self) -> float:
        """The share of prompt tokens that were found in the cache."""
        return sum(one.cached_tokens for one in self.served) / sum(o.request.input_len for o in self.served)

    @property
    def ttft_queue_ms(self) -> float:
        return 1e3 * fmean(one.queue_s for one in self.served)

    @property
    def ttft_gpu_ms(self) -> float:
        return 1e3 * fmean(one.gpu_s for one in self.served)

    @property
    def ttft_transfer_ms(self) -> float:
        return 1e3 * fmean(one.transfer_s for one in self.served)

    @property
    def ttft_host_ms(self) -> float:
        return max(0.0, self.ttft_ms - self.ttft_queue_ms - self.ttft_gpu_ms - self.ttft_transfer_ms)

    @property
    def joules(self) -> float:
        return self._work_joules + self.plan.gpus * idle_watts(self.deployment.gpu) * self.duration_s

    @property
    def joules_per_token(self) -> float:
        return self.joules / (self.tokens_per_s * self.duration_s)

    @property
    def settled(self) -> bool:
        """Whether arrivals went on for long enough to fill the server: twice a request's time in it."""
        return self.served[-1].arrival_s >= 2 * fmean(one.last_s - one.first_s for one in self.served)

    @cached_property
    def sustained(self) -> bool:
        """False if requests pile up for as long as they arrive. A closed loop cannot do that."""
        if not self.traffic.rate or self.requests < FEWEST_JUDGED:
            return True
        quarter, span_s = self.requests // 4, self.served[-1].arrival_s
        early_s, middle_s, late_s = (
            median(one.queue_s + one.transfer_s for one in self.served[start : start + quarter])
            for start in (0, 3 * quarter // 2, 3 * quarter)
        )
        service_s = fmean(one.gpu_s for one in self.served)
        if early_s <= middle_s < late_s and late_s - early_s > max(GROWING_WAIT * span_s, 4 * service_s):
            return False
        # A batch can swell for a long time before any request has to wait.
        arrived = sum(one.arrival_s > span_s / 2 for one in self.served)
        ended = sum(span_s / 2 < one.last_s <= span_s for one in self.served)
        in_flight = sum(one.last_s > span_s for one in self.served)
        return not (self.settled and arrived - ended > max(UNSERVED * arrived, 4 * sqrt(in_flight)))
