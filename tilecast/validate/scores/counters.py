"""Predicted traffic, block counts and occupancy against hardware counters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from statistics import mean

from tilecast.grouping import grouped
from tilecast.hw_profiles import Gpu
from tilecast.model.estimate import Estimate
from tilecast.tables.read import Row
from tilecast.validate.measure.shapes import Sampler, distinct
from tilecast.validate.measure.trials import Trial

OCCUPANCY_ROUNDING = 0.001
NO_MAIN_LAUNCH = ("unfused", "naive")  # their passes are alike in length
READ_THROUGH_L1 = ("naive",)  # the model counts those hits as SRAM, and the counter does not


@dataclass(frozen=True)
class CounterScore:
    """Mean absolute errors of the bytes, and how often the main launch is predicted exactly, in per cent."""

    gpu: str
    impl: str
    rows: int
    hbm_read_error_pct: float
    l2_error_pct: float
    sram_error_pct: float | None
    blocks_right_pct: float | None
    occupancy_right_pct: float | None


def counter_trials(gpu: Gpu, seed: int, own: bool) -> list[Trial]:
    """FA2, and if `own` each of our kernels."""
    sample = Sampler(seed)
    draws: list[Callable[[], Trial]] = []
    draws += [partial(sample.prefill, impl) for impl in ("fa2", "naive", "tiled", "mma", "wgmma")]
    draws += [partial(sample.decode, impl) for impl in ("fa2", "split-kv", "unified-max")]
    draws += [partial(sample.gemm, impl, 8) for impl in ("gemv", "flat", "flat-double")]
    trials = [trial for draw in draws for trial in distinct(3, draw)]
    return [trial for trial in trials if trial.runs_on(gpu) and (own or not trial.is_own)]


def counter_scores(rows: Iterable[Row]) -> list[CounterScore]:
    predicted = ((row.predict(row.gpu), row) for row in rows if row.gpu)
    groups = grouped(predicted, lambda pair: (pair[0].gpu.name, pair[0].impl))
    return [_score(gpu, impl, pairs) for (gpu, impl), pairs in sorted(groups.items())]


def _score(gpu: str, impl: str, pairs: list[tuple[Estimate, Row]]) -> CounterScore:
    def errors(name: str) -> list[float]:
        counted = [(getattr(e.traffic, name), row.measured.get(name)) for e, row in pairs]
        return [100 * abs(predicted / measured - 1) for predicted, measured in counted if measured]

    launches = [(e.main, row.measured) for e, row in pairs if impl not in NO_MAIN_LAUNCH]
    blocks = [100.0 * (main.blocks == seen["blocks"]) for main, seen in launches]
    occupancies = [
        100.0 * (abs(main.occupancy.occupancy - seen["occupancy"]) < OCCUPANCY_ROUNDING)
        for main, seen in launches
    ]
    hbm, l2 = mean(errors("hbm_read_bytes")), mean(errors("l2_bytes"))
    sram = [] if impl in READ_THROUGH_L1 else errors("sram_bytes")
    rest = (mean(values) if values else None for values in (sram, blocks, occupancies))
    return CounterScore(gpu, impl, len(pairs), hbm, l2, *rest)
