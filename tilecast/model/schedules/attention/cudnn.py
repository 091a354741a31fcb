"""cuDNN's fused attention. The library is closed, so tiles and rules are read from its launches on H100."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Plan, Work, round_up
from tilecast.model.schedules.attention import fa2, tiled
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.splits import Grid, split_counts, unsplit
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.attention.tiled_backward import backward
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

MAX_SPLITS, LEAST_SPLITS = 64, 4
UNSPLIT_KEYS = 512
OUTPUT_COLUMNS = 128  # of one decode block: a wider head takes several


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    async_mma = gpu.has("async_mma")
    dim = require_compiled("cudnn", work, choice, fp8=async_mma)
    dim = 64 if dim <= 64 else round_up(dim, 128)
    if work.q_len == 1 and work.phase != "backward":
        yield from _plans(work, gpu, choice, _decode_tiles(work, gpu, dim))
    elif not async_mma:  # we have seen no launch there, and it is reported to be close to FlashAttention-2
        yield from fa2.plans(work, gpu, choice)
    elif work.phase == "backward":
        yield _backward(work, dim)
    else:
        smem_bytes = 134_144 if dim == 64 else 232_448
        tiles = Tiles(128, 128 if dim <= 128 else 64, 384, 168, smem_bytes, 64, 2, False, dim)
        yield from _plans(work, gpu, choice, tiles)


def _plans(work: Attention, gpu: Gpu, choice: KernelChoice, tiles: Tiles) -> Iterator[Plan]:
    decode = work.q_len == 1
    grid = Grid.of(work, gpu, tiles.block_m, tiles.block_n, packed=decode)
    for splits in split_counts(work, choice, grid, own=_decode_splits if decode else unsplit):
        main = _decode(work, tiles, splits) if decode else _prefill(work, tiles, splits)
        yield (main,) if splits == 1 else (main, tiled.combine(work, splits, "cudnn-combine", stages=4))


def _prefill(work: Attention, tiles: Tiles, splits: int) -> Launch:
    """Persistent blocks take each head's query tiles last to first."""
    launch = tiled.forward(work, "cudnn", tiles, splits)
    # Without a causal mask, ragged lengths take a variant that tests for padding at every step.
    padded = not work.masked and any(kv_len % tiles.block_n for *_, kv_len in work.sequences)
    blocks = tuple(
        Blocks(length, last, first, copies, first if padded else masked)
        for length, first, last, copies, masked in reversed(launch.blocks)
    )
    return launch._replace(blocks=blocks, persistent=True)


def _backward(work: Attention, dim: int) -> Plan:
    """Persistent blocks, in which two warpgroups each hold 64 keys and walk the queries 64 at a time."""
    tiles = Tiles(
        64, 128 if dim <= 128 else 64, 384, 168, 152_576 if dim == 64 else 216_064, 128, 2, False, dim
    )
    before, main, *after = backward(work, "cudnn-backward", tiles)
    main = main._replace(persistent=True, queue=(1.0,) * len(main.blocks))
    return before, main, *(launch._replace(family=before.family) for launch in after)


def _decode_tiles(work: Attention, gpu: Gpu, dim: int) -> Tiles:
    """A head wider than a block's columns has no more shared memory, so it loses its second buffer."""
    stages = 2 if dim <= OUTPUT_COLUMNS else 1
    if work.kv_len <= 128 or (work.kv_len <= 256 and work.batch * work.q_heads <= gpu.sms):
        regs, smem_bytes = (140, 24_576) if dim == 64 else (205, 40_960)
        return Tiles(64, 64, 128, regs, smem_bytes, 16, stages, True, dim)
    regs, smem_bytes = (120, 45_376) if dim == 64 else (183, 86_336)
    return Tiles(16, 128, 128, regs, smem_bytes, 16, stages, True, dim)


def _decode_splits(grid: Grid) -> int:
    """The largest power of two that fits two blocks an SM."""
    most = min(2 * grid.sms // grid.work_tiles, grid.keys // 128, MAX_SPLITS)
    return 1 if most < LEAST_SPLITS or grid.keys <= UNSPLIT_KEYS else 1 << (most.bit_length() - 1)


def _decode(work: Attention, tiles: Tiles, splits: int) -> Launch:
    launch = tiled.forward(work, "cudnn-decode", tiles, splits, packed=True, kernel="decode")
    dim = tiles.dim_granule
    launch = launch._replace(
        tile_bytes=work.key_bytes / (work.head_dim + work.v_head_dim) * 2 * dim * tiles.block_n
    )
    if dim <= OUTPUT_COLUMNS:
        return launch
    # Two blocks share the head. Each reads all of K and half of V.
    queries, keys, out = launch.operands
    return launch._replace(
        blocks=tuple(run._replace(copies=2 * run.copies) for run in launch.blocks),
        operands=(queries._replace(visits=2 * queries.visits), keys._replace(visits=1.5 * keys.visits), out),
        step=Work(0.75 * launch.step.tensor_flops, *launch.step[1:3], 0.75 * launch.step.sram_bytes),
    )
