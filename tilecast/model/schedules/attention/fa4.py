"""FlashAttention-4. On Blackwell, where exponentials take as long as the products, it emulates some."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Plan
from tilecast.model.schedules.attention import blackwell, fa3, fa3_scheduler, fa3_tiles, split_kv, tile_queue
from tilecast.model.schedules.attention.fa3_lookups import PACKED_TRIPS
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.splits import Grid, fa4_rule, split_counts, unsplit
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.attention.tiled_backward import backward
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

TILE = 128
SECTIONS = tile_queue.Sections(50 * 2**20)


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    on_blackwell = gpu.has("tcgen05")
    dim = fa3_tiles.kernel_dim(require_compiled("fa4", work, choice, fp8=on_blackwell))
    if work.phase == "backward":
        tiles = blackwell.tiles_of(TILE) if on_blackwell else fa3_tiles.hopper_backward(dim, work.masked)
        yield backward(work, "fa4-backward", tiles)
        return

    tiles = blackwell.fa4_tiles(work) if on_blackwell else _hopper_tiles(work, dim)
    tiles = tiles._replace(score_flops=fa3_tiles.OVERLAPPED_SCORE_FLOPS)
    grid = Grid.of(work, gpu, tiles.block_m, tiles.block_n, packed=True)
    # Only Blackwell's kernel splits the keys. Elsewhere, a count that the user forces is a what-if.
    for count in split_counts(work, choice, grid, fa4_rule if on_blackwell else unsplit):
        splits = dict.fromkeys(work.sequences, count)
        main = tile_queue.forward(work, "fa4", tiles, splits, True, SECTIONS if count == 1 else None)
        if on_blackwell:
            main = blackwell.with_cheaper_softmax(main, work, tiles, blackwell.EMULATED_EXPS)
        elif not split_kv.is_decode(work):
            main = main._replace(load_waits=fa3.PACKED_STEP_WAITS, lookups=PACKED_TRIPS)
        yield (main,) if count == 1 else (main, fa3_scheduler.combine(work, splits))


def _hopper_tiles(work: Attention, dim: int) -> Tiles:
    if dim > 128 or (dim == 96 and not work.masked):
        return fa3_tiles.hopper(dim, work.v_head_dim, False, work.causal, work.window > 0, False)
    return fa3_tiles.warpgroup_tiles(192 if dim < 128 else TILE, TILE, dim, dim)
