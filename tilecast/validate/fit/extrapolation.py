"""How far predictions are off for a kernel or a GPU of which the fit saw nothing."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilecast.grouping import grouped
from tilecast.hw_profiles import Gpu, KernelConstants
from tilecast.hw_profiles.families import Origin, origins
from tilecast.model.estimate import Estimate
from tilecast.validate.fit.case import Case
from tilecast.validate.fit.constants import Constant, with_values
from tilecast.validate.fit.solver import Fit
from tilecast.validate.scores.accuracy import LEAST_FOR_A_RANGE

Range = tuple[float, float]


def extrapolated_ranges(result: Fit) -> dict[str, Range]:
    """By what is unseen: where 80% of timings fell around the predictions, if there are enough to tell."""
    calls = [(row.case, row.result) for row in result.scored if isinstance(row.result, Estimate)]
    calls = [(case, call) for case, call in calls if case.fitted]
    by_family = grouped(calls, lambda pair: pair[1].main.launch.family)
    # Our own runs set the constants that all architectures share, so theirs cannot be left out.
    seen = {call.gpu.architecture for case, call in calls if case.evidence == "measured"}
    by_gpu = grouped(
        (pair for pair in calls if pair[1].gpu.architecture not in seen), lambda pair: pair[0].gpu
    )
    ratios = {
        "kernel": [_ratios(its, _without_family(family, result)) for family, its in by_family.items()],
        "gpu": [_ratios(its, {name: _without_architecture(name, result)}) for name, its in by_gpu.items()],
    }
    pooled = {
        unseen: [one for one in groups if len(one) >= LEAST_FOR_A_RANGE] for unseen, groups in ratios.items()
    }
    return {unseen: _middle(groups) for unseen, groups in pooled.items() if len(groups) > 1}


def _ratios(calls: Sequence[tuple[Case, Estimate]], gpus: Mapping[str, Gpu]) -> list[float]:
    return [case.measured_us / case.predict(gpus[case.gpu]).time_us for case, _ in calls]


def _middle(groups: Sequence[Sequence[float]]) -> Range:
    """Each family or GPU counts alike, however many timings it has."""
    low, high = np.quantile([np.percentile(group, range(1, 100)) for group in groups], [0.1, 0.9])
    return round(min(float(low), 1.0), 2), round(max(float(high), 1.0), 2)


def _without_family(family: str, result: Fit) -> dict[str, Gpu]:
    """Its constants go back to their priors, where a fit with none of its rows would leave them."""
    constants = (
        Constant((name,), family, key)
        for name, gpu in result.gpus.items()
        for key in gpu.kernels[family].model_fields_set
    )
    return with_values(result.gpus, {constant: constant.prior for constant in constants})


def _without_architecture(name: str, result: Fit) -> Gpu:
    """The GPU with priors for its own fitted constants, and for its kernels those of a relative."""
    own = {constant: constant.prior for constant in result.values if not constant.family}
    gpu = with_values({name: result.gpus[name]}, own)[name]
    fitted: dict[tuple[Origin | None, str], float] = {
        (Origin(one.family, one.section), one.name): value for one, value in result.values.items()
    }
    kernels = {}
    for family in gpu.kernels:
        lent = origins(family, gpu.architecture, without=[gpu.architecture])
        keys = lent or gpu.kernels[family].model_fields_set
        values = {key: fitted.get((lent.get(key), key), Constant((), family, key).prior) for key in keys}
        kernels[family] = KernelConstants(**values)
    return gpu.model_copy(update={"kernels": kernels})
