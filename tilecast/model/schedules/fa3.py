"""FlashAttention-3: persistent, warp-specialised blocks on Hopper, and a plainer path on Ampere and Ada."""

from collections.abc import Iterator
from math import gcd

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Sharing, Work, ceil_div, round_up
from tilecast.model.schedules import fa2, fa3_tiles, split_kv
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.limits import require_compiled
from tilecast.model.schedules.split_kv import BySplits
from tilecast.model.schedules.splits import Grid, fa3_dynamic_splits, fa3_rule, split_counts, unsplit
from tilecast.model.schedules.tiled import Tiles
from tilecast.model.schedules.tiled_backward import backward
from tilecast.model.workloads import Attention

SCHEDULER_BATCH = 992  # sequences that the scheduler kernel's one block can weigh
SWIZZLE_BYTES, VARLEN_SWIZZLE_BYTES = 32 * 2**20, 8 * 2**20  # of K and V, in the heads that take turns
GATHER_FLOPS_PER_BYTE = 0.5  # without TMA, four instructions find and copy each 16 bytes
WARP_SEQUENCES = 31  # that a warp looks at together
COMBINE_VALUES = 8 * 128  # of the output, in one block
# vLLM captures steps of up to so many tokens in CUDA graphs, whose buffers fix the most splits.
VLLM_GRAPH_TOKENS, VLLM_GRAPH_SPLITS = 512, 32
COUNTER_RESET = Launch(
    "tile counter reset", "fa3-idle", 128, 16, 0, (Blocks.alike(1, 1),), (), auxiliary=True
)


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    hopper = gpu.architecture == "hopper"
    dim = fa3_tiles.kernel_dim(require_compiled("fa3", work, choice, fp8=hopper))
    if work.phase == "backward":
        if hopper:
            yield backward(work, "fa3-backward", fa3_tiles.hopper_backward(dim, work.masked))
        else:
            yield from fa2.plans(work, gpu, choice)
    elif hopper:
        yield from _hopper_plans(work, gpu, choice, dim)
    else:
        yield from _ampere_plans(work, gpu, choice, dim)


def _hopper_plans(work: Attention, gpu: Gpu, choice: KernelChoice, dim: int) -> Iterator[Plan]:
    rows, paged = work.q_len * work.group, choice.page_size is not None
    # One query needs no causal mask, yet paged decode keeps that variant's smaller tile.
    causal = work.causal if work.q_len > 1 else paged and 64 < dim <= 128
    variant = dim, work.v_head_dim, work.dtype == "fp8", causal, work.window > 0
    tiles = fa3_tiles.hopper(*variant, False, False)
    gathered = choice.page_size is not None and (
        choice.page_size % tiles.block_n > 0 or rows <= tiles.block_m
    )
    one_warpgroup = choice.engine is not None and dim in (64, 128) and rows <= fa3_tiles.WARPGROUP_ROWS
    tiles = fa3_tiles.hopper(*variant, gathered, one_warpgroup)
    # vLLM ships a build of its own, which takes longer over each tile.
    family = ("fa3-vllm" if choice.engine == "vllm" else "fa3") + ("-decode" if one_warpgroup else "")
    for plan in forward_plans(work, gpu, choice, family, tiles):
        yield tuple(
            launch if launch.auxiliary else _with_extra_work(launch, work, choice, tiles, gathered)
            for launch in plan
        )


def _with_extra_work(
    launch: Launch, work: Attention, choice: KernelChoice, tiles: Tiles, gathered: bool
) -> Launch:
    """What a step does beyond the plain kernel's when its keys are gathered from pages, or are in fp8."""
    tensor_flops, vector_flops, exps, sram_bytes = launch.step
    if gathered:
        vector_flops += GATHER_FLOPS_PER_BYTE * tiles.block_n * work.key_bytes
    if work.dtype == "fp8":  # V is transposed in shared memory
        v_bytes = tiles.block_n * work.v_head_dim
        vector_flops, sram_bytes = vector_flops + 2 * v_bytes, sram_bytes + 2 * v_bytes
        if (
            choice.engine == "vllm"
        ):  # each step's product is added to O apart from the tensor cores' short sums
            vector_flops += 4 * tiles.block_m * work.v_head_dim
    return launch._replace(step=Work(tensor_flops, vector_flops, exps, sram_bytes))


