"""From a workload to its estimate: schedule it, time each plan, and keep the fastest."""

from collections.abc import Iterable

from tilecast.hw_profiles import Accuracy, Engine, Gpu
from tilecast.model.dtypes import peak_flops
from tilecast.model.estimate import Estimate, Workload, main_launch
from tilecast.model.launch import Plan
from tilecast.model.schedules import schedule
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.timing.core import TimedLaunch, time_launch
from tilecast.model.timing.occupancy import CannotLaunchError
from tilecast.model.timing.power import outlasts_burst, throttle_us
from tilecast.model.workloads import Collective, HostWork

# A judgement, since nothing checks it: wider than the range of any family that was checked.
UNCHECKED = Accuracy(evidence="extrapolated", low=0.7, high=1.5)
# Whole requests check host costs only in sum, so this is a judgement too: engines' releases differ as much.
HOST_CHECKED = Accuracy(evidence="published", low=0.6, high=2.0)
LIBRARY_DEFAULTS = KernelChoice()


def predict(
    workload: Workload, gpu: Gpu, choice: KernelChoice = LIBRARY_DEFAULTS, warm: bool = False
) -> Estimate:
    if isinstance(workload, HostWork):
        return _waiting(workload, gpu)
    impl, plans = schedule(workload, gpu, choice)
    launches = _fastest(plans, gpu, warm)
    # A call that is a CUDA graph of its own waits for the graph's launch. A model step waits only once.
    engine = None if choice.in_model_graph else choice.engine
    host_us = _host_us(engine, gpu, "graph_launch_us") if engine else 0.0
    time_us, throttle = _total_us(launches) + host_us, 0.0
    if outlasts_burst(gpu, time_us):
        throttle = throttle_us(gpu, ((1, timed) for timed in launches), host_us)
    time_us += throttle
    accuracy = gpu.accuracy.get(main_launch(launches).launch.family, {}).get(workload.kind, UNCHECKED)
    low_us, high_us = time_us * accuracy.low, time_us * accuracy.high
    ideal = ideal_us(workload, gpu)
    if ideal <= time_us:  # only a warm cache beats the ideal
        low_us = max(low_us, ideal)
    return Estimate(
        workload, gpu, impl, launches, time_us, low_us, high_us, ideal, accuracy.evidence, throttle, host_us
    )


def _host_us(engine: Engine, gpu: Gpu, cost: str) -> float:
    return engine.host_us(gpu, cost) + gpu.measured.launch_us


def _waiting(work: HostWork, gpu: Gpu) -> Estimate:
    time_us = _host_us(work.engine, gpu, work.cost)
    accuracy = HOST_CHECKED if gpu.accuracy and gpu.name in work.engine.host.checked_on else UNCHECKED
    low_us, high_us = time_us * accuracy.low, time_us * accuracy.high
    return Estimate(work, gpu, "engine", (), time_us, low_us, high_us, 0.0, accuracy.evidence, 0.0, time_us)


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
