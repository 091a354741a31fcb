"""What tilecast's own attention kernels launch."""

from collections.abc import Iterator, Sequence

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Sharing, Work, ceil_div
from tilecast.model.schedules.attention import tiled
from tilecast.model.schedules.attention.splits import Grid, split_counts, unsplit, worth_trying
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.own.options import require_16_bits, wanted
from tilecast.model.schedules.own.tiles import (
    HALF_BYTES,
    HEAD_DIMS,
    WARP,
    CombineTiles,
    Tiles,
    WgmmaTiles,
    choices,
)
from tilecast.model.schedules.own.traffic import COPY_BATCH_BYTES, LINE_BYTES, SHUFFLE_BYTES, merged_visits
from tilecast.model.workloads import Attention

DECODE_IMPLS = ("split-kv", "unified-max")
SECTOR_BYTES = 32  # the least that moves between an SM and L2


def tiles_for(impl: str, work: Attention, gpu: Gpu, choice: KernelChoice) -> Sequence[Tiles]:
    """The tiles with which a kernel may run this call, if it can run it."""
    require_16_bits(impl, dtype=work.dtype, kv_dtype=work.kv_dtype)
    if work.head_dim not in HEAD_DIMS or work.v_head_dim != work.head_dim:
        raise InputError(f"{impl} takes a `head_dim` of 64 or 128, the same for keys and values")
    lacking = {
        "a backward pass": work.phase == "backward",
        "`window`": 0 < work.window < work.kv_len,
        "uneven `q_lens` or `kv_lens`": len(work.sequences) > 1,
        "a paged cache": choice.page_size or choice.engine,
        "`splits`": impl not in DECODE_IMPLS and ((choice.splits or 1) > 1 or choice.split_policy),
    }
    for feature, asked in lacking.items():
        if asked:
            raise InputError(f"{impl} does not support {feature}; choose another `impl`")
    offered = wanted(impl, choices(impl, work.head_dim), gpu, choice)
    if impl not in DECODE_IMPLS:
        return offered
    if choice.splits:
        return [t for t in offered if ceil_div(work.kv_len, t.block_n) >= choice.splits][:2] or offered[-1:]
    # A library's rule knows one tile. The last and smallest is only for GPUs that can hold no other.
    return offered[: 2 if choice.split_policy in (None, "best") else 1]


def naive_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """A block has one query, and a step one key for each thread. Masked scores cost as much as any."""
    (tiles,) = tiles_for("naive", work, gpu, choice)
    rows, dim, keys = work.batch * work.q_heads * work.q_len, work.head_dim, tiles.block_n
    blocks = (Blocks.alike(rows, work.kv_len / keys),)
    score_bytes = 4.0 * rows * work.kv_len
    readers = work.q_len * work.group
    # The blocks on an SM mostly read the same keys, and L1 serves all but one of them.
    k, v = (Operand(x, "input", work.kv_bytes / 2, max(1, readers / 16), Sharing(readers)) for x in "KV")
    written, read = (Operand("scores", role, score_bytes) for role in ("scratch", "fresh"))

    def launch(kernel: str, regs: int, step: Work, *operands: Operand) -> Launch:
        return Launch(
            kernel, "own-naive", tiles.threads, regs, 0, blocks, operands, step, stages=1, auxiliary=True
        )

    # Neighbouring threads read different keys, so each of their loads takes a line of its own.
    scoring = Work(vector_flops=6.0 * keys * dim, sram_bytes=keys * dim * LINE_BYTES)
    weighing = Work(vector_flops=12.0 * keys * dim, sram_bytes=2 * keys * tiles.warps * LINE_BYTES)
    softmax = launch("softmax", tiles.regs, Work(vector_flops=80.0 * keys, exps=3 * keys), read, written)
    yield (
        launch("S = Q Kt", tiles.regs, scoring, Operand("Q", "input", work.q_bytes), k, written)._replace(
            auxiliary=False
        ),
        softmax._replace(smem_bytes=tiles.smem_bytes),
        launch("O = P V", tiles.regs, weighing, read, v, Operand("O", "output", work.out_bytes)),
    )


