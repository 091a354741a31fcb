"""A timing to fit, and what became of it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from tilecast.hw_profiles import Evidence, Gpu


class Timed(Protocol):
    @property
    def time_us(self) -> float: ...


@dataclass(frozen=True)
class Case:
    """One timing, and how to predict it."""

    gpu: str
    predict: Callable[[Gpu], Timed]
    measured_us: float
    label: str  # the line of the accuracy table that it counts towards
    fold: str  # cases with the same key, such as a head layout, leave the fit together
    evidence: Evidence = "measured"
    fitted: bool = True  # else it is only scored
    weight: float = 1.0
    # A simulated run is slow to predict, and jumps as requests change steps. It and a whole request in closed
    # form steer only the engines' host costs.
    scope: Literal["call", "replay", "request"] = "call"


class Scored(NamedTuple):
    case: Case
    held_out_us: float  # the prediction of a fit that left its fold out
    result: Timed

    @property
    def error_pct(self) -> float:
        return 100 * (self.held_out_us / self.case.measured_us - 1)


def unfitted(cases: Iterable[Case], gpus: Mapping[str, Gpu]) -> list[Scored]:
    """Each case as the GPUs predict it now."""
    results = ((case, case.predict(gpus[case.gpu])) for case in cases)
    return [Scored(case, result.time_us, result) for case, result in results]
