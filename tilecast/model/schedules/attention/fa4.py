"""FlashAttention-4. On Blackwell, where exponentials take as long as the products, it emulates some."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Launch, Plan, round_up
from tilecast.model.schedules.attention import fa3_scheduler, fa3_tiles, tiled
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.splits import Grid, fa4_rule, split_counts
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.attention.tiled_backward import backward
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

TILE = 128
SMEM_BYTES = 224 * 1024  # whatever Q and O leave holds stages of K and V
EMULATED_EXPS = 0.25
PACKED_VALUES = 2  # that one of Blackwell's fp32 instructions takes
CUBIC_FLOPS = 12  # range reduction, three multiply-adds and the exponent's shift


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    blackwell = gpu.has("tcgen05")
    dim = fa3_tiles.kernel_dim(require_compiled("fa4", work, choice, fp8=blackwell))
    if work.phase == "backward":
        tiles = _blackwell_tiles(TILE) if blackwell else fa3_tiles.hopper_backward(dim, work.masked)
        yield backward(work, "fa4-backward", tiles)
        return

    if blackwell:  # two query tiles take turns on the tensor cores
        tiles = _blackwell_tiles(2 * TILE if work.q_len * work.group > TILE and dim < 256 else TILE)
    elif dim <= 128:
        tiles = fa3_tiles.warpgroup_tiles(192 if dim < 128 else TILE, TILE, dim, dim)
    else:
        tiles = fa3_tiles.hopper(dim, work.v_head_dim, False, work.causal, work.window > 0, False, False)
    grid = Grid.of(work, gpu, tiles.block_m, tiles.block_n, packed=True)
    for splits in split_counts(work, choice, grid, fa4_rule):
        main = tiled.forward(work, "fa4", tiles, splits, packed=True)
        main = fa3_scheduler.in_swizzled_order(
            main, work, tiles.block_m, packed=True, varlen=False, persistent=splits == 1
        )
        if blackwell:
            main = _with_cheaper_softmax(main, work, tiles)
        yield (main,) if splits == 1 else (main, fa3_scheduler.combine(work, splits, varlen=False))


def _blackwell_tiles(block_m: int) -> Tiles:
    return Tiles(block_m, TILE, 512, 128, SMEM_BYTES, TILE, 3, False, 16)


def _with_cheaper_softmax(launch: Launch, work: Attention, tiles: Tiles) -> Launch:
    """Some exponentials become cubics, and O is rescaled only when a row's maximum leaps, which is rare."""
    step = launch.step
    emulated = EMULATED_EXPS * step.exps
    rescale_flops = 2.0 * tiles.block_m * round_up(work.v_head_dim, tiles.dim_granule)
    vector_flops = (step.vector_flops + CUBIC_FLOPS * emulated - rescale_flops) / PACKED_VALUES
    return launch._replace(step=step._replace(exps=step.exps - emulated, vector_flops=vector_flops))
