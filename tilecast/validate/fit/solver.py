"""Fit constants to timings, within their physical bounds, and predict each timing from the others."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from tilecast.grouping import grouped
from tilecast.hw_profiles import Evidence, Gpu, KernelConstants, Measured
from tilecast.hw_profiles.constants import HostCosts, Table
from tilecast.hw_profiles.engine import ENGINES, builtin_engine

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]

FOLDS = 5
NOISE = 0.03  # errors beyond this count linearly, so that an outlier cannot steer the fit
ANCHOR = 0.03  # doubling a constant costs as much as missing one row by this much
NUDGE = 1e-3
MOST_DESCENTS, WORTH_ANOTHER_DESCENT = 8, 0.005
SCHEMAS: dict[str, type[Table]] = {"measured": Measured, "kernels": KernelConstants, "host": HostCosts}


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


class Scored(NamedTuple):
    case: Case
    held_out_us: float  # the prediction of a fit that left its fold out
    result: Timed

    @property
    def error_pct(self) -> float:
        return 100 * (self.held_out_us / self.case.measured_us - 1)


class Constant(NamedTuple):
    """One number to fit, shared by `gpus`: a kernel family's, an engine's, or else the GPU's own."""

    gpus: tuple[str, ...]
    family: str
    name: str

    @property
    def table(self) -> tuple[str, ...]:
        """Where a GPU's file keeps it."""
        if not self.family:
            return ("measured",)
        return "host" if self.family in ENGINES else "kernels", self.family

    def value(self, gpus: Mapping[str, Gpu]) -> float:
        gpu = gpus[self.gpus[0]]
        if self.family in ENGINES:
            return builtin_engine(self.family).host_us(gpu, self.name)
        return float(getattr(gpu.kernels[self.family] if self.family else gpu.measured, self.name))

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = SCHEMAS[self.table[0]].model_fields[self.name].metadata
        return low.ge, high.le


@dataclass(frozen=True)
class Fit:
    values: dict[Constant, float]  # only those that some case depends on
    gpus: dict[str, Gpu]  # with those values
    scored: list[Scored]


def fit(cases: Sequence[Case], gpus: Mapping[str, Gpu], constants: Sequence[Constant]) -> Fit:
    problem = _Problem(cases, gpus, constants)
    fitted = np.array([case.fitted for case in cases])
    everything = np.arange(len(cases))
    # The Jacobian is dear and changes slowly, so each descent, and then every fold, reuses one.
    best, cost = problem.start, np.inf
    for _ in range(MOST_DESCENTS):
        jacobian, cost_before = problem.jacobian(best), cost
        best, cost = problem.solve(everything[fitted], best, jacobian)
        if cost >= (1 - WORTH_ANOTHER_DESCENT) * cost_before:
            break

    held_out = problem.log_errors(best, everything)
    folds = np.array(folds_of(cases))
    for fold in np.unique(folds[fitted]):
        left_out = everything[folds == fold]
        values, _ = problem.solve(everything[fitted & (folds != fold)], best, jacobian)
        held_out[left_out] = problem.log_errors(values, left_out)

    by_constant = dict(zip(problem.constants, map(float, best), strict=True))
    gpus = with_values(gpus, by_constant)
    scored = [
        Scored(case, case.measured_us * float(np.exp(error)), case.predict(gpus[case.gpu]))
        for case, error in zip(cases, held_out, strict=True)
    ]
    return Fit(by_constant, gpus, scored)


def unfitted(cases: Iterable[Case], gpus: Mapping[str, Gpu]) -> list[Scored]:
    """Each case as the GPUs predict it now."""
    results = ((case, case.predict(gpus[case.gpu])) for case in cases)
    return [Scored(case, result.time_us, result) for case, result in results]


def folds_of(cases: Sequence[Case]) -> list[int]:
    by_key = {key: index % FOLDS for index, key in enumerate(sorted({case.fold for case in cases}))}
    return [by_key[case.fold] for case in cases]


