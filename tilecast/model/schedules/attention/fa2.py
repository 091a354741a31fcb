"""FlashAttention-2, which is also PyTorch's flash backend."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan, ceil_div, round_up
from tilecast.model.schedules.attention import tiled
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.splits import Grid, fa2_rule, split_counts, unsplit
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.attention.tiled_backward import backward
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

SPLIT_BLOCK_M = 64
REGS = 255  # every variant is compiled up to the cap, or to within one allocation step of it
# With this many registers of a thread holding scores and output, the compiler spills a few at each step.
CROWDED_REGS, SPILLED_REGS = 192, 10
WINDOW_SCORES = 96  # of a thread, at which a window's test costs as much as the causal mask


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    dim = require_compiled("fa2", work, choice)
    dim = round_up(dim, 32 if dim <= 128 else 64)  # Q, K and V are all padded to the compiled variant's
    if work.phase == "backward":
        yield backward(work, "fa2-backward", _backward_tiles(dim, gpu))
        return

    # One query token leaves a tile's rows free for the query heads of a KV head. A second token loses this.
    packed = work.q_len == 1 and not _is_local(work) and work.head_dim % 8 == 0
    paged = bool(choice.page_size or choice.engine)
    split_tiles = _tiles(SPLIT_BLOCK_M, 256 if dim <= 64 else 128 if dim <= 128 else 64, 4, dim)
    grid = Grid.of(work, gpu, SPLIT_BLOCK_M, split_tiles.block_n, packed)
    grid = grid._replace(kv_blocks=ceil_div(work.kv_len, split_tiles.block_n))  # the rule ignores a window
    # The entry for a paged cache or packed prompts splits only a decode.
    varlen = paged or work.tokens < work.batch * work.q_len
    own = unsplit if varlen and not packed else fa2_rule
    for splits in split_counts(work, choice, grid, own):
        if splits > 1 or paged:  # only the split kernel reads pages
            kernel = "split-KV forward" if splits > 1 else "paged forward"
            main = tiled.forward(work, "fa2-split", split_tiles, splits, packed, kernel, fixed_cuts=True)
            main = _with_masks(main, work, split_tiles)
        else:
            main = _whole_forward(work, _forward_tiles(dim, work.masked and work.q_len > 1, gpu), packed)
        rows_per_block = 4 if dim % 128 == 0 else 8 if dim % 64 == 0 else 16
        yield (main,) if splits == 1 else (main, tiled.combine(work, splits, "fa2-combine", rows_per_block))


def _is_local(work: Attention) -> bool:
    return 0 < work.window < work.kv_len


def _unrolled_steps(tiles: Tiles) -> int:
    """The steps on the diagonal, each of which is compiled apart from the main loop."""
    return ceil_div(tiles.block_m, tiles.block_n)


def _is_general(work: Attention, tiles: Tiles) -> bool:
    """Whether the mask can cross a tile anywhere, which takes a variant with one more unrolled step."""
    ragged = any(q_len % tiles.block_m or kv_len % tiles.block_n for _, q_len, kv_len in work.sequences)
    return _is_local(work) or (work.masked and work.q_len > 1 and ragged)


def _with_masks(launch: Launch, work: Attention, tiles: Tiles, each_step: float = 0.0) -> Launch:
    """The general variant's masks: on the diagonal, half a step more, and `each_step` of one throughout."""
    if not _is_general(work, tiles):
        return launch
    blocks = tuple(
        Blocks(length, first, last, copies, min(steps, _unrolled_steps(tiles) + 0.5) + each_step * steps)
        for length, first, last, copies, _ in launch.blocks
        for steps in [(first + last) / 2]
    )
    return launch._replace(blocks=blocks)


def _whole_forward(work: Attention, tiles: Tiles, packed: bool) -> Launch:
    # A window tests every step, which costs more the more scores a thread holds beside the indices.
    scores = tiles.block_m * tiles.block_n / tiles.threads
    each_step = (scores / WINDOW_SCORES) ** 1.5 if _is_local(work) else 0.0
    launch = _with_masks(tiled.forward(work, "fa2", tiles, 1, packed), work, tiles, each_step)
    if tiles.block_m * (tiles.block_n + tiles.dim_granule) < CROWDED_REGS * tiles.threads:
        return launch
    spill_bytes = 4.0 * SPILLED_REGS * tiles.threads
    spills = Operand("spilled registers", "scratch", spill_bytes, launch.step_count)
    # These variants are also the longest: a block that reaches the general one's main loop has run it all.
    long_code = _share_longer_than(launch, _unrolled_steps(tiles) + 1) if _is_general(work, tiles) else 0.0
    return launch._replace(operands=(*launch.operands, spills), long_code_share=long_code)


def _share_longer_than(launch: Launch, steps: int) -> float:
    longer = 0.0
    for length, first, last, copies, _ in launch.blocks:
        share = (last - steps) / (last - first + 1) if first <= steps < last else float(first > steps)
        longer += length * copies * share
    return longer / launch.block_count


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
