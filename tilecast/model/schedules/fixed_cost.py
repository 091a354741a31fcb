"""A serving engine's fixed costs, each as a launch that does no work: its `setup_us` is the cost."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Plan
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import FixedCost


def plans(work: FixedCost, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    idle = (Blocks.alike(1, 0),)
    yield (Launch(f"fixed cost a {work.per}", f"step-{work.per}", gpu.warp_size, 0, 0, idle, ()),)
