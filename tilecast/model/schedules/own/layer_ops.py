"""What the small kernels of tilecast's own decoder launch."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Plan, ceil_div, next_power_of_two
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import one_pass
from tilecast.model.workloads import Elementwise

THREADS, NORM_THREADS = 128, 512
NORM_LOADS = (1, 2, 4)  # of 16 bytes, by each thread: a row stays in registers
WIDEST_NORM = 8 * NORM_THREADS * NORM_LOADS[-1]


def norm_loads(width: int) -> int:
    return next_power_of_two(ceil_div(width, 8 * NORM_THREADS))


def plans(work: Elementwise, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    yield (one_pass(work, "own-layer"),)
