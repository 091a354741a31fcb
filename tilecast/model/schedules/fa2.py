"""FlashAttention-2, which is also PyTorch's flash backend."""

from collections.abc import Iterator

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Plan, round_up
from tilecast.model.schedules import tiled
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.splits import Grid, fa2_rule, split_counts, unsplit
from tilecast.model.schedules.tiled import Tiles
from tilecast.model.schedules.tiled_backward import backward
from tilecast.model.workloads import Attention

MAX_HEAD_DIM = 256
SPLIT_BLOCK_M = 64
REGS = 255  # every variant is compiled up to the cap, or to within one allocation step of it


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    dim = _kernel_dim(work)
    if work.phase == "backward":
        yield backward(work, "fa2-backward", _backward_tiles(dim, gpu))
        return

    # One query token leaves a tile's rows free for the query heads of a KV head. A second token loses this.
    packed = work.q_len == 1 and not work.window and work.head_dim % 8 == 0
    paged = bool(choice.page_size or choice.engine)
    split_tiles = _tiles(SPLIT_BLOCK_M, 256 if dim <= 64 else 128 if dim <= 128 else 64, 4, dim)
    grid = Grid.of(work, gpu, SPLIT_BLOCK_M, split_tiles.block_n, packed)
    for splits in split_counts(work, choice, grid, own=unsplit if paged and not packed else fa2_rule):
        if splits > 1:
            rows_per_block = 4 if dim % 128 == 0 else 8 if dim % 64 == 0 else 16
            main = tiled.forward(work, "fa2-split", split_tiles, splits, packed, "split-KV forward")
            yield main, tiled.combine(work, splits, "fa2-combine", rows_per_block)
        elif paged:  # only the split kernel reads pages
            yield (tiled.forward(work, "fa2-split", split_tiles, 1, packed, "paged forward"),)
        else:
            yield (tiled.forward(work, "fa2", _forward_tiles(dim, work.masked, gpu), 1, packed),)


def _kernel_dim(work: Attention) -> int:
    """The head dim of the compiled variant, to which Q, K and V are all padded."""
    dim = max(work.head_dim, work.v_head_dim)
    if dim > MAX_HEAD_DIM:
        raise InputError(f"fa2 takes a `head_dim` of up to {MAX_HEAD_DIM}, not {dim}; try `impl` triton")
    return round_up(dim, 32 if dim <= 128 else 64)


def _forward_tiles(dim: int, masked: bool, gpu: Gpu) -> Tiles:
    small_smem = gpu.smem_per_block < 128 * 1024  # sm86 and sm89
    if dim <= 64:
        return _tiles(128, 128, 4, dim)
    if dim <= 128:
        if small_smem and masked:
            return _tiles(64, 64, 4, dim)
        return _tiles(128, 32 if small_smem and dim == 128 else 64, 4, dim)
    wide, narrow = _tiles(128, 64, 8, dim), _tiles(64, 64, 4, dim)
    two_narrow_fit = gpu.smem_per_sm >= 2 * narrow.smem_bytes
    return wide if dim <= 192 or not (small_smem or two_narrow_fit) else narrow


def _tiles(block_m: int, block_n: int, warps: int, dim: int) -> Tiles:
    smem_bytes = 2 * dim * (block_m + 2 * block_n)  # Q, K and V: K loads while V is in use, and so on
    return Tiles(block_m, block_n, 32 * warps, REGS, smem_bytes, block_m // warps, 2, False, dim)


def _backward_tiles(dim: int, gpu: Gpu) -> Tiles:
    if gpu.smem_per_block >= 144 * 1024:
        block_m, block_n = (128, 128) if dim <= 64 else (64, 128) if dim <= 128 else (64, 64)
    else:
        block_m, block_n = (64, 128) if dim <= 96 else (64, 64) if dim <= 192 else (64, 32)
    smem_bytes = 2 * (3 * block_m * dim + 2 * block_n * dim + 2 * block_m * block_n)
    # Where that is too much, Q loses its second buffer and V stays in registers.
    return Tiles(block_m, block_n, 256, REGS, min(smem_bytes, gpu.smem_per_block), 32, 2, False, dim)
