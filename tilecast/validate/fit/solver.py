"""Fit constants to timings, and predict each timing from a fit that never saw its fold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isclose

from tilecast.hw_profiles import Gpu
from tilecast.validate.fit.case import Case, Scored, unfitted
from tilecast.validate.fit.constants import Constant, with_values
from tilecast.validate.fit.descent import Descent, moved_by

__all__ = ["FOLDS", "Case", "Constant", "Fit", "Scored", "fit", "folds_of", "unfitted", "with_values"]

FOLDS = 5


@dataclass(frozen=True)
class Fit:
    values: dict[Constant, float]  # only those that some case depends on
    gpus: dict[str, Gpu]  # with those values
    scored: list[Scored]


def fit(
    cases: Sequence[Case], gpus: Mapping[str, Gpu], priors: Mapping[Constant, float], folded: bool = True
) -> Fit:
    """The whole fit and each fold's start from `priors`. Unless `folded`, no row is left out."""
    training = [case for case in cases if case.fitted]
    descent = Descent(training, gpus, priors)
    solved = descent.solve(training)

    def is_felt(one: Constant) -> bool:
        at = with_values(gpus, solved)
        return any(
            moved_by([one], unfitted((case for case in training if case.gpu in one.gpus), at), at, 0.99)
        )

    # A GPU's figure that rests on its prior, where no timing feels it, keeps the guess that its file makes.
    values = {
        one: value
        for one, value in solved.items()
        if one.family or not isclose(value, priors[one], rel_tol=1e-3) or is_felt(one)
    }
    fitted_gpus = with_values(gpus, values)
    scored, folds = unfitted(cases, fitted_gpus), folds_of(cases)
    for fold in sorted(set(folds)) if folded and values else ():
        others = [case for case, its in zip(cases, folds, strict=True) if case.fitted and its != fold]
        blind = with_values(gpus, descent.solve(others))
        for row, case in enumerate(cases):
            if folds[row] == fold:
                scored[row] = scored[row]._replace(held_out_us=case.predict(blind[case.gpu]).time_us)
    return Fit(values, fitted_gpus, scored)


def folds_of(cases: Sequence[Case]) -> list[int]:
    by_key = {key: index % FOLDS for index, key in enumerate(sorted({case.fold for case in cases}))}
    return [by_key[case.fold] for case in cases]
