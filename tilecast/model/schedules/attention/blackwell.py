"""Blackwell's attention: TensorRT-LLM's generated kernels, which every engine runs, and FlashAttention-4's.

The generated kernels are closed. Their tiles and splits are those that FlashInfer's launcher picks.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilecast.errors import InputError
from tilecast.grouping import grouped
from tilecast.hw_profiles import Engine, Gpu
from tilecast.model.dtypes import ELEMENT_BYTES, output_bytes
from tilecast.model.launch import Blocks, Launch, Plan, Work, ceil_div, next_power_of_two, round_up
from tilecast.model.schedules.attention import split_kv, tiled
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.splits import Grid, split_counts, unsplit
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import one_pass
from tilecast.model.workloads import Attention, Elementwise

GENERATED = "trtllm-gen"
TILE = 128
SMEM_BYTES = 224 * 1024  # whatever Q and O leave holds stages of K and V
PACKED_VALUES = 2  # that one fp32 instruction takes
EMULATED_EXPS = 0.25  # in FlashAttention-4
CUBIC_FLOPS = 12  # range reduction, three multiply-adds and the exponent's shift

# Up to 32 rows, the keys are the tensor cores' long side, so few heads waste nothing.
FEWEST_ROWS, MOST_NARROW_ROWS, WIDE_ROWS = 8, 16, 64
LEAST_SPLIT_KEYS, MLA_LEAST_SPLIT_KEYS = 512, 256
CLUSTER_BLOCKS = 16  # so many splits merge in one another's shared memory
MLA_MAX_ROW = 576
MLA_SHORT_SPLIT_KEYS = 1024  # up to here, many heads still take the narrow kernel

PLAIN_WRITE_REGS = 64  # inferred: vLLM's timings show two resident blocks of 512 threads, and one with a cast
SCALED_CAST_FLOPS = 40  # a division of ten instructions, on the half of each warp that has a head's values
WRITE_HEADS = 8  # in a block of SGLang's fp8 write


def tiles_of(block_m: int) -> Tiles:
    return Tiles(block_m, TILE, 512, 128, SMEM_BYTES, TILE, 3, False, 16)


def fa4_tiles(work: Attention) -> Tiles:
    """Heads too wide for its other kernels, such as 192 with values of 192, are padded to 256."""
    if work.head_dim > 192 or work.v_head_dim > TILE:
        return tiles_of(TILE)._replace(dim_granule=256)
    return tiles_of(2 * TILE if work.q_len * work.group > TILE else TILE)


def with_cheaper_softmax(launch: Launch, work: Attention, tiles: Tiles, emulated_share: float) -> Launch:
    """O is rescaled only when a row's maximum leaps, which is rare. Some exponentials may become cubics."""
    step = launch.step
    emulated = emulated_share * step.exps
    rescale_flops = 2.0 * tiles.block_m * round_up(work.v_head_dim, tiles.dim_granule)
    vector_flops = (step.vector_flops + CUBIC_FLOPS * emulated - rescale_flops) / PACKED_VALUES
    return launch._replace(step=step._replace(exps=step.exps - emulated, vector_flops=vector_flops))


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """A batch's decodes and its prompts go through different kernels."""
    require_compiled(GENERATED, work, choice, fp8=True)
    if work.phase == "backward":
        raise InputError(f"{GENERATED} has no backward `phase`; try `impl` fa4")
    runs = grouped(work.sequences, lambda run: work.phase == "decode" or run.q_len <= split_kv.FEW_TOKENS)
    if len(runs) == 1:
        yield from (_decode if True in runs else _prefill)(work, gpu, choice)
        return
    decodes, prompts = (replace(work, sequences=tuple(runs[decodes])) for decodes in (True, False))
    prefill = next(_prefill(prompts, gpu, KernelChoice()))
    for decode in _decode(decodes, gpu, choice):
        yield *prefill, *decode