def _ampere_plans(work: Attention, gpu: Gpu, choice: KernelChoice, dim: int) -> Iterator[Plan]:
    """The split variant has tiles of its own, and the rule reckons with those."""
    varlen = _is_varlen(work, choice)
    split_tiles, whole_tiles = (
        fa3_tiles.ampere(dim, gpu, work.window > 0, split) for split in (varlen, False)
    )
    for most, by_splits in _splittings(work, gpu, choice, split_tiles):
        tiles = split_tiles if most > 1 else whole_tiles
        family = "fa3-mma-split" if most > 1 and varlen else "fa2"  # the same tile and instructions
        persistent = most > 1 if varlen else work.causal
        yield _plan(work, choice, family, tiles, True, persistent, most, by_splits)


def forward_plans(
    work: Attention, gpu: Gpu, choice: KernelChoice, family: str, tiles: Tiles
) -> Iterator[Plan]:
    """Hopper's forward pass with these tiles."""
    varlen = _is_varlen(work, choice)
    for most, by_splits in _splittings(work, gpu, choice, tiles):
        packed = varlen or most > 1 or choice.page_size is not None or packing_pays(work, tiles.block_m)
        yield _plan(work, choice, family, tiles, packed, varlen or most == 1, most, by_splits)


def packing_pays(work: Attention, block_m: int) -> bool:
    """Whether tiles are a tenth emptier with one query head each than with all those of a KV head."""
    alone, together = (rows / round_up(rows, block_m) for rows in (work.q_len, work.q_len * work.group))
    return alone < 0.9 * together


