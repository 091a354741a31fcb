"""What a simulated run gives: every request's times, and the figures that sum them up."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from statistics import fmean

from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.footprint import Memory
from tilecast.model.result import Result
from tilecast.model.timing.power import idle_watts
from tilecast.serving.simulation.batch import Served
from tilecast.serving.simulation.log import Sample
from tilecast.serving.simulation.plan import Plan
from tilecast.serving.simulation.stability import is_settled, is_sustained
from tilecast.serving.simulation.traffic import Traffic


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
        return is_settled(self.served)

    @cached_property
    def sustained(self) -> bool:
        from tilecast.serving.simulation.cluster import run

        return is_sustained(self.served, self.traffic, lambda traffic: run(self.plan, traffic).served)
