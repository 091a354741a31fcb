"""One forward step: each of its calls costed by the one timing core, and then added up."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from operator import attrgetter

from tilecast.hw_profiles import Engine, Evidence, Gpu
from tilecast.model.estimate import Estimate
from tilecast.model.evidence import WEAKEST_FIRST
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.footprint import Memory
from tilecast.model.llm.forward import forward_calls
from tilecast.model.llm.operations import Group, Part, count_tokens
from tilecast.model.predict import predict
from tilecast.model.resources import Bound, Busy, Traffic
from tilecast.model.result import Result
from tilecast.model.schedules import OWN, require_attention_impl
from tilecast.model.schedules.choice import LIBRARY_DEFAULTS, KernelChoice
from tilecast.model.timing.power import Load, Sustainable, may_throttle, throttle_us
from tilecast.model.workloads import Attention, Collective, Elementwise, Experts, Gemm, Workload

EVIDENCE_SHARE = 0.1  # of the time, from which an operation's evidence counts
CORRELATION = 0.25  # of measured operations' errors: the range then holds about 80% of the recorded steps
ENGINE_ALL_REDUCE = KernelChoice("vllm")


@dataclass(frozen=True, slots=True)
class Operation:
    """All the calls of one name and shape. The operations' times add up to their step's."""

    name: str
    group: Group
    count: int
    estimate: Estimate  # of one call
    time_us: float  # of all, with their share of what the power limit adds


@dataclass(frozen=True)
class Step(Result, Sustainable):
    """One forward step. FLOPs, traffic and energy are one GPU's, summed over a pipeline's stages."""

    deployment: Deployment
    parts: tuple[Part, ...]
    _calls: tuple[
        tuple[str, Group, int, Estimate, float, Load], ...
    ]  # each an Operation and its load, unthrottled
    time_us: float
    throttle_us: float  # of time_us, what the power limit adds

    @cached_property
    def operations(self) -> tuple[Operation, ...]:
        slowdown = self.time_us / (self.time_us - self.throttle_us)
        return tuple(Operation(*call[:4], call[4] * slowdown) for call in self._calls)

    @property
    def phase(self) -> str:
        return self.parts[0].phase

    @property
    def batch(self) -> int:
        return sum(part.batch for part in self.parts)

    @property
    def context(self) -> int:
        return self.parts[0].kv_len

    @property
    def tokens_per_s(self) -> float:
        return 1e6 * count_tokens(self.parts) / self.time_us

    @property
    def low_us(self) -> float:
        """With `high_us`, an 80% range."""
        return range_of(self.operations)[0]

    @property
    def high_us(self) -> float:
        return range_of(self.operations)[1]

    @property
    def ideal_us(self) -> float:
        """The matrix products, experts and attention, each at the rated peaks."""
        return sum(op.count * op.estimate.ideal_us for op in self._useful)

    @property
    def flops(self) -> float:
        return sum(op.count * op.estimate.flops for op in self._useful)

    @property
    def tflops(self) -> float:
        return self.flops / self.time_us / 1e6

    @cached_property
    def _loaded(self) -> tuple[Gpu, Load]:
        return self.deployment.gpu, _load_of(self._calls)

    @property
    def traffic(self) -> Traffic:
        return Traffic.total(Traffic(*(op.count * n for n in op.estimate.traffic)) for op in self.operations)

    @property
    def busy_us(self) -> Busy:
        return Busy.total(Busy(*(op.count * us for us in op.estimate.busy_us)) for op in self.operations)

    @property
    def bound(self) -> Bound:
        """What limits the operations that hold the most time."""
        held: dict[Bound, float] = {}
        for op in self.operations:
            held[op.estimate.bound] = held.get(op.estimate.bound, 0) + op.time_us
        return max(held, key=held.__getitem__)

    @property
    def evidence(self) -> Evidence:
        return weakest_of(self.operations)[0]

    @property
    def weakest(self) -> tuple[str, ...]:
        """The operations that set `evidence`."""
        return weakest_of(self.operations)[1]

    @property
    def impl(self) -> str:
        """Attention's."""
        attending = (op for op in self.operations if isinstance(op.estimate.workload, Attention))
        return next((op.estimate.impl for op in attending), "")

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.deployment, self.batch, self.context)

    @property
    def fits(self) -> bool:
        return self.memory.fits

    @property
    def _useful(self) -> Iterable[Operation]:
        return (op for op in self.operations if op.group in ("attention", "matmul", "experts"))


