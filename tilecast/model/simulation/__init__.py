"""A block-by-block simulation of the launches that timing treats in closed form.

It checks the closed forms and draws timelines. Importing it loads numba, so it is off the default path.
"""

from dataclasses import dataclass

from tilecast.hw_profiles import Gpu
from tilecast.model.estimate import Estimate, Traffic
from tilecast.model.launch import Launch
from tilecast.model.simulation.dispatch import Timeline, dispatch
from tilecast.model.simulation.lru import replay
from tilecast.model.timing import demand_of, paced_us
from tilecast.model.waves import Stretch

__all__ = ["SimulatedLaunch", "Timeline", "simulate", "simulate_launch"]


@dataclass(frozen=True)
class SimulatedLaunch:
    launch: Launch
    timeline: Timeline  # counted from the end of the launch gap
    time_us: float
    traffic: Traffic  # with the reads that missed in a cold LRU cache


def simulate(estimate: Estimate) -> tuple[SimulatedLaunch, ...]:
    """Each launch of the call, on its own and from a cold cache."""
    return tuple(simulate_launch(timed.launch, estimate.gpu) for timed in estimate.launches)


def simulate_launch(launch: Launch, gpu: Gpu) -> SimulatedLaunch:
    demand = demand_of(launch, gpu)
    timeline = dispatch(launch, gpu, demand.block, demand.occupancy.blocks_per_sm)
    l2_miss_bytes, hbm_read_bytes = replay(launch, gpu, timeline)
    traffic = demand.traffic._replace(hbm_read_bytes=hbm_read_bytes, l2_miss_bytes=l2_miss_bytes)

    # The SMs were simulated with data always at hand. Memory stretches their timeline evenly.
    sm_us = float(timeline.end_us.max())
    steps = max(demand.grid.most_steps, launch.step_count / (gpu.sms * demand.occupancy.blocks_per_sm))
    body_us = paced_us((Stretch(sm_us, 1.0, steps),), demand.chip.slowest_us, demand.block.latency_us)
    stretch = body_us / sm_us
    timeline = timeline._replace(start_us=timeline.start_us * stretch, end_us=timeline.end_us * stretch)
    return SimulatedLaunch(launch, timeline, demand.fixed_us + body_us, traffic)
