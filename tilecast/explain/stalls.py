"""What else holds up a launch, found by taking one cost after another out of it and timing it again."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Launch, Work
from tilecast.model.timing.core import TimedLaunch, retimed

MASKS = "applying the mask"
ENDS = "each block's prologue and epilogue"
CHAINS = "instructions waiting on each other (too few warps)"
LOADS = "waiting for loads (too few stages or blocks per SM)"
SOFTMAX = "softmax and other CUDA-core work, not hidden"
SRAM = "shared-memory reads, not hidden"
SPILLS = "register spills and shared-memory reads, not hidden"
L2 = "traffic between L2 and the SMs, not hidden"


def stalls_us(timed: TimedLaunch) -> dict[str, float]:
    """What the average SM saves as each cost goes. Costs that hide each other count to the later one."""
    times = [("", timed.time_us)]
    for name, launch, gpu in _stripped(timed.launch, timed.gpu):
        times.append((name, retimed(timed._replace(launch=launch), gpu).time_us))
    return {name: max(0.0, before - after) * timed.balance for (_, before), (name, after) in pairwise(times)}


def _stripped(launch: Launch, gpu: Gpu) -> Iterator[tuple[str, Launch, Gpu]]:
    unmasked, no_ends, no_chains, no_waits, no_l2 = _ideal_gpus(gpu, launch.family)
    yield MASKS, launch, unmasked
    launch = launch._replace(prologue_epilogue=Work(launch.prologue_epilogue.tensor_flops), lookups=0)
    yield ENDS, launch, no_ends
    yield CHAINS, launch, no_chains
    launch = launch._replace(stages=2**20)
    yield LOADS, launch, no_waits
    launch = launch._replace(step=launch.step._replace(vector_flops=0.0, exps=0.0))
    yield SOFTMAX, launch, no_waits
    launch = launch._replace(step=launch.step._replace(sram_bytes=0.0))
    yield SPILLS if launch.spills else SRAM, launch, no_waits
    yield L2, launch, no_l2


@lru_cache(maxsize=256)
def _ideal_gpus(gpu: Gpu, family: str) -> list[Gpu]:
    """Each lacks one more cost than the one before."""
    gpus = []
    for constants in ({"mask_cycles": 0}, {"block_cycles": 0}, {"step_cycles": 0, "code_fetches": 0}):
        kernels = gpu.kernels | {family: gpu.kernels[family].model_copy(update=constants)}
        gpus.append(gpu := gpu.model_copy(update={"kernels": kernels}))
    measured = gpu.measured.model_copy(update={"hbm_latency_us": 0, "l2_latency_us": 0})
    gpus.append(gpu := gpu.model_copy(update={"measured": measured}))
    return [*gpus, gpu.model_copy(update={"l2_bytes_per_clock": 1e9, "llc_bandwidth": 1e21})]
