"""Kernels that pass once over a tensor: norms, RoPE, activations and casts."""

import math
from collections.abc import Iterator
from typing import Literal

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Work
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Elementwise

THREADS = 256
BLOCK_BYTES = 32 * THREADS  # each thread has two 16-byte loads in flight


def plans(work: Elementwise, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    yield (one_pass(work),)


def one_pass(
    work: Elementwise,
    family: str = "elementwise",
    reads: Literal["input", "fresh"] = "input",
    writes: Literal["output", "scratch"] = "output",
) -> Launch:
    """A row that is summed belongs to one block. Anything else is cut into equal pieces."""
    count = work.rows if work.reduces else max(1, math.ceil(work.read_bytes / BLOCK_BYTES))
    operands = (Operand("input", reads, work.read_bytes), Operand("result", writes, work.write_bytes))
    step = Work(vector_flops=work.flops / count, exps=work.exps / count)
    return Launch(work.name, family, THREADS, 32, 0, (Blocks.alike(count, 1),), operands, step)
