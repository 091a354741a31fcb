"""The forward pass that every flash kernel shares: a block takes a tile of queries and walks its keys."""

import math
from collections.abc import Collection
from functools import lru_cache
from typing import Literal, NamedTuple

from tilecast.model.dtypes import ELEMENT_BYTES, output_bytes
from tilecast.model.launch import Blocks, Launch, Operand, Sharing, Work, ceil_div, round_up
from tilecast.model.sparsity import query_tiles
from tilecast.model.workloads import Attention, Sequences

SOFTMAX_FLOPS = 10  # a score's scale, maximum, sum and cast: five instructions, rated at two FLOPs each


class Tiles(NamedTuple):
    block_m: int  # query rows of a block
    block_n: int  # keys of a step
    threads: int
    regs: int
    smem_bytes: int
    # Rows that share one read of K and V from shared memory: a warp's with mma.sync, 64 with wgmma.
    rows_per_read: int
    stages: int = 2
    q_in_registers: bool = True  # else Q is read from shared memory again at each step
    dim_granule: int = 32  # head dims are padded to a multiple of this
    score_flops: float = SOFTMAX_FLOPS  # those that do not run beside an exponential
    p_in_smem: bool = False  # the probabilities reach the second product through shared memory


def forward(
    work: Attention,
    family: str,
    tiles: Tiles,
    splits: int = 1,
    packed: bool = False,
    kernel: str = "flash forward",
    fixed_cuts: bool = False,
) -> Launch:
    """The main launch, on a grid of query tiles x splits x batch x heads.

    With `packed`, the query heads of a KV head are rows of one tile. With `fixed_cuts`, splits divide
    the longest sequence rather than the keys that each tile sees, so some find nothing to do.
    """
    pack = work.group if packed else 1
    heads = work.q_heads // pack
    blocks: list[Blocks] = []
    keys_read, all_q_tiles = 0.0, 0
    cut = ceil_div(ceil_div(work.kv_len, tiles.block_n), splits) if fixed_cuts else 0
    for run in work.sequences:
        one_head, keys = walk(work, run, tiles, pack)
        all_q_tiles += run.batch * ceil_div(run.q_len * pack, tiles.block_m)
        keys_read += run.batch * heads * keys
        blocks += [part for tile in one_head for part in split(tile, run.batch * heads, splits, cut)]
    sharing = Sharing(
        all_q_tiles / work.batch, splits * work.batch, heads // work.kv_heads, lockstep=not work.masked
    )
    counts = [(run, splits) for run in work.sequences]
    return launch_of(work, family, tiles, blocks, keys_read, sharing, counts, kernel)


def walk(work: Attention, run: Sequences, tiles: Tiles, pack: int) -> tuple[list[Blocks], float]:
    """The query tiles of one head of one sequence, and the keys that they fetch in all."""
    runs = _query_tiles(work, run.q_len, run.kv_len, tiles, pack)
    steps = sum([length * (first + last) for length, first, last, _, _ in runs]) / 2
    # Keys past the end are never fetched.
    overhang = -run.kv_len % tiles.block_n * (1 if work.masked or work.block_mask else runs[0].length)
    return runs, steps * tiles.block_n - overhang


def launch_of(
    work: Attention,
    family: str,
    tiles: Tiles,
    blocks: list[Blocks],
    keys_read: float,
    sharing: Sharing,
    splits: Collection[tuple[Sequences, int]],
    kernel: str = "",
) -> Launch:
    """The main launch on these blocks. A sequence that is not split writes its output itself."""
    most, partial = max(count for _, count in splits), partial_share(work, splits)
    whole = sum(run.batch * run.q_len for run, count in splits if count == 1) / work.tokens
    results = [Operand("O", "output", whole * work.out_bytes)] if whole else []
    operands = (
        Operand("Q", "input", work.q_bytes, whole + partial),
        Operand(
            "K and V", "input", work.kv_bytes, max(1.0, keys_read * work.key_bytes / work.kv_bytes), sharing
        ),
        *([*results, partials(work, partial, "scratch")] if partial else results),
    )
    block_work = _block_work(tiles, work.head_dim, work.v_head_dim, work.dtype, work.kv_dtype, whole < 0.5)
    kernel = kernel or ("flash forward" if most == 1 else "split-KV forward")
    resources = tiles.threads, tiles.regs, tiles.smem_bytes
    return Launch(
        kernel, family, *resources, tuple(blocks), operands, *block_work, work.dtype, most, tiles.stages
    )


def partial_share(work: Attention, splits: Collection[tuple[Sequences, int]]) -> float:
    """The partial results of an average query."""
    return sum(count * run.batch * run.q_len for run, count in splits if count > 1) / work.tokens


