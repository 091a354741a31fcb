"""From a workload to its estimate: schedule it, time each plan, and keep the fastest."""

from collections.abc import Iterable

from tilecast.hw_profiles import Accuracy, Gpu
from tilecast.model.dtypes import peak_flops
from tilecast.model.estimate import Estimate, Workload, main_launch
from tilecast.model.launch import Plan
from tilecast.model.schedules import schedule
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.timing.core import TimedLaunch, time_launch
from tilecast.model.timing.occupancy import CannotLaunchError
from tilecast.model.timing.power import outlasts_burst, throttle_us
from tilecast.model.workloads import Collective

# A judgement, since nothing checks it: wider than the range of any family that was checked.
UNCHECKED = Accuracy(evidence="extrapolated", low=0.7, high=1.5)
LIBRARY_DEFAULTS = KernelChoice()


def predict(
    workload: Workload, gpu: Gpu, choice: KernelChoice = LIBRARY_DEFAULTS, warm: bool = False
) -> Estimate:
    impl, plans = schedule(workload, gpu, choice)
    launches = _fastest(plans, gpu, warm)
    time_us = _total_us(launches)
    throttle = throttle_us(gpu, ((1, timed) for timed in launches)) if outlasts_burst(gpu, time_us) else 0.0
    time_us += throttle
    accuracy = gpu.accuracy.get(main_launch(launches).launch.family, {}).get(workload.kind, UNCHECKED)
    low_us, high_us = time_us * accuracy.low, time_us * accuracy.high
    ideal = ideal_us(workload, gpu)
    if ideal <= time_us:  # only a warm cache beats the ideal
        low_us = max(low_us, ideal)
    return Estimate(
        workload, gpu, impl, launches, time_us, low_us, high_us, ideal, accuracy.evidence, throttle
    )


def ideal_us(workload: Workload, gpu: Gpu) -> float:
    if isinstance(workload, Collective):
        return 1e6 * workload.sent_bytes / gpu.peer_bandwidth(workload.gpus)
    return 1e6 * max(workload.flops / peak_flops(gpu, workload.dtype), workload.min_bytes / gpu.hbm_bandwidth)


def _fastest(plans: Iterable[Plan], gpu: Gpu, warm: bool) -> tuple[TimedLaunch, ...]:
    timed, refusals = [], []
    for plan in plans:
        try:
            timed.append(tuple([time_launch(launch, gpu, warm) for launch in plan]))
        except CannotLaunchError as refusal:
            refusals.append(refusal)
    if not timed:
        raise refusals[0]
    return min(timed, key=_total_us) if len(timed) > 1 else timed[0]


def _total_us(launches: Iterable[TimedLaunch]) -> float:
    return sum([timed.time_us for timed in launches])
