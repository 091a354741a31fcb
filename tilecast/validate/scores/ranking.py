"""Is the split count or the tile that the model ranks first as fast as the fastest measured?"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean

from tilecast.hw_profiles import Gpu
from tilecast.model.schedules.own.tiles import choices
from tilecast.tables.read import Row
from tilecast.validate.measure.shapes import Sampler, distinct, shape_of
from tilecast.validate.measure.trials import Trial

DECODE_SHAPES, PREFILL_SHAPES = 12, 8
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
FEWEST_KEYS_A_SPLIT = 64
MOST_WAVES = 8  # more splits than fill these can only lose


@dataclass(frozen=True)
class Ranking:
    """How much slower than the fastest measured the model's first choice was, in per cent."""

    gpu: str
    impl: str
    choice: str  # splits or tiles
    shapes: int
    candidates: int
    mean_loss_pct: float
    worst_loss_pct: float
    blind_loss_pct: float  # of a candidate picked at random, for scale


def sweep_trials(gpu: Gpu, seed: int) -> Iterator[Trial]:
    sample = Sampler(seed)
    for decode in distinct(DECODE_SHAPES, partial(sample.decode, "split-kv")):
        most_by_blocks = MOST_WAVES * gpu.sms / (decode.batch * decode.kv_heads)
        most = max(2, min(decode.kv_len / FEWEST_KEYS_A_SPLIT, most_by_blocks))
        counts = {decode.predict(gpu).main.launch.splits, *(count for count in SPLITS if count <= most)}
        yield from (replace(decode, splits=count) for count in sorted(counts))
    for impl in ("mma", "wgmma"):
        for prefill in distinct(PREFILL_SHAPES, partial(sample.prefill, impl)):
            for tiles in choices(impl, prefill.head_dim) if prefill.runs_on(gpu) else ():
                yield replace(prefill, block_m=tiles.block_m, block_n=tiles.block_n)


def rankings(rows: Iterable[Row]) -> list[Ranking]:
    sweeps: dict[tuple[str, str, str], dict[object, list[tuple[float, float]]]] = defaultdict(dict)
    for row in rows:
        if row.gpu:
            key = row.gpu.name, row.arguments["impl"], "splits" if "splits" in row.arguments else "tiles"
            times = row.predict(row.gpu).time_us, row.measured["time_us"]
            sweeps[key].setdefault(shape_of(row.arguments), []).append(times)

    lines = []
    for key, shapes in sorted(sweeps.items()):
        losses = [losses_pct(candidates) for candidates in shapes.values()]
        first = [ranked[0] for ranked in losses]
        blind = mean(map(mean, losses))
        lines.append(Ranking(*key, len(shapes), sum(map(len, losses)), mean(first), max(first), blind))
    return lines


def losses_pct(candidates: list[tuple[float, float]]) -> list[float]:
    """From predicted and measured times, what each candidate loses to the fastest, in the model's order."""
    fastest_us = min(measured for _, measured in candidates)
    ranked = sorted(candidates, key=lambda times: times[0])  # a tie must not be settled by the measurement
    return [100 * (measured / fastest_us - 1) for _, measured in ranked]
