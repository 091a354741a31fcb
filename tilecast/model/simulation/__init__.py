"""A block-by-block simulation of the launches that timing treats in closed form.

It checks the closed forms and draws timelines. Importing it loads numba, so it is off the default path.
"""

from dataclasses import dataclass

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Launch
from tilecast.model.resources import Traffic
from tilecast.model.simulation.dispatch import Timeline, dispatch
from tilecast.model.simulation.lru import replay
from tilecast.model.timing.core import paced_us, time_launch
from tilecast.model.timing.waves import WavePhase

__all__ = ["SimulatedLaunch", "Timeline", "simulate_launch", "timeline_of"]


@dataclass(frozen=True)
class SimulatedLaunch:
    launch: Launch
    timeline: Timeline  # counted from the end of the launch gap
    time_us: float
    traffic: Traffic  # with the reads that missed in a cold LRU cache


def simulate_launch(launch: Launch, gpu: Gpu) -> SimulatedLaunch:
    timed, timeline = time_launch(launch, gpu), timeline_of(launch, gpu)
    l2_miss_bytes, hbm_read_bytes = replay(launch, gpu, timeline)
    traffic = timed.traffic._replace(hbm_read_bytes=hbm_read_bytes, l2_miss_bytes=l2_miss_bytes)
    time_us = timed.fixed_us + timed.block.once_us + float(timeline.end_us.max())
    return SimulatedLaunch(launch, timeline, time_us, traffic)


def timeline_of(launch: Launch, gpu: Gpu) -> Timeline:
    """The SMs are simulated with data always at hand, and then memory phases their timeline evenly."""
    timed = time_launch(launch, gpu)
    timeline = dispatch(launch, gpu, timed.block, timed.occupancy.blocks_per_sm)
    sm_us = float(timeline.end_us.max())
    whole = WavePhase(sm_us, 1.0, max(timed.grid.most_steps, timed.waves * timed.grid.mean_steps))
    slowdown = paced_us((whole,), timed.chip, timed.block.latency_us) / sm_us
    return timeline._replace(start_us=timeline.start_us * slowdown, end_us=timeline.end_us * slowdown)
