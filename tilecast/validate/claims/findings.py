"""Set each published claim beside our prediction and our measurement."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu, load_gpu
from tilecast.validate.claims.papers import Claim, Cost, Side, Topic, topics
from tilecast.validate.measure.trials import Trial

NOISE = 0.02
# The share of a published gain, on a log scale, from which it holds, and from which it is only smaller.
HOLDS, SMALLER = 0.75, 0.25

Readings = Mapping[str, Mapping[str, float]]  # by quantity, then by trial


class Ratio(NamedTuple):
    value: float
    costs: tuple[float, float] | None = None  # before and after


@dataclass(frozen=True)
class Finding:
    topic: Topic
    claim: Claim
    published: Ratio | None
    on_papers_gpu: Ratio | None
    on_other_gpus: Mapping[str, Ratio | None]
    predicted: Ratio | None  # on the GPU that was measured
    measured: Ratio | None

    @property
    def verdict(self) -> str:
        if not self.published or not self.measured:
            return ""
        if self.published.value == 1:
            return "holds" if self.measured.value >= 1 - NOISE else "fails"
        share = math.log(self.measured.value) / math.log(self.published.value)
        return "holds" if share >= HOLDS else "smaller" if share >= SMALLER else "fails"


def claim_trials(quantity: str) -> list[Trial]:
    """Every trial whose time, or whose HBM bytes, some claim needs."""
    needed: dict[Trial, None] = {}

    def note(work: Trial) -> float:
        needed[work] = None
        return 1.0

    for claim in (claim for topic in topics() for claim in topic.claims if claim.quantity == quantity):
        _ratio((claim.before, claim.after), note)
    return list(needed)


def findings(gpu: Gpu, readings: Readings) -> Iterator[Finding]:
    """`readings` were taken on `gpu`."""
    for topic in topics():
        for claim in topic.claims:
            ours, published = (claim.before, claim.after), claim.published
            yield Finding(
                topic,
                claim,
                _of(*published) if isinstance(published, tuple) else Ratio(published) if published else None,
                _predicted(ours, load_gpu(topic.gpu), claim.quantity),
                {name: _predicted(ours, load_gpu(name), claim.quantity) for name in topic.other_gpus},
                _predicted(ours, gpu, claim.quantity),
                _measured(ours, readings.get(claim.quantity, {})),
            )


def _predicted(sides: tuple[Side, Side], gpu: Gpu, quantity: str) -> Ratio | None:
    def cost(work: Trial) -> float:
        if quantity == "time_us":
            return work.predicted_us(gpu)
        traffic = work.predict(gpu).traffic
        return traffic.hbm_read_bytes + traffic.hbm_write_bytes  # as the counters count them

    try:
        return _ratio(sides, cost)
    except InputError:  # the kernel cannot launch on this GPU
        return None


def _measured(sides: tuple[Side, Side], readings: Mapping[str, float]) -> Ratio | None:
    try:
        return _ratio(sides, lambda work: readings[str(work)])
    except KeyError:
        return None


def _ratio(sides: tuple[Side, Side], cost: Cost) -> Ratio:
    return _of(*(cost(side) if isinstance(side, Trial) else side(cost) for side in sides))


def _of(before: float, after: float) -> Ratio:
    return Ratio(before / after, (before, after))
