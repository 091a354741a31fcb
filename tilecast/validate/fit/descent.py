"""Robust least squares on log errors, within the constants' bounds and pulled gently to their priors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import lsq_linear

from tilecast.grouping import grouped
from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.constants import POWER_ONLY
from tilecast.hw_profiles.engine import ENGINES
from tilecast.model.estimate import Estimate
from tilecast.model.llm.step import Step
from tilecast.model.predict import under_constants
from tilecast.validate.fit.case import Case, Scored, Timed, unfitted
from tilecast.validate.fit.constants import Constant, with_values

Floats = NDArray[np.float64]

NOISE = 0.03  # errors beyond this count linearly, so that an outlier cannot steer the fit
ANCHOR = 0.03  # doubling a constant costs as much as missing one row by this much
NUDGE = 1e-3
# The most rows of each line that each round looks at. Slopes are dear, and far from the end a few will do.
ROUNDS = (16,) * 6 + (64,) * 3 + (250,) * 2
# A replay is dear, and only a large nudge shows its trend through its jumps.
REPLAY_ROUNDS, REPLAY_NUDGE = (400,) * 4, 0.5
FIRST_REACH = 0.5  # of a constant's size: the most that a round may move it
REWEIGHINGS, HALVINGS = 6, 4


class Descent:
    """Fits the constants that some of `cases` depend on, to any selection of those cases."""

    def __init__(
        self, cases: Sequence[Case], gpus: Mapping[str, Gpu], priors: Mapping[Constant, float]
    ) -> None:
        self._gpus = {name: gpus[name] for name in {case.gpu for case in cases}}
        replayed = any(case.scope == "replay" for case in cases)
        self._rounds: tuple[int, ...] = REPLAY_ROUNDS if replayed else ROUNDS
        self._nudge = REPLAY_NUDGE if replayed else NUDGE
        scored = unfitted(cases, self._gpus)
        read = {(row.case.gpu, family) for row in scored for family in _families(row.result)}
        self.constants = [
            constant
            for constant in priors
            if read.intersection(constant.users)
            and (constant.table[0] == "kernels" or any(moved_by([constant], scored, self._gpus)))
        ]
        self._prior = np.array([priors[constant] for constant in self.constants])
        self._low, self._high = np.array([constant.bounds for constant in self.constants]).reshape(-1, 2).T
        self._scale = np.maximum(self._prior, [constant.prior for constant in self.constants])

    def solve(self, cases: Sequence[Case]) -> dict[Constant, float]:
        """It starts from the priors, and reads no timing but these."""
        values, moved = self._prior, np.zeros_like(self._prior)
        reach = np.full_like(values, FIRST_REACH)
        lines = grouped(cases, lambda case: (case.gpu, case.label)).values()
        for most in self._rounds if self.constants and cases else ():
            samples = [(line[:: -(-len(line) // most)], len(line)) for line in lines]
            sample = [case for part, _ in samples for case in part]
            stands_for = np.array([size / len(part) for part, size in samples for _ in part])
            room = reach * np.maximum(values, 0.2 * self._scale)
            errors, slopes = self._linearised(values, sample)
            step = self._step(values, errors, slopes, stands_for, room)
            if most == self._rounds[-1]:  # no later round would mend a leap across a kink
                step = self._improving(
                    values, step, self._loss(values, errors, stands_for), sample, stands_for
                )
            # A constant that turns back has overshot, as at a kink where another resource takes over.
            reach = np.where(step * moved < 0, reach / 2, np.minimum(1.3 * reach, 2 * FIRST_REACH))
            values, moved = np.clip(values + step, self._low, self._high), step
            if len(sample) == len(cases) and np.all(np.abs(step) < NUDGE * self._scale):
                break
        return self._named(values)

    def _improving(
        self, values: Floats, step: Floats, loss: float, cases: Sequence[Case], counts: Floats
    ) -> Floats:
        """The step, halved until it lowers the loss."""
        for _ in range(HALVINGS):
            tried = np.clip(values + step, self._low, self._high)
            scored = unfitted(cases, with_values(self._gpus, self._named(tried)))
            if self._loss(tried, _errors(scored), counts) < loss:
                return step
            step = step / 2
        return 0 * step

    def _loss(self, values: Floats, errors: Floats, counts: Floats) -> float:
        pulls = ANCHOR * (values - self._prior) / self._scale
        return float(counts @ np.hypot(NOISE, errors) + np.hypot(NOISE, pulls).sum())

    def _step(self, values: Floats, errors: Floats, slopes: Floats, counts: Floats, room: Floats) -> Floats:
        """The best move within `room` if the slopes held, by reweighting rows as their errors change."""
        errors = np.concatenate([errors, ANCHOR * (values - self._prior) / self._scale])
        slopes = np.vstack([slopes * self._scale, ANCHOR * np.eye(len(values))])
        counts, step = np.concatenate([counts, np.ones_like(values)]), np.zeros_like(values)
        least = np.maximum(self._low - values, -np.minimum(room, 0.6 * values + 0.1 * self._scale))
        bounds = least / self._scale - 1e-12, np.minimum(self._high - values, room) / self._scale
        for _ in range(REWEIGHINGS):
            weighted = slopes.T * (counts / np.hypot(1, (errors + slopes @ step) / NOISE))
            root = np.linalg.cholesky(weighted @ slopes)
            step = lsq_linear(root.T, np.linalg.solve(root, -weighted @ errors), bounds, method="bvls").x
        return np.asarray(step * self._scale)

    def _linearised(self, values: Floats, cases: Sequence[Case]) -> tuple[Floats, Floats]:
        """Each case's weighted log error, and its slope in each constant that it reads."""
        gpus = with_values(self._gpus, self._named(values))
        scored, rows_of = unfitted(cases, gpus), defaultdict(list)
        for row, (case, _, result) in enumerate(scored):
            for family in _families(result):
                rows_of[case.gpu, family].append(row)

        times, slopes = np.array([row.held_out_us for row in scored]), np.zeros((len(cases), len(values)))
        for column, constant in enumerate(self.constants):
            nudge = self._nudge * self._scale[column] * (-1 if values[column] == self._high[column] else 1)
            nudged = with_values(gpus, {constant: float(values[column] + nudge)})
            rows = sorted({row for user in constant.users for row in rows_of[user]})
            after = [_nudged_us(scored[row], constant, gpus, nudged) for row in rows]
            slopes[rows, column] = np.log(after / times[rows]) / nudge
        return _errors(scored), np.array([case.weight for case in cases])[:, None] * slopes

    def _named(self, values: Floats) -> dict[Constant, float]:
        return dict(zip(self.constants, map(float, values), strict=True))


