"""Score held-out predictions: errors beside two roofline baselines, and the ranges that users see."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from tilecast.grouping import grouped
from tilecast.hw_profiles import Accuracy
from tilecast.model.dtypes import peak_flops
from tilecast.model.estimate import Estimate
from tilecast.model.evidence import kind_of
from tilecast.model.llm.step import Step
from tilecast.model.schedules import OWN
from tilecast.model.workloads import Attention
from tilecast.validate.fit.descent import NOISE
from tilecast.validate.fit.solver import Scored, folds_of

LEAST_FOR_A_RANGE = 10  # timings; fewer are no evidence
LEAST_OF_A_HEAD_DIM = 3
CARD_TO_CARD = 0.015  # how far a second card moves a time, so no range is narrower


@dataclass(frozen=True)
class Score:
    """Mean absolute errors, in per cent, of one line of the accuracy table."""

    gpu: str
    label: str
    evidence: str
    rows: int
    error_pct: float
    bias_pct: float
    rated_roofline_pct: float | None
    fitted_roofline_pct: float | None


def scores(scored: Iterable[Scored]) -> list[Score]:
    lines = grouped(scored, lambda row: (row.case.evidence, row.case.gpu, row.case.label))
    table = []
    for (evidence, gpu, label), rows in sorted(lines.items()):
        errors = np.array([row.error_pct for row in rows])
        mean, bias = float(np.abs(errors).mean()), float(errors.mean())
        table.append(Score(gpu, label, evidence, len(rows), mean, bias, *_roofline_errors(rows)))
    return table


def coverage(scored: Sequence[Scored]) -> list[tuple[Scored, bool, float]]:
    """Whether each timing is inside a range that was drawn without its fold, and that range's width."""
    checked, folds = [], folds_of([row.case for row in scored])
    for fold in sorted(set(folds)):
        known = ranges(row for row, its in zip(scored, folds, strict=True) if its != fold)
        for row, its in zip(scored, folds, strict=True):
            if its == fold and (topics := _topics(row)) and (accuracy := known.get(topics[0])):
                inside = accuracy.low <= row.case.measured_us / row.held_out_us <= accuracy.high
                checked.append((row, inside, accuracy.high - accuracy.low))
    return checked


def ranges(scored: Iterable[Scored]) -> dict[tuple[str, str, str], Accuracy]:
    """By family, GPU and kind of workload: where 80% of timings fell around held-out predictions."""
    accuracies: dict[tuple[str, str, str], Accuracy] = {}
    for topics, rows in grouped(scored, _topics).items():
        own = [row for row in rows if row.case.evidence == "measured"]
        rows = own or [row for row in rows if row.case.fitted] or rows
        if topics and len(rows) >= LEAST_FOR_A_RANGE:
            low, high = np.quantile([row.case.measured_us / row.held_out_us for row in rows], [0.1, 0.9])
            accuracy = Accuracy(
                **_scope(rows),
                evidence="measured" if own else "published",
                low=round(min(float(low), 1 - CARD_TO_CARD), 3),
                high=round(max(float(high), 1 + CARD_TO_CARD), 3),
            )
            accuracies |= dict.fromkeys(topics, accuracy)
    return accuracies


def _scope(rows: Sequence[Scored]) -> dict[str, Any]:
    """The libraries and head dims that attention's timings ran."""
    results = (row.result for row in rows if isinstance(row.result, Estimate))
    calls = [(e.impl, e.workload.head_dim) for e in results if isinstance(e.workload, Attention)]
    head_dims = [
        dim for dim, count in Counter(dim for _, dim in calls).items() if count >= LEAST_OF_A_HEAD_DIM
    ]
    return {"impls": tuple(sorted({impl for impl, _ in calls})), "head_dims": tuple(sorted(head_dims))}


def _topics(row: Scored) -> tuple[tuple[str, str, str], ...]:
    """The families that a timing checks. Whole steps are all that checks the kernels never timed alone."""
    result, gpu = row.result, row.case.gpu
    if isinstance(result, Step) and result.impl == OWN:
        return ("own-preload", gpu, "16-bit"), ("own-layer", gpu, "elementwise")
    if isinstance(result, Step):
        return (("elementwise", gpu, "elementwise"),)
    if not isinstance(result, Estimate) or row.case.evidence == "extrapolated":
        return ()
    return ((result.main.launch.family, gpu, kind_of(result.workload, result.main.launch, result.choice)),)


def _roofline_errors(rows: Sequence[Scored]) -> tuple[float | None, float | None]:
    """The rated roofline's error, and that of one whose two efficiencies and fixed cost fit these rows."""
    estimates = [row.result for row in rows if isinstance(row.result, Estimate) and row.result.flops]
    if len(estimates) < max(len(rows), LEAST_FOR_A_RANGE):
        return None, None
    measured_us = np.array([row.case.measured_us for row in rows])
    compute_us = np.array([1e6 * e.flops / peak_flops(e.gpu, e.workload.dtype) for e in estimates])
    memory_us = np.array([1e6 * e.workload.min_bytes / e.gpu.hbm_bandwidth for e in estimates])

    def ratios(compute: float, memory: float, fixed_us: float) -> np.ndarray:
        return np.asarray((np.maximum(compute * compute_us, memory * memory_us) + fixed_us) / measured_us)

    best = least_squares(
        lambda x: np.log(ratios(*x)), [1.5, 1.2, 5], bounds=(0, np.inf), loss="soft_l1", f_scale=NOISE
    )
    rated, fitted = (100 * float(np.abs(ratios(*x) - 1).mean()) for x in ((1, 1, 0), best.x))
    return rated, fitted