def tiled_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """Threads fill a tile one element at a time and wait for each, so a step here is one such load."""
    (tiles,) = tiles_for("tiled", work, gpu, choice)
    launch = _forward(work, "own-tiled", tiles, WARP)
    loads = tiles.block_n * tiles.depth // tiles.threads
    products, softmax_flops, exps, _ = launch.step
    # The products run on the CUDA cores, and each warp reads every key and value.
    reads = tiles.warps * tiles.depth * (1 + tiles.block_n) + 2 * loads * tiles.warps
    step = Work(0, (products + softmax_flops) / loads, exps / loads, reads * LINE_BYTES / loads)
    blocks = tuple(
        Blocks(length, loads * first, loads * last, copies)
        for length, first, last, copies, _ in launch.blocks
    )
    q, kv, out = launch.operands
    out = out._replace(visits=SECTOR_BYTES / HALF_BYTES)  # neighbouring threads write different rows
    yield (launch._replace(blocks=blocks, operands=(q, kv, out), step=step),)


def mma_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    for tiles in tiles_for("mma", work, gpu, choice):
        launch = _forward(work, "own-mma", tiles, tiles.block_m // tiles.warps)
        last_to_first = tuple(
            run._replace(first_steps=run.last_steps, last_steps=run.first_steps)
            for run in launch.blocks[::-1]
        )
        # Four shuffles find the maxima of each 16 rows, and K and V are copied apart.
        extra_bytes = 4 * SHUFFLE_BYTES * tiles.block_m / 16 + 2 * COPY_BATCH_BYTES * tiles.warps
        step = launch.step._replace(sram_bytes=launch.step.sram_bytes + extra_bytes)
        yield (launch._replace(blocks=last_to_first, step=step),)


def wgmma_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    for tiles in tiles_for("wgmma", work, gpu, choice):
        assert isinstance(tiles, WgmmaTiles)
        yield (_wgmma(work, gpu, tiles),)


def decode_plans(impl: str, work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    chosen = choice.splits or choice.split_policy not in (None, "best")
    for tiles in tiles_for(impl, work, gpu, choice):
        grid = Grid.of(work, gpu, tiles.block_m, tiles.block_n, packed=True)
        counts = (
            split_counts(work, choice, grid, unsplit)
            if chosen
            else worth_trying(grid, len(work.sequences) == 1)
        )
        for wanted_splits in counts:
            splits = min(wanted_splits, grid.kv_blocks)
            main = _decode(work, tiles, grid, splits, unified=impl == "unified-max")
            yield (main,) if splits == 1 else (main, _combine(work, splits))


def _forward(work: Attention, family: str, tiles: Tiles, rows_per_read: int) -> Launch:
    """The grid runs through a head's query tiles and then through the heads, so a group's are neighbours."""
    resources = tiles.threads, tiles.regs, tiles.smem_bytes
    shared = tiled.Tiles(tiles.block_m, tiles.block_n, *resources, rows_per_read, q_in_registers=False)
    launch = tiled.forward(work, family, shared)
    q, kv, out = launch.operands
    # Under a mask a head's tiles start at different keys, but each keeps step with its group's.
    sharing = Sharing(
        ceil_div(work.q_len, tiles.block_m) * work.group, lockstep=not work.masked or work.group > 1
    )
    return launch._replace(operands=(q, kv._replace(sharing=sharing), out))


def _wgmma(work: Attention, gpu: Gpu, tiles: WgmmaTiles) -> Launch:
    """The jobs' order evens out the SMs' work about as well as taking every tile longest first would."""
    rows, keys, dim, heads = tiles.block_m, tiles.block_n, tiles.depth, work.batch * work.q_heads
    reach = work.kv_len - work.q_len if work.causal else work.kv_len
    starts = range(tiles.first_row(work.q_len), work.q_len, rows)
    steps = [ceil_div(min(work.kv_len, reach + start + rows), keys) for start in starts]
    # Each warp masks the steps from its own part of the diagonal on.
    masked = (1 + rows / keys) / 2 if reach + 1 < work.kv_len else work.kv_len % keys > 0
    mean_steps = sum(steps) / len(steps)
    blocks = Blocks(len(steps), steps[-1], 2 * mean_steps - steps[-1], heads, min(masked, mean_steps))

    visits = work.group * sum(min(count * keys / work.kv_len, 1) for count in steps)
    together = work.group * (1 if work.causal else len(steps))  # only tiles of one length keep step
    visits = merged_visits(visits, together, heads * sum(steps), gpu)
    operands = (
        Operand("Q", "input", work.q_bytes),
        Operand("K and V", "input", work.kv_bytes, visits, Sharing(len(steps) * work.group)),
        Operand("O", "output", work.out_bytes),
    )
    scores, q_bytes = rows * keys, HALF_BYTES * rows * dim
    step = Work(
        tensor_flops=4.0 * scores * dim,
        vector_flops=5.0 * scores,  # a scale, a sum and half a cast, with no maximum and no rescaling
        exps=scores,
        sram_bytes=tiles.consumers * keys * work.key_bytes + (0 if tiles.q_in_registers else q_bytes),
    )
    # The first step finds the maximum. The output is cleared, divided and cast.
    prologue_epilogue = Work(
        vector_flops=2.0 * scores + 5.0 * rows * dim,
        sram_bytes=q_bytes * (2 if tiles.q_in_registers else 1) + 8 * SHUFFLE_BYTES * rows / 16,
    )
    # A consumer's softmax hides under the others' turns, so a third hides much more of it.
    family = "own-wgmma" if tiles.consumers == 2 else "own-wgmma-three"
    resources = tiles.threads, tiles.regs, tiles.smem_bytes
    launch = Launch("flash forward", family, *resources, (blocks,), operands, step, prologue_epilogue)
    return launch._replace(dtype=work.dtype, stages=tiles.stages, persistent=True, longest_first=True)


def _decode(work: Attention, tiles: Tiles, grid: Grid, splits: int, unified: bool) -> Launch:
    """Splits differ by a step at most. Every warp has all 16 rows, and so an output of its own to rescale."""
    steps, longer = divmod(grid.kv_blocks, splits)
    lengths = ((longer, steps + 1), (splits - longer, steps))
    blocks = tuple(Blocks.alike(grid.work_tiles * count, length) for count, length in lengths if count)
    operands = (
        Operand("Q", "input", work.q_bytes, splits),
        Operand("K and V", "input", work.kv_bytes, grid.m_blocks, Sharing(1, work.kv_heads, grid.m_blocks)),
        Operand("O", "output", work.out_bytes) if splits == 1 else tiled.partials(work, splits, "scratch"),
    )
    scores, outputs = tiles.block_m * tiles.block_n, tiles.warps * tiles.block_m * tiles.depth
    warp_bytes = COPY_BATCH_BYTES + (0 if unified else 4 * SHUFFLE_BYTES)
    step = Work(
        tensor_flops=4.0 * scores * tiles.depth,
        vector_flops=tiled.SOFTMAX_FLOPS * scores + (0 if unified else 2.0 * outputs),
        exps=scores,
        sram_bytes=tiles.block_n * work.key_bytes + HALF_BYTES * outputs + tiles.warps * warp_bytes,
    )
    merged = outputs * min(1.0, work.q_len * work.group / tiles.block_m)
    prologue_epilogue = Work(vector_flops=8.0 * merged, exps=merged / 2, sram_bytes=8.0 * merged)
    resources = tiles.threads, tiles.regs, tiles.smem_bytes
    return Launch(
        "split-KV forward",
        "own-decode",
        *resources,
        blocks,
        operands,
        step,
        prologue_epilogue,
        work.dtype,
        splits,
        tiles.stages,
    )


def _combine(work: Attention, splits: int) -> Launch:
    """A step is one round of loads, and the shuffles that follow it."""
    tiles = CombineTiles(work.head_dim)
    lanes = tiles.lanes_sharing(splits)
    count = tiles.blocks(work.batch * work.q_len * work.q_heads, splits)
    blocks = (Blocks.alike(count, ceil_div(splits, lanes * tiles.loads)),)
    operands = tiled.partials(work, splits, "fresh"), Operand("O", "output", work.out_bytes)
    merges = tiles.threads * (tiles.loads + lanes.bit_length() - 1)
    step = Work(vector_flops=40.0 * merges, exps=2 * merges)
    return Launch(
        "combine",
        "own-combine",
        tiles.threads,
        tiles.regs,
        0,
        blocks,
        operands,
        step,
        stages=1,
        auxiliary=True,
    )
