"""The first FlashAttention: keys in the outer loop, so O goes back to memory after every key tile."""

from collections.abc import Iterator

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan, ceil_div, next_power_of_two
from tilecast.model.schedules.attention import tiled
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.attention.tiled_backward import backward
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

BLOCK_M, WARPS = 16, 4
MAX_QUERY_SPLITS = 30


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    dim = max(32, next_power_of_two(require_compiled("fa1", work, choice, max_head_dim=128)))
    _refuse_later_features(work, choice)
    block_n = 256 if dim <= 64 and work.kv_len > 128 else 128
    smem_bytes = 2 * dim * (2 * block_n + 2 * BLOCK_M)
    tiles = Tiles(BLOCK_M, block_n, 32 * WARPS, 255, smem_bytes, BLOCK_M, 1, False, dim)
    if work.phase == "backward":
        yield backward(work, "fa1", tiles._replace(threads=256))
    else:
        yield (_forward(work, gpu, tiles),)


def _refuse_later_features(work: Attention, choice: KernelChoice) -> None:
    asked = {
        "window": work.window,
        "engine": choice.engine,
        "page_size": choice.page_size,
        "splits": (choice.splits or 1) > 1,
        "split_policy": choice.split_policy,
    }
    for name, value in asked.items():
        if value:
            raise InputError(f"fa1 has no `{name}`; try `impl` fa2")


def _forward(work: Attention, gpu: Gpu, tiles: Tiles) -> Launch:
    # The same tiles of scores as a later kernel visits, but a block takes a head, or a share of its queries.
    launch = tiled.forward(work, "fa1", tiles)
    heads, q_tiles = work.batch * work.q_heads, ceil_div(work.query_tiles(BLOCK_M), work.batch)
    shares = max(1, min(2 * gpu.sms // heads, MAX_QUERY_SPLITS, q_tiles))
    passes = max(1.0, launch.step_count / (heads * q_tiles))
    steps = launch.step_count / (heads * shares)
    blocks = Blocks.alike(heads * shares, steps, steps / passes if work.masked else 0)
    running_bytes = 4.0 * work.q_heads * work.tokens * (work.v_head_dim + 1)
    operands = [
        Operand("Q", "input", work.q_bytes * passes),  # a pass over every head lies between two reads
        Operand("K and V", "input", work.kv_bytes, work.group * shares, launch.operands[1].sharing),
        Operand("O", "output", work.out_bytes),
    ]
    if passes > 1:
        operands += [
            Operand("running O, stored", "output", running_bytes * (passes - 1)),
            Operand("running O, loaded", "input", running_bytes * (passes - 1)),
        ]
    # Each warp keeps a quarter of K and V in registers, so all read Q, and their fp32 sums meet in SRAM.
    step = launch.step._replace(sram_bytes=WARPS * BLOCK_M * tiles.dim_granule * (2 + 4 + 4))
    return launch._replace(blocks=(blocks,), operands=tuple(operands), step=step)