def moved_by(
    constants: Sequence[Constant], scored: Sequence[Scored], gpus: Mapping[str, Gpu], share: float = 0.5
) -> Iterator[Case]:
    """The cases whose time changes if the constants fall to about this share of their values."""
    moved = with_values(
        gpus, {constant: share * constant.value(gpus) + 0.02 * (1 - share) for constant in constants}
    )
    for case, time_us, _ in scored:
        if moved[case.gpu] is not gpus[case.gpu] and case.predict(moved[case.gpu]).time_us != time_us:
            yield case


def _errors(scored: Sequence[Scored]) -> Floats:
    return np.array([case.weight * math.log(time_us / case.measured_us) for case, time_us, _ in scored])


def _families(result: Timed) -> set[str]:
    """Whose constants a timing steers: "" is the GPU. A request cannot tell one kernel from another."""
    if isinstance(result, Step):
        return {"", *ENGINES}.union(*(_families(op.estimate) for op in result.operations))
    if isinstance(result, Estimate):
        return {"", *(ENGINES if result.host_us else ()), *(timed.launch.family for timed in result.launches)}
    return {"", *ENGINES}


def _nudged_us(row: Scored, nudged: Constant, before: Mapping[str, Gpu], after: Mapping[str, Gpu]) -> float:
    """The case's time after a nudge, without scheduling it again where that can be helped."""
    case, time_us, result = row
    gpu = after[case.gpu]
    if nudged.name in POWER_ONLY and isinstance(result, Estimate | Step) and not result.throttle_us:
        return time_us
    if isinstance(result, Estimate) and result.gpu is before[case.gpu]:
        return under_constants(result, gpu).time_us
    if (
        isinstance(result, Step)
        and result.deployment.gpu is before[case.gpu]
        and nudged.table[0] == "kernels"
    ):
        calls = [(op.count, op.estimate) for op in result.operations if op.estimate.launches]
        return time_us + sum(n * (under_constants(call, gpu).time_us - call.time_us) for n, call in calls)
    return case.predict(gpu).time_us
