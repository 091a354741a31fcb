"""What Triton makes of a flash kernel's tile: how its warps divide it, its shared memory and its registers.

The rules follow Triton 3.9 on examples/triton_flash.py. scripts/triton_figures.py makes their test vectors.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import round_up
from tilecast.model.timing.occupancy import REGISTER_BANKS

Instruction = Literal["mma_sync", "wgmma", "tcgen05", "mfma", "wmma"]

LEAST_SIDE = 16  # of one matrix instruction
WARPGROUP_ROWS, WARPGROUP_WARPS = 64, 4
WIDEST_WGMMA = 256
MOST_ELEMENTS = 2**20  # of a tensor
LOAD_BYTES = 16  # of a thread's widest load
BOOKKEEPING_REGS, MASK_REGS = 16, 6
SQUEEZE = 1.03  # the assembler recomputes this much rather than spill
ROUND_REGS, ROUND_SQUEEZE = 128, 1.11  # and this much to keep an SM's 16 warps


class IllegalTileError(InputError):
    """A tile that Triton would not compile."""


class Loop(NamedTuple):
    """A block holds `rows` tokens and walks the others, `columns` at a time. Forward, rows are queries."""

    rows: int
    columns: int
    stages: int
    warps: int
    dim: int
    v_dim: int
    element_bytes: float
    masked: bool = False
    backward: bool = False  # it holds two tiles and two accumulators


class Division(NamedTuple):
    """Each warp's part of the two products. Where the tile is too small to go round, warps repeat work."""

    instruction: Instruction
    score_rows: float
    score_columns: float
    out_rows: float
    out_columns: float
    exchanges: bool = False  # the probabilities pass between warps through shared memory


class Compiled(NamedTuple):
    division: Division
    buffers: int  # of each tile that it walks; 0 if its loads are not pipelined
    smem_bytes: int
    live_regs: int  # a thread's part of the accumulators and the scores, which every step works on
    wanted_regs: int  # with addresses, and tiles on their way to shared memory
    most_regs: int


def least_columns(element_bytes: float) -> int:
    """One matrix instruction sums over 32 bytes."""
    return int(2 * LEAST_SIDE / element_bytes)


def require_legal(loop: Loop, gpu: Gpu) -> None:
    """Refuse what Triton would not compile. A block that compiles may still be too big to launch."""
    rows, columns = ("block_n", "block_m") if loop.backward else ("block_m", "block_n")
    for name, size in ((rows, loop.rows), (columns, loop.columns), ("warps", loop.warps)):
        if size & (size - 1):
            below = 1 << (size.bit_length() - 1)
            raise IllegalTileError(
                f"Triton needs `{name}` to be a power of two, not {size}; try {below} or {2 * below}"
            )
    if loop.columns < (least := least_columns(loop.element_bytes)) and gpu.has("cuda"):
        raise IllegalTileError(
            f"Triton's dot needs a `{columns}` of at least {least} in this type, not {loop.columns}"
        )
    if loop.rows * loop.columns > MOST_ELEMENTS:
        raise IllegalTileError(
            f"Triton allows {MOST_ELEMENTS:,} scores in a tile; lower `block_m` or `block_n`"
        )
    kernel = compiled(loop, gpu)
    instruction, score_rows, score_columns, _, out_columns, _ = kernel.division
    widest = min(WIDEST_WGMMA, max(out_columns, score_columns * loop.rows / (score_rows * loop.warps)))
    if instruction == "wgmma" and widest / 2 >= kernel.most_regs:  # its sums cannot spill
        raise IllegalTileError(
            f"with {loop.warps} `warps` a thread has {kernel.most_regs} registers, too few for one wgmma "
            "of this tile, so Triton fails to compile it; try fewer"
        )


@lru_cache(maxsize=1024)
def compiled(loop: Loop, gpu: Gpu) -> Compiled:
    division = _division(loop, gpu)
    buffers = _buffers(loop, gpu, division)
    live, wanted = _regs(loop, gpu, division, buffers)
    share = gpu.register_file // (4 * gpu.warp_size * round_up(loop.warps, REGISTER_BANKS))
    most = max(1, min(gpu.arch.max_regs - gpu.has("cuda"), share - share % gpu.arch.regs_granule))
    for limit, squeeze in ((ROUND_REGS, ROUND_SQUEEZE), (most, SQUEEZE)):
        wanted = limit if limit < wanted <= squeeze * limit else wanted
    return Compiled(division, buffers, int(_smem_bytes(loop, gpu, division, buffers)), live, wanted, most)


