"""From a workload to its estimate: schedule it, time each plan, and keep the fastest."""

import math
from collections.abc import Iterable
from operator import is_

from tilecast.hw_profiles import Engine, Gpu
from tilecast.model.estimate import Estimate
from tilecast.model.launch import Plan
from tilecast.model.schedules import schedule
from tilecast.model.schedules.choice import LIBRARY_DEFAULTS, KernelChoice
from tilecast.model.timing.core import TimedLaunch, retimed, time_launch
from tilecast.model.timing.occupancy import CannotLaunchError
from tilecast.model.timing.power import load_of, may_throttle, throttle_us
from tilecast.model.workloads import Attention, HostWork, Workload


def predict(
    workload: Workload, gpu: Gpu, choice: KernelChoice = LIBRARY_DEFAULTS, warm: bool = False
) -> Estimate:
    if isinstance(workload, HostWork):
        host_us = _host_us(workload.engine, gpu, workload.cost)
        return Estimate(workload, gpu, "engine", (), host_us, 0.0, host_us)
    impl, plans = schedule(workload, gpu, choice)
    launches, time_us = _fastest(plans, gpu, warm)
    return _estimate(workload, gpu, impl, launches, time_us, choice)


def under_constants(estimate: Estimate, gpu: Gpu) -> Estimate:
    """The same plan on a GPU that differs only in its fitted constants. It makes a fit much quicker."""
    launches = tuple([retimed(timed, gpu) for timed in estimate.launches])
    if not estimate.host_us and all(map(is_, launches, estimate.launches)):
        return estimate
    time_us = sum([timed.time_us for timed in launches])
    return _estimate(estimate.workload, gpu, estimate.impl, launches, time_us, estimate.choice)


def _estimate(
    workload: Workload,
    gpu: Gpu,
    impl: str,
    launches: tuple[TimedLaunch, ...],
    time_us: float,
    choice: KernelChoice,
) -> Estimate:
    # An attention call that is a CUDA graph of its own waits for its launch. A model step waits only once.
    engine = None if choice.in_model_graph or not isinstance(workload, Attention) else choice.engine
    host_us = _host_us(engine, gpu, "graph_launch_us") if engine else 0.0
    time_us, throttle = time_us + host_us, 0.0
    if may_throttle(gpu, time_us):
        throttle = throttle_us(gpu, load_of(gpu, launches, workload.flops, host_us))
    return Estimate(workload, gpu, impl, launches, time_us + throttle, throttle, host_us, choice=choice)


def _host_us(engine: Engine, gpu: Gpu, cost: str) -> float:
    return engine.host_us(gpu, cost) + gpu.measured.launch_us


def _fastest(plans: Iterable[Plan], gpu: Gpu, warm: bool) -> tuple[tuple[TimedLaunch, ...], float]:
    best, least_us, refusals = [], math.inf, []
    for plan in plans:
        launches, time_us = [], 0.0
        try:
            for launch in plan:
                launches.append(timed := time_launch(launch, gpu, warm))
                time_us += timed.time_us
        except CannotLaunchError as refusal:
            refusals.append(refusal)
        else:
            if time_us < least_us:
                best, least_us = launches, time_us
    if not best:
        raise refusals[0]
    return tuple(best), least_us
