"""AMD's kernel for a few rows, wvSplitK, which the engines use in place of hipBLASLt."""

from collections.abc import Iterator

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Work, ceil_div
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Gemm

MOST_ROWS = 5
THREADS = 1024
STEP_BYTES = THREADS * 64  # each lane has four 16-byte loads of the weights in flight


def plans(work: Gemm, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """One block on each CU keeps the activations in LDS, and streams whole rows of the weight."""
    if work.m > MOST_ROWS:
        raise InputError(f"`impl` skinny takes an `m` of at most {MOST_ROWS}")
    steps = ceil_div(int(work.weight_bytes) + 1, gpu.sms * STEP_BYTES)
    share = 1 / (gpu.sms * steps)
    step = Work(tensor_flops=work.flops * share, sram_bytes=work.m * work.weight_bytes * share / 2)
    operands = (
        Operand("activations", "input", work.input_bytes, gpu.sms),
        Operand("weights", "input", work.weight_bytes),
        Operand("result", "output", work.out_bytes),
    )
    blocks = (Blocks.alike(gpu.sms, steps),)
    yield (
        Launch("GEMM", "skinny", THREADS, 64, gpu.smem_per_block, blocks, operands, step, dtype=work.dtype),
    )
