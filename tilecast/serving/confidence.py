"""How likely each GPU is to be the best, given the error that it does not share with its rivals."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from tilecast import hw_profiles
from tilecast.hw_profiles import Gpu

SPREADS_FILE = Path(hw_profiles.__file__).with_name("ranking.toml")
SURE = 0.8  # a lead that is less likely than this is too close to call
SAMPLES = 200
_QUANTILES = [math.log((k + 0.5) / (SAMPLES - k - 0.5)) for k in range(SAMPLES)]


def class_of(gpu: Gpu) -> str:
    """Its key in the file of spreads."""
    checks = (one for kinds in gpu.accuracy.values() for one in kinds.values())
    return "measured" if any(one.evidence == "measured" for one in checks) else "other"


def spread_of(gpu: Gpu) -> float:
    return _spreads()[class_of(gpu)]


@cache
def _spreads() -> Mapping[str, float]:
    return tomllib.loads(SPREADS_FILE.read_text("utf-8"))


def win_probabilities(merits: Sequence[float], spreads: Sequence[float]) -> list[float]:
    """The log of each true merit is logistic about the predicted one, and independent of the others."""
    gpus = list(zip(map(math.log, merits), spreads, strict=True))

    def beats_all(own: int, merit: float) -> float:
        rivals = gpus[:own] + gpus[own + 1 :]
        return math.prod(1 + math.tanh((merit - centre) / (2 * spread)) for centre, spread in rivals)

    weights = [
        sum(beats_all(own, centre + spread * quantile) for quantile in _QUANTILES)
        for own, (centre, spread) in enumerate(gpus)
    ]
    return [weight / sum(weights) for weight in weights]


def chance(probability: float) -> str:
    """The calibration cannot vouch for more than 99%."""
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"
