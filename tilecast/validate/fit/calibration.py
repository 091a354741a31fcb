"""Fit one GPU's profile to its owner's timings, taking no more freedom than rows left out can justify."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean, quantiles

from tilecast.errors import InputError
from tilecast.grouping import grouped
from tilecast.hw_profiles import Accuracy, Gpu
from tilecast.hw_profiles.constants import HostCosts
from tilecast.hw_profiles.engine import ENGINES
from tilecast.model.estimate import Estimate
from tilecast.serving.generation import REQUESTS
from tilecast.tables.read import Row
from tilecast.validate.datasets.cases import REQUEST_TIMES, Elapsed, cases_of, request_time
from tilecast.validate.fit.solver import FOLDS, Case, Constant, Fit, Scored, fit, unfitted
from tilecast.validate.scores.accuracy import CARD_TO_CARD

WORTHWHILE = 0.9  # more constants must bring the held-out error under this share of what it was
MOST_KERNELS, MOST_STEPS = 400, 40  # so many timings settle the constants; the rest are only scored
UNEXPLAINED_PCT = 15
UNMOVED = 0.002  # a constant that changes by less stays out of the profile
STEP_RATES = ("hbm_efficiency", "sustained_efficiency")
RATES = (*STEP_RATES, "l2_efficiency", "llc_efficiency", "tensor_efficiency")


def timing_cases(rows: Sequence[Row], gpu: Gpu) -> list[Case]:
    """Every measured time in the rows, of a kernel, a step or a request, as a timing of `gpu`."""
    rows = [replace(row, gpu=gpu) for row in rows]
    cases = cases_of(rows) + [
        Case(gpu.name, *request_time(row, key), key, f"{row.line:09}", fitted=_steers(row, key))
        for row in rows
        for key in REQUEST_TIMES
        if key in row.measured
    ]
    if len(cases) < FOLDS:
        times = ", ".join(("time_us", *REQUEST_TIMES))
        raise InputError(f"a fit needs at least {FOLDS} timings, not {len(cases)}; give them as {times}")
    if len({case.fold for case in cases}) < FOLDS:  # too few layouts or models to leave out whole ones
        cases = [replace(case, fold=f"{index:09}") for index, case in enumerate(cases)]
    return cases


def _steers(row: Row, key: str) -> bool:
    """A closed loop's TTFT is mostly queueing, which no constant stands for."""
    queued = row.arguments.get("mode") == "serving" and row.arguments.get("batch", 1) > 1
    return not (key == "ttft_ms" and queued and row.measured.keys() & {"tpot_ms", "latency_s"})


def unexplained(scored: Sequence[Scored]) -> dict[str, float]:
    """The kinds of timing that are still far off, and the bias of each in per cent."""
    lines = grouped(scored, lambda row: row.case.label).items()
    return {
        label: mean(row.error_pct for row in rows)
        for label, rows in lines
        if error_pct(rows) > UNEXPLAINED_PCT
    }


def request_ranges(scored: Sequence[Scored]) -> dict[tuple[str, str, str], Accuracy]:
    """For each model and engine, where 80% of its requests' times fell around held-out predictions."""
    found = {}
    topics = grouped(scored, lambda row: (row.case.gpu, isinstance(row.result, Elapsed) and row.result.kind))
    for (gpu, kind), timed in topics.items():
        rows = [row for row in timed if row.case.fitted]
        if kind and len(rows) >= FOLDS:
            low, *_, high = quantiles([row.case.measured_us / row.held_out_us for row in rows], n=10)
            low, high = max(0.01, min(low, 1 - CARD_TO_CARD)), max(high, 1 + CARD_TO_CARD)
            found[REQUESTS, gpu, str(kind)] = Accuracy(
                evidence="measured", low=round(low, 3), high=round(high, 3)
            )
    return found


def error_pct(scored: Sequence[Scored]) -> float:
    return mean(abs(row.error_pct) for row in scored)


def calibration(cases: Sequence[Case], gpu: Gpu) -> Fit:
    """It has no values if no fit beat the profile as it was."""
    start = {gpu.name: gpu}
    best = Fit({}, start, unfitted(cases, start))
    of_kernels = mean(isinstance(row.result, Estimate) for row in best.scored) > 0.5
    shuffled, most = random.Random(0).sample(cases, len(cases)), MOST_KERNELS if of_kernels else MOST_STEPS
    sample, rest = shuffled[:most], shuffled[most:]
    for constants in _parameter_sets(gpu, of_kernels):
        result = fit(sample, start, {constant: constant.value(start) for constant in constants})
        scored = result.scored + unfitted(rest, result.gpus)
        new, old = ([row for row in rows if row.case.fitted] for rows in (scored, best.scored))
        if error_pct(new) < WORTHWHILE * error_pct(old):
            moved = {
                constant: value
                for constant, value in result.values.items()
                if not math.isclose(value, constant.value(start), rel_tol=UNMOVED)
            }
            best = Fit(moved, result.gpus, scored)
    return best


def _parameter_sets(gpu: Gpu, of_kernels: bool) -> tuple[list[Constant], list[Constant]]:
    """The constants to try: first few, then more."""
    own = [Constant((gpu.name,), "", key) for key in RATES]
    kernels = [
        Constant((gpu.name,), family, key)
        for family, constants in gpu.kernels.items()
        for key in constants.model_dump(exclude_unset=True)
    ]
    hosts = [Constant((gpu.name,), engine, cost) for engine in ENGINES for cost in HostCosts.model_fields]
    if of_kernels:
        return own, own + kernels + hosts
    # Whole steps can tell fixed costs, memory and arithmetic apart, but not one kernel's pipes.
    fixed_costs = [constant for constant in kernels if constant.name == "setup_us"] + hosts
    return fixed_costs, fixed_costs + [constant for constant in own if constant.name in STEP_RATES]