def with_values(gpus: Mapping[str, Gpu], values: Mapping[Constant, float]) -> dict[str, Gpu]:
    changed = dict(gpus)
    for constant, value in values.items():
        group = constant.table[0]
        for name in constant.gpus:
            tables, update = getattr(changed[name], group), {constant.name: value}
            if family := constant.family:
                tables = tables | {family: (tables.get(family) or HostCosts()).model_copy(update=update)}
            else:
                tables = tables.model_copy(update=update)
            changed[name] = changed[name].model_copy(update={group: tables})
    return changed


class _Problem:
    """Least squares on log errors. A constant's slope is taken only on the cases that use its family."""

    def __init__(self, cases: Sequence[Case], gpus: Mapping[str, Gpu], constants: Sequence[Constant]) -> None:
        self.cases, self.gpus = cases, gpus
        self.weights = np.array([case.weight for case in cases])
        self.users = self._users(constants)
        self.constants = [constant for constant in constants if self.users[constant].size]
        self.start = np.array([constant.value(gpus) for constant in self.constants])
        self.low, self.high = np.array([constant.bounds for constant in self.constants]).reshape(-1, 2).T
        self.scale = np.maximum(self.start, 0.05 * (self.high - self.low))

    def solve(self, rows: Rows, start: Floats, jacobian: Floats) -> tuple[Floats, float]:
        """The best values for these rows, and their cost."""
        if not self.constants or not rows.size:
            return self.start, 0.0

        def residuals(values: Floats) -> Floats:
            drift = ANCHOR * (values - self.start) / self.scale
            return np.concatenate([self.weights[rows] * self.log_errors(values, rows), drift])

        weighted = np.vstack([self.weights[rows, None] * jacobian[rows], np.diag(ANCHOR / self.scale)])
        # The solver stalls if it starts on a bound.
        margin = 0.002 * self.scale
        solution = least_squares(
            residuals,
            np.clip(start, self.low + margin, self.high - margin),
            lambda _: weighted.copy(),  # the solver scales it in place
            bounds=(self.low, self.high),
            x_scale=self.scale,
            loss="soft_l1",
            f_scale=NOISE,
            ftol=1e-3,
            max_nfev=6,
        )
        return np.asarray(solution.x), float(solution.cost)

    def log_errors(self, values: Floats, rows: Rows) -> Floats:
        return self._log_errors(dict(zip(self.constants, map(float, values), strict=True)), rows)

    def jacobian(self, values: Floats) -> Floats:
        jacobian = np.zeros((len(self.cases), len(values)))
        errors = self.log_errors(values, np.arange(len(self.cases)))
        for column, constant in enumerate(self.constants):
            rows, nudged, nudge = self.users[constant], values.copy(), NUDGE * self.scale[column]
            nudged[column] += nudge
            jacobian[rows, column] = (self.log_errors(nudged, rows) - errors[rows]) / nudge
        return jacobian

    def _log_errors(self, values: Mapping[Constant, float], rows: Rows) -> Floats:
        gpus = with_values(self.gpus, values)
        cases = (self.cases[row] for row in rows)
        return np.log([case.predict(gpus[case.gpu]).time_us / case.measured_us for case in cases])

    def _users(self, constants: Sequence[Constant]) -> dict[Constant, Rows]:
        """The cases that each constant may move, found by moving all of its table at once."""
        errors = self._log_errors({}, np.arange(len(self.cases)))
        users: dict[Constant, Rows] = {}
        for (gpus, _), table in grouped(constants, lambda one: (one.gpus, one.family)).items():
            rows = np.flatnonzero([case.gpu in gpus and case.fitted for case in self.cases])
            moved = {constant: 0.9 * constant.value(self.gpus) + 0.01 for constant in table}
            users |= dict.fromkeys(table, rows[self._log_errors(moved, rows) != errors[rows]])
        return users
