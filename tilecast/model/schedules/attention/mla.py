"""Absorbed multi-head latent attention: all query heads read one cached row, whose first part is also V."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import Plan, ceil_div, next_power_of_two
from tilecast.model.schedules.attention import fa3, split_kv
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.splits import Grid
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

MAX_ROW = 576  # DeepSeek's latent and RoPE parts, which fill the libraries' shared memory
FLASHMLA_OVERHEAD_STEPS = 5  # what its scheduler reckons that starting on a sequence costs
TRITON_SPLIT_KEYS = 512


def fa3_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    return fa3.forward_plans(work, gpu, choice, "fa3-mla", _warpgroup_tiles("fa3", work, choice))


def flashmla_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """The batch's key blocks are dealt evenly to as many parts as fill the GPU once."""
    tiles = _warpgroup_tiles("flashmla", work, choice)
    parts = max(1, gpu.sms // (work.kv_heads * ceil_div(work.q_len * work.group, tiles.block_m)))
    steps = sum(run.batch * ceil_div(work.keys_seen(run), tiles.block_n) for run in work.sequences)
    part_keys = tiles.block_n * ceil_div(steps + FLASHMLA_OVERHEAD_STEPS * work.batch, parts)
    for main, *rest in split_kv.chunked_plans(work, gpu, choice, "flashmla", tiles, part_keys):
        yield main._replace(persistent=True, longest_first=True), *rest


def triton_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """The engines' kernel: 16 heads a block, with K and V loaded apart although they are one row."""
    block_m, block_n = choice.block_m or 16, choice.block_n or (16 if gpu.arch.vendor == "amd" else 32)
    values = block_m * work.head_dim + block_n * (work.head_dim + work.v_head_dim)
    threads, smem_bytes = (choice.warps or 4) * gpu.warp_size, int(values * ELEMENT_BYTES[work.dtype])
    tiles = Tiles(block_m, block_n, threads, choice.regs or 255, smem_bytes, 16, 1, False)

    def splits(grid: Grid) -> int:
        if not split_kv.is_decode(work):
            return 1
        return min(2 * grid.sms, next_power_of_two(max(1, grid.keys // TRITON_SPLIT_KEYS)))

    return split_kv.plans(work, gpu, choice, "triton-mla", tiles, True, splits)


def _warpgroup_tiles(impl: str, work: Attention, choice: KernelChoice) -> Tiles:
    """64 x 64, with Q, two stages of rows and P in shared memory. Two warpgroups share the output."""
    require_compiled(impl, work, choice, fp8=True, max_head_dim=MAX_ROW)
    return Tiles(64, 64, 384, 168, 2 * 64 * (3 * work.head_dim + 64), 64, 2, False)