def in_swizzled_order(
    launch: Launch, work: Attention, block_m: int, packed: bool, varlen: bool = False
) -> Launch:
    """Under a mask, as many heads as L2 can hold take turns, longest query tiles first.

    With `varlen`, sequences run one after another, longest first, so those heads belong to one sequence.
    """
    pack = work.group if packed else 1
    q_tiles, repeats = ceil_div(work.q_len * pack, block_m), work.group // pack
    blocks, sharing, longest_first = launch.blocks, Sharing(q_tiles * repeats), True
    if work.masked and q_tiles > 1:
        fitting = int((VARLEN_SWIZZLE_BYTES if varlen else SWIZZLE_BYTES) // (work.kv_len * work.key_bytes))
        kv_heads = min(1 << max(1, fitting).bit_length() - 1, work.kv_heads * (1 if varlen else work.batch))
        sharing, longest_first = Sharing(repeats, kv_heads, q_tiles), kv_heads == work.batch * work.kv_heads
        together = gcd(kv_heads * repeats * launch.splits, *(run.copies for run in blocks))
        blocks = tuple(
            Blocks(length * together, last, first, copies // together, masked)
            for length, first, last, copies, masked in reversed(blocks)
        )
    return split_kv.with_kv_sharing(launch, sharing)._replace(blocks=blocks, longest_first=longest_first)


def combine(work: Attention, by_splits: BySplits, varlen: bool) -> Launch:
    """With `varlen` a block must first look up its sequence and how that was split."""
    rows_per_block = max(1, COMBINE_VALUES // max(64, work.v_head_dim))
    return split_kv.uneven_combine(
        work, by_splits, "fa3-combine" if varlen else "combine", rows_per_block, 256
    )


def _is_varlen(work: Attention, choice: KernelChoice) -> bool:
    return choice.engine is not None or len(work.sequences) > 1


def _is_captured(work: Attention, choice: KernelChoice) -> bool:
    return (
        choice.engine == "vllm" and split_kv.is_decode(work) and work.batch * work.q_len <= VLLM_GRAPH_TOKENS
    )


def _splittings(
    work: Attention, gpu: Gpu, choice: KernelChoice, tiles: Tiles
) -> Iterator[tuple[int, BySplits]]:
    """The splits that the launch allows for, and the sequences by the splits that they get."""
    grid = Grid.of(work, gpu, tiles.block_m, tiles.block_n, packed=True)
    captured = _is_captured(work, choice)
    if choice.splits or choice.split_policy or not _is_varlen(work, choice):
        # The entry for prefill splits only when asked to.
        own = fa3_rule if work.phase == "decode" or work.q_len < work.kv_len else unsplit
        for splits in split_counts(work, choice, grid, own):
            yield max(splits, VLLM_GRAPH_SPLITS) if captured else splits, {splits: list(work.sequences)}
        return

    most = (
        VLLM_GRAPH_SPLITS if captured else fa3_rule(grid._replace(work_tiles=grid.work_tiles // work.batch))
    )
    allowed = most if work.batch <= SCHEDULER_BATCH else 1
    kv_blocks = {kv_len: ceil_div(work.keys_seen(kv_len), tiles.block_n) for _, kv_len in work.sequences}
    total = grid.m_blocks * sum(batch * kv_blocks[kv_len] for batch, kv_len in work.sequences)
    yield (
        most,
        split_kv.by_splits(
            work, lambda kv_len: fa3_dynamic_splits(kv_blocks[kv_len], total, work.kv_heads, gpu.sms, allowed)
        ),
    )


def _plan(
    work: Attention,
    choice: KernelChoice,
    family: str,
    tiles: Tiles,
    packed: bool,
    persistent: bool,
    most_splits: int,
    by_splits: BySplits,
) -> Plan:
    main = split_kv.uneven_forward(work, family, tiles, by_splits, packed)
    if persistent:
        main = in_swizzled_order(
            main._replace(persistent=True), work, tiles.block_m, packed, _is_varlen(work, choice)
        )
    plan = [main]
    # vLLM runs the scheduler once a step for all layers, before the call.
    if _is_varlen(work, choice) and choice.engine != "vllm":
        plan.insert(0, _scheduler(work.batch, walks=persistent))
    if main.splits > 1:
        plan.append(combine(work, by_splits, _is_varlen(work, choice)))
    elif most_splits > 1:
        plan.append(_idle_combine(work, walks=_is_captured(work, choice)))
    elif choice.engine == "vllm":  # with no scheduler before and no combine after, nothing else would do it
        plan.append(COUNTER_RESET)
    return tuple(plan)


def _scheduler(batch: int, walks: bool) -> Launch:
    """It counts each sequence's tiles and splits, and sorts them. Persistent blocks then walk those counts."""
    groups = ceil_div(batch, WARP_SEQUENCES)
    warps = min(groups, SCHEDULER_BATCH // WARP_SEQUENCES)
    operands = (Operand("lengths", "input", 8.0 * batch), Operand("tile counts", "scratch", 16.0 * batch))
    blocks = (Blocks.alike(1, groups if walks else warps),)
    return Launch("tile scheduler", "fa3-scheduler", 32 * warps, 32, 0, blocks, operands, auxiliary=True)


def _idle_combine(work: Attention, walks: bool) -> Launch:
    """The host cannot know that no sequence split, so each block starts, finds out and leaves.

    In a captured graph it first walks the batch to find its sequence.
    """
    count = work.batch * ceil_div(work.q_len * work.q_heads * work.v_head_dim, COMBINE_VALUES)
    blocks = Blocks(count, 1, ceil_div(work.batch, WARP_SEQUENCES)) if walks else Blocks.alike(count, 0)
    return Launch("combine, with nothing to do", "fa3-idle", 256, 64, 0, (blocks,), (), auxiliary=True)
