"""A profile's operations beside their predictions: where the time went, and how much of it could be won."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from tilecast.errors import InputError
from tilecast.explain.verdicts import cause
from tilecast.hw_profiles import Gpu
from tilecast.model.estimate import Estimate
from tilecast.model.predict import predict
from tilecast.model.resources import RESOURCES
from tilecast.model.result import Result
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.timing.power import Load, throttle_us
from tilecast.model.workloads import Attention, Elementwise, Workload
from tilecast.readable import duration

UNEXPECTED = 1.25  # times the prediction, from which a row's cause says that it is slower
NOTICEABLE_US = 3.0  # per call; the profiler itself adds about a microsecond to a kernel


class Work(NamedTuple):
    """What an operation's name and shapes say that it does."""

    shape: str = ""
    workload: Workload | None = None
    impl: str | None = None
    remark: str = ""  # why it is slow, or why it has no prediction
    stand_in: bool = False  # the workload only resembles what ran
    # Where the kernel that ran is not modelled, the change that would make it one that is.
    instead: str | None = None


class Measured(NamedTuple):
    """All the calls of one operation and shape."""

    op: str
    kernel: str  # the one that took longest
    work: Work
    calls: int
    time_us: float


@dataclass(frozen=True)
class Finding:
    """One row of a diagnosis. Its times are those of all its calls."""

    measured: Measured
    gpu: Gpu | None
    estimate: Estimate | None  # of one call
    slowdown: float  # by the power limit
    traced: bool  # the profile was taken on this GPU

    @property
    def modelled_us(self) -> float | None:
        one = self.estimate
        return self.measured.calls * (one.time_us - one.throttle_us) * self.slowdown if one else None

    @property
    def time_us(self) -> float | None:
        return self.modelled_us if self.measured.work.instead is None else None

    @property
    def measured_time_us(self) -> float | None:
        return self.measured.time_us if self.traced else None

    @property
    def ideal_us(self) -> float | None:
        return self.measured.calls * self.estimate.ideal_us if self.estimate else None

    @property
    def headroom_us(self) -> float | None:
        spent = self.measured.time_us if self.traced else self.time_us
        return None if spent is None or self.ideal_us is None else max(0.0, spent - self.ideal_us)

    @property
    def error_pct(self) -> float | None:
        predicted, measured = self.time_us, self.measured_time_us
        return 100 * (predicted / measured - 1) if predicted and measured else None

    @property
    def prediction(self) -> Estimate | None:
        return self.estimate if self.time_us else None

    @property
    def cause(self) -> str:
        work, spent = self.measured.work, self.measured_time_us or 0
        if not (self.estimate and (modelled := self.modelled_us)):
            if not work.workload:
                return work.remark
            return "no kernel for it is modelled on this GPU" if self.gpu else "the GPU is unknown"
        if work.instead is not None:
            return work.remark + f"; {work.instead} it would take {duration(modelled)}" * bool(work.instead)
        # A stand-in's stalls are another kernel's, so only its bound is worth saying.
        limit = f"bound by {RESOURCES[self.estimate.bound]}" if work.stand_in else cause(self.estimate)
        why = "; ".join(filter(None, (limit, work.remark)))
        if spent > max(UNEXPECTED * modelled, modelled + NOTICEABLE_US * self.measured.calls):
            return f"{why}; but it took {spent / modelled:.1f} times the prediction"
        return why


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    """Where a profile's GPU time went. Times add up over its streams and GPUs."""

    operations: tuple[Measured, ...]
    gpu: Gpu | None  # None if the trace's is unknown
    on: tuple[Gpu, ...]
    gpu_count: int
    busy_us: float  # for which a GPU ran anything
    idle_us: float  # for which it ran nothing, between its first kernel and its last
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __repr__(self) -> str:
        spent, idle = duration(self.measured_time_us), duration(self.idle_us)
        return f"<Diagnosis: {spent} in {len(self.operations):,} operations and shapes, and {idle} idle>"

    @property
    def measured_time_us(self) -> float:
        return sum(one.time_us for one in self.operations)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The flat rows that `--format csv` writes: the trace's, and then those of each GPU in `on`."""
        from tilecast.explain.results import FINDING, read

        return [read(FINDING, one) for findings in (self.findings, *self.elsewhere) for one in findings]

    def to_dict(self) -> dict[str, Any]:
        """The first of `rows`."""
        return self.rows[0]

    @cached_property
    def findings(self) -> list[Finding]:
        """By the time that could be won. Those with no ideal come last, the longest first."""
        return sorted(
            self._found(self.operations, self.gpu, traced=True),
            key=lambda one: (one.headroom_us is None, -(one.headroom_us or 0), -one.measured.time_us),
        )

    @cached_property
    def elsewhere(self) -> list[list[Finding]]:
        """The same rows in the same order, for each GPU in `on`."""
        operations = [one.measured for one in self.findings]
        return [self._found(operations, gpu, traced=False) for gpu in self.on]

    def _found(self, operations: Sequence[Measured], gpu: Gpu | None, traced: bool) -> list[Finding]:
        estimates = [_estimate(one.work, gpu, traced) if gpu else None for one in operations]
        pairs = list(zip(operations, estimates, strict=True))
        slowdown = self._slowdown(pairs, gpu) if gpu else 1.0
        return [Finding(one, gpu, estimate, slowdown, traced) for one, estimate in pairs]

    def _slowdown(self, pairs: Iterable[tuple[Measured, Estimate | None]], gpu: Gpu) -> float:
        """The power limit is a whole GPU's, so idle time and light kernels make room for heavy ones."""
        calls, free_us, other_us = [], 0.0, self.idle_us
        for one, estimate in pairs:
            if estimate and one.work.instead is None:
                calls.append((one.calls / self.gpu_count, estimate.load))
                free_us += one.calls * (estimate.time_us - estimate.throttle_us)
            else:
                other_us += one.time_us
        load = Load.total([*calls, (1 / self.gpu_count, Load(other_us))])
        added_us = self.gpu_count * throttle_us(gpu, load)
        return 1 + added_us / (free_us + other_us)


def _estimate(work: Work, gpu: Gpu, traced: bool) -> Estimate | None:
    """Another GPU runs attention with its own default library. A small pass finds its input in L2."""
    if work.workload is None:
        return None
    impl = work.impl if traced or not isinstance(work.workload, Attention) else None
    try:
        estimate = predict(work.workload, gpu, KernelChoice(impl), isinstance(work.workload, Elementwise))
    except InputError:
        return None
    return replace(estimate, stand_in=work.stand_in)
