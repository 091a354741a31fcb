"""FlashAttention-2, which is also PyTorch's flash backend."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Plan, ceil_div, round_up
from tilecast.model.schedules import tiled
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.splits import fa2_splits
from tilecast.model.workloads import Attention


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    dim = round_up(work.head_dim, 32)
    packed = work.q_len == 1 and not work.window
    split_n = 256 if dim <= 64 else 128 if dim <= 128 else 64
    work_tiles = work.batch * (work.kv_heads if packed else work.q_heads * ceil_div(work.q_len, 64))
    splits = choice.splits or fa2_splits(work_tiles, gpu.sms, ceil_div(work.kv_len, split_n))
    m, n = (64, split_n) if splits > 1 else (128, 128) if dim <= 64 else (128, 64) if dim <= 192 else (64, 64)
    tiles = tiled.Tiles(m, n, 128, 255, 2 * dim * (m + 2 * n), m // 4, 1, False)
    main = tiled.forward(work, "fa2", tiles, splits, packed)
    yield (
        (main,) if splits == 1 else (main, tiled.combine(work, splits, "combine", 4 if dim % 128 == 0 else 8))
    )