def time_step(deployment: Deployment, *parts: Part, in_a_row: float = 1) -> Step:
    """One of `in_a_row` like steps: the power limit acts on the whole stretch."""
    gpu = deployment.gpu
    estimate_of = estimator(gpu, deployment.impl, deployment.engine)
    counts: dict[tuple[str, Group, Workload, bool, bool], int] = defaultdict(int)
    for times, its_calls in forward_calls(deployment, parts):
        for name, group, work, repeats, stand_in, hidden in its_calls:
            counts[name, group, work, stand_in, hidden] += times * repeats
    calls, free_us = [], 0.0
    for (name, group, work, stand_in, hidden), count in counts.items():
        estimate = estimate_of(work, group == "elementwise", stand_in)
        time_us = count * (estimate.busy_us.hbm if hidden else estimate.time_us - estimate.throttle_us)
        calls.append((name, group, count, estimate, time_us, added_load(estimate, hidden)))
        free_us += time_us
    throttle = throttle_us(gpu, _load_of(calls), in_a_row) if may_throttle(gpu, in_a_row * free_us) else 0.0
    return Step(deployment, parts, tuple(calls), free_us + throttle, throttle)


def added_load(estimate: Estimate, hidden: bool) -> Load:
    """What a call adds to its step."""
    return estimate.load._replace(time_us=estimate.busy_us.hbm, clocked_us=0.0) if hidden else estimate.load


def _load_of(calls: Iterable[tuple[str, Group, int, Estimate, float, Load]]) -> Load:
    return Load.total([(count, load) for _, _, count, _, _, load in calls])


@lru_cache(maxsize=8)
def estimator(gpu: Gpu, impl: str | None, engine: Engine | None) -> Callable[..., Estimate]:
    choices = _choices(impl, engine)

    @lru_cache(maxsize=1024)  # steps share most of their calls
    def estimate_of(work: Workload, just_written: bool, stand_in: bool) -> Estimate:
        choice = choices.get(type(work), LIBRARY_DEFAULTS)
        if stand_in:
            choice = choice if isinstance(work, Experts) else LIBRARY_DEFAULTS
            return replace(predict(work, gpu, choice, just_written), stand_in=True)
        return predict(work, gpu, choice, just_written)

    return estimate_of


def _choices(impl: str | None, engine: Engine | None) -> dict[type, KernelChoice]:
    if impl == OWN:
        return dict.fromkeys((Attention, Gemm, Elementwise), KernelChoice(OWN))
    if impl:  # some models' layers never reach a kernel that would refuse it
        require_attention_impl(impl)
    products = KernelChoice(None, engine, in_model_graph=True)
    return {
        Attention: KernelChoice(impl, engine, in_model_graph=True),
        Gemm: products if engine else LIBRARY_DEFAULTS,
        Experts: products,
        Collective: ENGINE_ALL_REDUCE,
    }


def range_of(operations: Sequence[Operation]) -> tuple[float, float]:
    """An 80% range for the sum of their times.

    Measured operations err mostly in their own ways. The others rest on the same guesses, so they err as one.
    """

    def margin_us(end_us: Callable[[Estimate], float]) -> float:
        margins: dict[bool, list[float]] = {True: [], False: []}
        for op in operations:
            margin = op.time_us * abs(end_us(op.estimate) / op.estimate.time_us - 1)
            margins[op.estimate.evidence == "measured"].append(margin)
        apart, together = math.hypot(*margins[True]), sum(margins[True])
        return math.sqrt((1 - CORRELATION) * apart**2 + CORRELATION * together**2 + sum(margins[False]) ** 2)

    time_us = sum(op.time_us for op in operations)
    return time_us - margin_us(attrgetter("low_us")), time_us + margin_us(attrgetter("high_us"))


def weakest_of(operations: Iterable[Operation]) -> tuple[Evidence, tuple[str, ...]]:
    """The weakest evidence among the operations that hold a tenth of the time, and their names."""
    times: dict[tuple[str, Evidence], float] = {}
    for op in operations:
        times[op.name, op.estimate.evidence] = times.get((op.name, op.estimate.evidence), 0) + op.time_us
    least_us = min(EVIDENCE_SHARE * sum(times.values()), max(times.values()))
    large = [key for key, time_us in times.items() if time_us >= least_us]
    weakest = min((evidence for _, evidence in large), key=WEAKEST_FIRST.index)
    return weakest, tuple(name for name, evidence in large if evidence == weakest)