def combine(
    work: Attention,
    splits: int,
    family: str = "combine",
    rows_per_block: int = 1,
    threads: int = 128,
    stages: int = 1,
) -> Launch:
    """The launch that merges the splits' partial results, one split a step and `stages` of them in flight."""
    blocks = Blocks.alike(ceil_div(work.tokens * work.q_heads, rows_per_block), splits)
    operands = (partials(work, splits, "fresh"), Operand("O", "output", work.out_bytes))
    step = Work(vector_flops=2.0 * rows_per_block * work.v_head_dim, exps=rows_per_block)
    smem_bytes = 4 * splits * (rows_per_block + 1) if splits <= 128 else 0
    launch = Launch("combine", family, threads, 56, smem_bytes, (blocks,), operands, step, auxiliary=True)
    return launch._replace(stages=stages, lookups=1)  # the splits' log-sum-exps come first


def partials(work: Attention, splits: float, role: Literal["scratch", "fresh"]) -> Operand:
    """Each split's output row and its log-sum-exp, in fp32."""
    size = 4.0 * splits * work.tokens * work.q_heads * (work.v_head_dim + 1)
    return Operand("partial results", role, size)


@lru_cache(maxsize=256)
def _block_work(
    tiles: Tiles, head_dim: int, v_head_dim: int, dtype: str, kv_dtype: str, split: bool
) -> tuple[Work, Work]:
    """A step, and the prologue and epilogue."""
    rows, keys = tiles.block_m, tiles.block_n
    head_dim, v_head_dim = (round_up(dim, tiles.dim_granule) for dim in (head_dim, v_head_dim))
    element_bytes = ELEMENT_BYTES[dtype]
    q_tile = rows * head_dim * element_bytes
    kv_tile = keys * (head_dim + v_head_dim) * element_bytes
    out_tile = rows * v_head_dim * (4 if split else output_bytes(dtype))
    rescale_flops = 2.0 * rows * v_head_dim
    convert_flops = 0 if kv_dtype == dtype else 2.0 * keys * (head_dim + v_head_dim)
    step = Work(
        tensor_flops=2.0 * rows * keys * (head_dim + v_head_dim),
        vector_flops=tiles.score_flops * rows * keys + rescale_flops + convert_flops,
        exps=rows * keys,
        sram_bytes=kv_tile * ceil_div(rows, tiles.rows_per_read)
        + (0 if tiles.q_in_registers else q_tile)
        + (2 * rows * keys * element_bytes if tiles.p_in_smem else 0),
    )
    return step, Work(vector_flops=2 * rescale_flops, sram_bytes=q_tile + 2 * out_tile)


def _query_tiles(work: Attention, q_len: int, kv_len: int, tiles: Tiles, pack: int) -> list[Blocks]:
    """The key blocks that each query tile of one head visits: all of them, or those that its mask leaves."""
    if work.block_mask and (sparsity := work.sparsity):
        return query_tiles(sparsity, tiles.block_m, tiles.block_n, pack)
    count, block_n = ceil_div(q_len * pack, tiles.block_m), tiles.block_n
    if not work.masked or (q_len == 1 and not work.window):
        steps = ceil_div(kv_len, block_n)
        return [Blocks(count, steps, steps)]

    tokens, earlier = tiles.block_m / pack, kv_len - q_len
    window = work.window if 0 < work.window < kv_len else 0

    def steps_of(tile: int) -> int:
        end = min(kv_len, earlier + ceil_div((tile + 1) * tiles.block_m, pack))
        start = max(0, earlier + int(tile * tokens) + 1 - window) if window else 0
        return ceil_div(end, block_n) - start // block_n

    def run(first: int, stop: int, edges: int) -> Blocks:
        low, high = steps_of(first), steps_of(stop - 1)
        masked = edges * max(1.0, min(tokens, q_len) / block_n) + (earlier % block_n > 0 and q_len > 1)
        return Blocks(stop - first, low, high, masked_steps=min(masked, (low + high) / 2))

    # Work rises until the window is full. The last tile may be ragged, so it stands alone.
    full = min(count - 1, max(0, int((window - earlier) / tokens))) if window else count - 1
    spans = ((0, full, 1), (full, count - 1, 2), (count - 1, count, 2 if window else 1))
    return [run(first, stop, edges) for first, stop, edges in spans if stop > first]


def split(run: Blocks, copies: int, splits: int, cut: int = 0) -> list[Blocks]:
    """The run's blocks cut into splits of `cut` steps, or evenly if that is 0. The last gets what is left."""
    length, first, last, _, masked = run
    if splits == 1 or not first + last:
        return [Blocks(length * splits, first, last, copies, masked)]
    parts: list[tuple[int, float, float]]
    if first == last:
        cut = cut or ceil_div(int(first), splits)
        whole, rest = divmod(int(first), cut)
        parts = [(whole, cut, cut), (int(rest > 0), rest, rest), (splits - whole - (rest > 0), 0, 0)]
    elif cut:
        used = math.ceil((first + last) / 2 / cut)
        most = min(cut, max(first, last), (first + last) / used)
        parts = [(used, (first + last) / used - most, most), (splits - used, 0, 0)]
    else:
        parts = [(splits, first / splits, last / splits)]
    return [
        Blocks(length * count, low, high, copies, masked * (low + high) / (first + last))
        for count, low, high in parts
        if count
    ]
