"""Are our kernels right? Each is held against the float64 reference on awkward shapes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilecast.grouping import grouped
from tilecast.validate.measure.card import Card
from tilecast.validate.measure.rope_trial import RopeTrial
from tilecast.validate.measure.stopwatch import Draw, Tensor
from tilecast.validate.measure.trials import AttentionTrial, Trial, decode, gemm, prefill

MOST_OVER_LIBRARY = 2.0
MOST_DISAGREEMENT = 0.01  # two right bf16 kernels differ by about 0.003
EXTREME_GAIN = 70  # with q and k each of one sign, scores at head_dim 128 are then about 500


@dataclass(frozen=True, kw_only=True)
class ExtremeTrial(AttentionTrial):
    """Every score is far outside the range in which exp is safe."""

    sign: int

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        q, k, v = super().inputs(draw)
        return EXTREME_GAIN * q.abs(), self.sign * k.abs(), v


@dataclass(frozen=True)
class Check:
    trial: Trial
    error: float
    library_error: float | None  # None where the library itself is the reference
    raised: str = ""

    @property
    def passed(self) -> bool:
        limit = MOST_DISAGREEMENT if self.library_error is None else MOST_OVER_LIBRARY * self.library_error
        return self.error <= limit  # never true of NaN


@dataclass(frozen=True)
class Verdict:
    """One kernel's checks, with its largest error against the reference and the library's on that shape."""

    impl: str
    shapes: int
    error: float | None
    library_error: float | None
    failure: str  # the first, or empty


def awkward_trials() -> Iterator[Trial]:
    """Lengths that are no multiple of a tile, and scores of +-500."""
    for impl in ("naive", "tiled", "mma", "wgmma"):
        yield prefill(impl, 2, (6, 2, 128), 333, causal=True)
        yield prefill(impl, 1, (3, 3, 64), 517)
        yield prefill(impl, 1, (4, 1, 64), 77, kv_len=901, causal=True)
        yield prefill(impl, 1, (2, 2, 128), 259, dtype="fp16")
    for impl in ("split-kv", "unified-max"):
        yield decode(impl, 3, (14, 2, 64), 1237)
        yield decode(impl, 2, (5, 5, 128), 67, splits=1)
        yield decode(impl, 1, (8, 1, 128), 4099, dtype="fp16")
        for sign in (1, -1):
            yield ExtremeTrial(**vars(decode(impl, 2, (8, 2, 128), 1500, splits=5)), sign=sign)
    for fused in (True, False):
        yield RopeTrial.of(decode("split-kv", 3, (8, 2, 128), 45), fused)
    for impl in ("gemv", "flat", "flat-double"):
        yield gemm(impl, 1, (1001, 2056))
        yield gemm(impl, 7, (333, 5000), dtype="fp16")


def check(card: Card, trial: Trial, exactly: bool) -> Check:
    """Against the reference if `exactly`, else against the library. A kernel that raises has failed."""
    try:
        return Check(trial, *card.errors(trial)) if exactly else Check(trial, card.disagreement(trial), None)
    except (RuntimeError, ValueError) as error:
        return Check(trial, math.nan, None, str(error).partition("\n")[0])


def verdicts(checks: Iterable[Check]) -> Iterator[Verdict]:
    for impl, its in grouped(checks, lambda one: one.trial.impl).items():
        pairs = [(one.error, one.library_error) for one in its if one.library_error is not None]
        finite = [pair for pair in pairs if all(map(math.isfinite, pair))]
        error, library_error = max(finite) if finite else (None, None)
        failures = (
            f"{one.raised or f'error {one.error:.2g}'} at {one.trial}" for one in its if not one.passed
        )
        yield Verdict(impl, len(its), error, library_error, next(failures, ""))
