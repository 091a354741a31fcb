"""How a router spreads tokens over experts: how many it touches, and how many tiles of rows they fill."""

import math
import re
from collections.abc import Callable
from functools import lru_cache

from tilecast.errors import unknown
from tilecast.model.launch import ceil_div, larger, smaller

ROUTINGS = ("uniform", "random", "balanced", "power_law_1.01")
_POWER_LAW = re.compile(r"power_law_(\d(\.\d+)?)")


@lru_cache(maxsize=64)
def parse_routing(text: str) -> str:
    """`uniform` (also `random`), `balanced`, or `power_law_` and an exponent."""
    name = str(text).strip().lower().replace("-", "_")
    name = {"random": "uniform", "power_law": "power_law_1.01"}.get(name, name)
    if name not in ROUTINGS and not _POWER_LAW.fullmatch(name):
        raise unknown("`routing`", str(text), ROUTINGS)
    return name


@lru_cache(maxsize=1024)
def row_tiles(routing: str, tokens: int, experts: int, topk: int, block_m: int) -> float:
    """Expected tiles of `block_m` rows over all experts. With `block_m` = `tokens`, the experts touched."""
    rows = tokens * topk
    if routing == "balanced":
        each, fuller = divmod(rows, experts)
        return fuller * ceil_div(each + 1, block_m) + (experts - fuller) * ceil_div(each, block_m)
    above = (
        _binomial(tokens, topk / experts)
        if routing == "uniform"
        else _power_law(tokens, rows / experts, float(routing.removeprefix("power_law_")))
    )
    if rows > 4 * experts * block_m:  # each expert's last tile is half empty
        return rows / block_m + experts * above(0) * (block_m - 1) / (2 * block_m)
    tiles = 0.0
    for filled in range(0, tokens, block_m):
        tiles += experts * (share := above(filled))
        if share < 1e-3:
            break
    return max(tiles, rows / min(tokens, block_m))


def busiest_share(routing: str, total: float, gpus: int, most: float = math.inf) -> float:
    """How many of `total` rows or experts the busiest of some GPUs can expect, if each can hold `most`."""
    if gpus == 1:
        return larger(1.0, smaller(most, total))
    mean = total / gpus
    variance = 0.0 if routing == "balanced" else mean * max(0.0, 1 - mean / most) * (1 - 1 / gpus)
    # The largest of n normal draws lies about sqrt(ln n) deviations out, for as many GPUs as share a layer.
    return max(1.0, min(most, total, mean + math.sqrt(variance * math.log(gpus))))


def _binomial(tokens: int, chance: float) -> Callable[[int], float]:
    """The share of experts with more than so many rows, when each token picks its own at random."""
    mean, spread = tokens * chance, math.sqrt(2 * tokens * chance * (1 - chance)) or 1e-9
    return lambda rows: math.erfc((rows + 0.5 - mean) / spread) / 2 if rows else 1 - (1 - chance) ** tokens


def _power_law(tokens: int, mean_rows: float, exponent: float) -> Callable[[int], float]:
    """The same when an expert's load has the density x^-exponent, over the range that aiconfigurator uses."""
    span = max(0.8 * tokens, 1.5) if mean_rows > 1 else 200.0

    def integral(power: float, start: float = 1.0) -> float:
        rise = power + 1
        return (math.pow(span, rise) - math.pow(start, rise)) / rise if rise else math.log(span / start)

    total = integral(-exponent)
    lightest = mean_rows * total / integral(1 - exponent)  # rows of an expert at x = 1

    def above(rows: int) -> float:
        start = min(span, max(1.0, (rows + 1) / lightest))
        # An expert that is due a fraction of a row gets one with that chance.
        lucky = 0.0 if rows else lightest * (integral(1 - exponent) - integral(1 - exponent, start))
        return (integral(-exponent, start) + lucky) / total

    return above
