"""cuDNN's fused attention. The library is closed: tiles and rules are read from its launches on H100."""

from collections.abc import Iterator

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Launch, Plan, Sharing, ceil_div, round_up
from tilecast.model.schedules import tiled
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.splits import Grid, split_counts, unsplit
from tilecast.model.schedules.tiled import Tiles
from tilecast.model.workloads import Attention

MAX_HEAD_DIM = 256


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    dim = max(work.head_dim, work.v_head_dim)
    dim = 64 if dim <= 64 else round_up(dim, 128)
    if work.q_len > 1:
        tiles = Tiles(
            128,
            128 if dim <= 128 else 64,
            384,
            168,
            134144 if dim == 64 else gpu.smem_per_block,
            64,
            2,
            False,
            dim,
        )
        yield (tiled.forward(work, "cudnn", tiles)._replace(persistent=True, longest_first=work.masked),)
        return
    tiles = Tiles(16, 128, 128, 184 if dim > 64 else 120, 86336 if dim > 64 else 45376, 16, 2, True, dim)
    if work.kv_len <= 128 or (work.kv_len <= 256 and work.batch < 8):
        tiles = Tiles(64, 64, 128, 205 if dim > 64 else 140, 40960 if dim > 64 else 24576, 16, 2, True, dim)
    if dim == 256:
        tiles = tiles._replace(stages=1)
    grid = Grid.of(work, gpu, 16, 128, True)

    def rule(grid):
        most = min(2 * grid.sms // grid.work_tiles, grid.kv_blocks, 64)
        return 1 if most < 4 or grid.kv_blocks <= 4 else 1 << most.bit_length() - 1

    for splits in split_counts(work, choice, grid, own=rule):
        main = tiled.forward(work, "cudnn-decode", tiles, splits, True)
        if dim == 256:
            main = main._replace(
                blocks=tuple(b._replace(copies=2 * b.copies) for b in main.blocks),
                step=type(main.step)(*(x * 0.75 for x in main.step)),
                operands=(main.operands[0], main.operands[1]._replace(visits=1.5), main.operands[2]),
            )
        yield (main,) if splits == 1 else (main, tiled.combine(work, splits, "cudnn-combine", 1))