def _division(loop: Loop, gpu: Gpu) -> Division:
    rows, columns, _, warps, _, v_dim, *_ = loop
    instruction: Instruction = "mfma" if gpu.has("mfma") else "wmma" if gpu.has("rocm") else "mma_sync"
    if rows >= WARPGROUP_ROWS and warps >= WARPGROUP_WARPS:
        if gpu.has("tcgen05") and warps <= 2 * WARPGROUP_WARPS:
            return Division("tcgen05", rows / warps, columns, rows / warps, v_dim)
        instruction = "wgmma" if gpu.has("wgmma") else instruction

    side = 2 * LEAST_SIDE if instruction == "mfma" and min(rows, columns) > LEAST_SIDE else LEAST_SIDE
    my_rows = max(side, rows / warps)
    if instruction == "mma_sync":
        if rows >= v_dim or warps == 1:
            return Division(instruction, my_rows, columns, my_rows, v_dim)
        rows = max(side, rows)
        return Division(instruction, rows, max(8, columns / warps), rows, max(8, v_dim / warps), True)

    # Every warp takes whole rows of the scores. Those left over repeat them, and then share the output's.
    spare = my_rows * warps / max(side, rows)
    exchanges = (
        gpu.has("rocm") and rows > side and (spare > 1 or (instruction == "mfma" and side == LEAST_SIDE))
    )
    return Division(instruction, my_rows, columns, my_rows, max(v_dim / spare, 8), exchanges)


def _buffers(loop: Loop, gpu: Gpu, division: Division) -> int:
    """An asynchronous product needs a buffer for each stage. Otherwise the last stage is in registers."""
    if loop.stages == 1:
        return 0
    if gpu.has("rocm"):  # with four stages, AMD staggers the two products instead of buffering more
        return 1 if loop.stages == 4 and not loop.backward else loop.stages - 1
    if loop.columns * loop.dim * loop.element_bytes < 4 * loop.warps * gpu.warp_size:
        return 0  # cp.async copies at least 4 bytes a thread
    return loop.stages - (division.instruction == "mma_sync")


def _smem_bytes(loop: Loop, gpu: Gpu, division: Division, buffers: int) -> float:
    widest, both = max(loop.dim, loop.v_dim), loop.dim + loop.v_dim
    held = loop.element_bytes * loop.rows * (both if loop.backward else loop.dim)
    walked = loop.element_bytes * loop.columns * (buffers * both or (both if loop.backward else widest))
    exchanged = loop.element_bytes * loop.rows * loop.columns * division.exchanges
    if gpu.has("rocm"):  # what a block holds only passes through, on its way to registers
        passing = loop.element_bytes * max(loop.rows, loop.columns) * widest
        return max(passing, walked + exchanged if buffers else exchanged)
    row_sums = 2 * 4 * loop.columns * (loop.stages - 1) * loop.backward
    barriers = 0
    if division.instruction == "tcgen05":  # and two warpgroups swap a figure for each row
        swaps = loop.warps > WARPGROUP_WARPS and loop.rows <= 128 and (buffers or loop.rows == 128)
        barriers = 512 + 32 * bool(buffers) if swaps and not loop.backward else 32 if buffers else 8
    return held + walked + exchanged + row_sums + barriers


def _regs(loop: Loop, gpu: Gpu, division: Division, buffers: int) -> tuple[int, int]:
    instruction, score_rows, score_columns, out_rows, out_columns, _ = division
    lanes, copies = gpu.warp_size, 1 + loop.backward
    sums, scores = copies * out_rows * out_columns / lanes, copies * score_rows * score_columns / lanes
    loads = max(1.0, loop.columns * loop.dim * loop.element_bytes / (LOAD_BYTES * lanes * loop.warps))
    live, fixed = sums + scores, BOOKKEEPING_REGS + MASK_REGS * loop.masked
    if gpu.has("rocm"):  # the held tile stays in registers, and every load passes through them
        held = copies * score_rows * loop.dim * loop.element_bytes / 4 / lanes
        return round(live + held), round(2 * fixed + 1.4 * sums + 1.7 * scores + held + 16 * copies * loads)
    # A load needs its addresses, and unless it is asynchronous, room for its data too.
    staged = loads * (3.25 if buffers else 6.5)
    if instruction == "mma_sync":  # and both operands of a product are in registers, a slice at a time
        staged += score_rows + 3 * loads
    return round(live), round(fixed + (1.1 if loop.backward else 1.25) * (sums + 1.2 * scores) + staged)
