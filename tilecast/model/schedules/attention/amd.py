"""AMD's libraries: Composable Kernel, and AITER's assembly kernels and partitioned decode."""

from collections.abc import Iterator
from dataclasses import replace

from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES, has_tensor_cores
from tilecast.model.launch import Blocks, Launch, Plan, Work, ceil_div, round_up
from tilecast.model.schedules.attention import split_kv
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.mla import MAX_ROW
from tilecast.model.schedules.attention.splits import Grid, fa2_rule, unsplit
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.attention.tiled_backward import backward
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

PARTITION_KEYS = 256
MFMA_ROWS = 32  # of the matrix instruction that prefill uses; decode's has 16
LDS_BYTES = 64 * 1024
ASSEMBLY_DIMS = ((128, 128), (192, 128))
MLA_KEYS = 32  # of a step
MLA_HEADS, MLA_MOST_ROWS = 16, 128


def ck_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    dim = require_compiled("ck", work, choice, fp8=has_tensor_cores(gpu, "fp8"))
    threads, regs = 4 * gpu.warp_size, 256 if dim > 64 else 168
    if work.phase == "backward":
        tiles = Tiles(16 if dim > 64 else 32, 128 if dim <= 128 else 64, threads, 256, LDS_BYTES, MFMA_ROWS)
        yield backward(work, "ck-backward", tiles)
        return

    decode, packed = split_kv.is_decode(work), work.q_len == 1 and not work.window
    block_n = 64 if dim <= 64 else 128
    small_grid = 64 < dim <= 128 and Grid.of(work, gpu, 64, block_n, packed).work_tiles <= gpu.sms
    block_m = 64 if small_grid or decode else 128
    # Q stays in registers, and K and V pass through LDS in slices.
    tiles = Tiles(block_m, block_n, threads, regs, LDS_BYTES // 4, block_m // 4)
    yield from split_kv.plans(work, gpu, choice, "ck", tiles, packed, fa2_rule if decode else unsplit)


def aiter_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    require_compiled("aiter", work, choice, fp8=has_tensor_cores(gpu, "fp8"))
    if split_kv.is_decode(work):
        # Each wave takes 64 of the partition's keys straight into its registers.
        tiles = Tiles(16, PARTITION_KEYS, 4 * gpu.warp_size, 128, LDS_BYTES // 8, 16, 1)
        yield from split_kv.chunked_plans(work, gpu, choice, "aiter-decode", tiles, PARTITION_KEYS)
    elif not _has_assembly(work, gpu, choice):
        yield from ck_plans(work, gpu, choice)
    elif work.phase == "backward":
        plan = backward(work, "aiter-backward", Tiles(16, 192, 256, 512, LDS_BYTES, 2 * MFMA_ROWS))
        yield tuple(launch if launch.auxiliary else _paired(launch, work) for launch in plan)
    else:
        block_m, block_n = 256 if work.head_dim == 128 else 128, int(64 / ELEMENT_BYTES[work.dtype])
        tiles = Tiles(block_m, block_n, 2 * block_m, 256, LDS_BYTES, MFMA_ROWS)
        for (main,) in split_kv.plans(work, gpu, choice, "aiter", tiles, False, unsplit):
            yield (_paired(main, work),)


def aiter_mla_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """The persistent kernel, as the engines call it: the batch's keys are dealt evenly to all the CUs."""
    require_compiled("aiter", work, choice, fp8=True, max_head_dim=MAX_ROW)
    if choice.split_policy == "best" and not choice.splits:  # its own deal is among the candidates
        yield from aiter_mla_plans(work, gpu, replace(choice, split_policy=None))
    # Only its fp8 kernels take more than 16 heads at once. Otherwise each 16 read the keys again.
    heads = work.group if work.kv_dtype == "fp8" else min(work.group, MLA_HEADS)
    block_m = min(MLA_MOST_ROWS, round_up(work.q_len * heads, MLA_HEADS))
    tiles = Tiles(block_m, MLA_KEYS, 4 * gpu.warp_size, 512, gpu.smem_per_block, max(16, block_m // 4))
    runs = [
        (run.batch * ceil_div(run.q_len * work.group, block_m), ceil_div(work.keys_seen(run), MLA_KEYS))
        for run in work.sequences
    ]
    share = ceil_div(sum(count * steps for count, steps in runs), gpu.sms)
    for main, *merge in split_kv.chunked_plans(work, gpu, choice, "aiter-mla", tiles, share * MLA_KEYS):
        if not (choice.splits or choice.split_policy):  # a CU's share may span the end of a sequence
            busy = ceil_div(round(main.step_count), share)
            main = main._replace(blocks=(Blocks.alike(busy, main.step_count / busy),))
        yield main, *merge


def _has_assembly(work: Attention, gpu: Gpu, choice: KernelChoice) -> bool:
    """The assembly kernels take whole prompts of a few head dims: no cache, window or splits."""
    cached = choice.page_size or (work.causal and any(run.q_len < run.kv_len for run in work.sequences))
    split = (choice.splits or 1) > 1 or choice.split_policy
    compiled = gpu.has("aiter_assembly") and (work.head_dim, work.v_head_dim) in ASSEMBLY_DIMS
    return compiled and not (cached or split or work.window)


def _paired(launch: Launch, work: Attention) -> Launch:
    """Under a causal mask a block takes one long tile and one short, if the prompts are alike."""
    heads = work.batch * work.q_heads
    tiles = launch.block_count // heads
    if not work.causal or tiles == 1 or work.tokens < work.batch * work.q_len:
        return launch
    pairs, alone = divmod(tiles, 2)
    steps = launch.step_count / launch.block_count
    masked = sum(run.length * run.copies * run.masked_steps for run in launch.blocks) / launch.block_count
    blocks = (
        Blocks(pairs, 2 * steps, 2 * steps, heads, 2 * masked),
        Blocks(alone, steps, steps, heads, masked),
    )
    fewer = ceil_div(tiles, 2) / tiles
    operands = tuple(
        operand._replace(sharing=operand.sharing._replace(run=max(1, operand.sharing.run * fewer)))
        for operand in launch.operands
    )
    prologue_epilogue = Work(*(amount / fewer for amount in launch.prologue_epilogue))
    return launch._replace(blocks=blocks[: 1 + alone], operands=operands, prologue_epilogue=prologue_epilogue)
