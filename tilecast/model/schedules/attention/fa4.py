"""FlashAttention-4. On Blackwell, where exponentials take as long as the products, it emulates some."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Plan
from tilecast.model.schedules.attention import blackwell, fa3_scheduler, fa3_tiles, tiled
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.splits import Grid, fa4_rule, split_counts
from tilecast.model.schedules.attention.tiled_backward import backward
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

TILE = 128


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    on_blackwell = gpu.has("tcgen05")
    dim = fa3_tiles.kernel_dim(require_compiled("fa4", work, choice, fp8=on_blackwell))
    if work.phase == "backward":
        tiles = blackwell.tiles_of(TILE) if on_blackwell else fa3_tiles.hopper_backward(dim, work.masked)
        yield backward(work, "fa4-backward", tiles)
        return

    if on_blackwell:  # two query tiles take turns on the tensor cores
        tiles = blackwell.fa4_tiles(work)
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
        if on_blackwell:
            main = blackwell.with_cheaper_softmax(main, work, tiles, blackwell.EMULATED_EXPS)
        yield (main,) if splits == 1 else (main, fa3_scheduler.combine(work, splits, varlen=False))