def _prefill(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """Two query tiles take turns on the tensor cores, if the prompts fill more than one."""
    tiles = tiles_of(2 * TILE if work.head_dim < 256 and work.q_len > TILE else TILE)
    for main, *merge in split_kv.plans(work, gpu, choice, GENERATED, tiles, False, unsplit):
        yield with_cheaper_softmax(main._replace(persistent=True), work, tiles, 0.0), *merge


def _decode(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    most_rows = TILE if work.dtype == work.kv_dtype else MOST_NARROW_ROWS
    tiles = tiles_of(min(most_rows, max(FEWEST_ROWS, next_power_of_two(work.q_len * work.group))))
    if tiles.block_m < WIDE_ROWS:  # two key tiles take turns
        tiles = tiles._replace(block_n=2 * TILE)
    for splits in split_counts(
        work, choice, Grid.of(work, gpu, tiles.block_m, tiles.block_n, True), _one_wave
    ):
        main = _forward(work, "trtllm-gen-decode" if tiles.block_m < WIDE_ROWS else GENERATED, tiles, splits)
        yield (main if splits <= CLUSTER_BLOCKS else _merged_by_last_block(main),)


def mla_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """K and V are loaded apart, although they are one row."""
    require_compiled(GENERATED, work, choice, fp8=True, max_head_dim=MLA_MAX_ROW)
    narrow = Grid.of(work, gpu, MOST_NARROW_ROWS, TILE, packed=True)
    short = narrow.work_tiles <= gpu.sms and narrow.keys <= MLA_SHORT_SPLIT_KEYS * (
        gpu.sms // narrow.work_tiles
    )
    wide = work.group > 2 * MOST_NARROW_ROWS and not short
    tiles = tiles_of(WIDE_ROWS if wide else FEWEST_ROWS if work.group <= FEWEST_ROWS else MOST_NARROW_ROWS)
    paired = wide and work.group == 2 * WIDE_ROWS  # two SMs multiply together, and each loads half

    grid = Grid.of(work, gpu, tiles.block_m, TILE, packed=True)
    for splits in split_counts(work, choice, grid, partial(_one_wave, least_keys=MLA_LEAST_SPLIT_KEYS)):
        # While SMs are idle, two or four blocks share a tile's output columns.
        spare = gpu.sms // (grid.work_tiles * splits)
        cuts = 1 if paired or spare < 2 else 2 if spare < 4 else 4
        its_work = replace(work, v_head_dim=ceil_div(work.v_head_dim, cuts))
        main = _forward(its_work, "trtllm-gen-mla-wide" if wide else "trtllm-gen-mla", tiles, splits)
        queries, keys, results = main.operands
        main = main._replace(
            blocks=tuple(run._replace(copies=run.copies * cuts) for run in main.blocks),
            operands=(
                queries._replace(visits=queries.visits * cuts),
                keys._replace(visits=max(1.0, keys.visits * cuts / (1 + paired))),
                results._replace(bytes=results.bytes * cuts),
            ),
            tile_bytes=main.tile_bytes / (1 + paired),
        )
        if splits == 1:
            yield (main,)
        else:
            yield (main, tiled.combine(work, splits)) if wide else (_merged_by_last_block(main),)


def _one_wave(grid: Grid, least_keys: int = LEAST_SPLIT_KEYS) -> int:
    return max(1, min(grid.sms // grid.work_tiles, ceil_div(grid.keys, least_keys)))


def _forward(work: Attention, family: str, tiles: Tiles, splits: int) -> Launch:
    kernel = "flash forward" if splits == 1 else "split-KV forward"
    tile_bytes = TILE * (work.head_dim + work.v_head_dim) * ELEMENT_BYTES[work.kv_dtype]
    main = tiled.forward(work, family, tiles, splits, True, kernel)
    return main._replace(tile_bytes=tile_bytes, persistent=splits == 1)


def _merged_by_last_block(main: Launch) -> Launch:
    """The last of a tile's splits to finish reads the others' results, one after another."""
    return main._replace(lookups=main.splits)


def engine_passes(engine: Engine, work: Attention, write: Launch) -> tuple[list[Launch], Attention]:
    """What an engine launches before a generated kernel, from its usual KV `write` on, and the call after."""
    narrowed = replace(work, dtype="fp8") if work.kv_dtype == "fp8" else work
    query_bytes = work.tokens * work.q_heads * work.head_dim * output_bytes(work.dtype)
    if work.latent:  # the kernel takes a query's two parts as one row
        new, cached = (operand.bytes for operand in write.operands)
        return [_pass("KV write and query join", new + query_bytes, cached + narrowed.q_bytes)], narrowed
    if work.kv_dtype != "fp8":
        return [write._replace(regs=min(write.regs, PLAIN_WRITE_REGS))], work
    if engine.attention.fuses_fp8_casts:
        values = 2 * work.kv_heads * work.head_dim * work.tokens / write.step_count
        return [write._replace(step=Work(vector_flops=SCALED_CAST_FLOPS * values))], narrowed
    # K and V of each token go in blocks of their own. The queries' scale is found anew for each call.
    blocks = Blocks.alike(2 * work.tokens * ceil_div(work.kv_heads, WRITE_HEADS), 1)
    return [
        write._replace(threads=128, blocks=(blocks,)),
        _pass("scale reset", 0, 4),
        _pass("query maximum", query_bytes, 4, "query-maximum"),
        _pass("query cast", query_bytes, narrowed.q_bytes),
    ], narrowed


def _pass(kernel: str, read_bytes: float, write_bytes: float, family: str = "elementwise") -> Launch:
    return one_pass(Elementwise(kernel, 1, read_bytes, write_bytes), family, auxiliary=True)
