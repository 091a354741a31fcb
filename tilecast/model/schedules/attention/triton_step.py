"""One step of a Triton flash loop: what its warps issue, repeats included, and what they wait for."""

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Launch, Work
from tilecast.model.schedules.attention.triton_compiler import BOOKKEEPING_REGS, LOAD_BYTES, Compiled, Loop
from tilecast.model.timing.occupancy import REGISTER_BANKS
from tilecast.model.workloads import Attention

# CUDA-core instructions, rated at two FLOPs each.
SCORE_FLOPS = 8  # its scale, maximum and sum, and half a cast
ROW_FLOPS = 80  # four threads shuffle a row's maximum and sum, and each works out its new scale
LOAD_FLOPS = 4  # an address and the copy
# A spilled address is stored and loaded once a step. A sum or a score is, at each of its uses.
ADDRESS_SPILL_TRIPS, LIVE_SPILL_TRIPS = 2, 16
WORKING_REGS = 32  # that the assembler never gives to sums and scores
# Trips to memory that nothing hides. Two stages ask for K as a step ends, and only V's trip is partly hidden.
TWO_STAGE_WAITS = 1.5
INDEX_WAITS = 1.5  # FlexAttention looks up the next block, and the one after, before it can address a tile
ROWS_PER_READ = {"wgmma": 64, "tcgen05": 128}  # that share one read of K or V; else a warp's do


def as_compiled(main: Launch, work: Attention, loop: Loop, kernel: Compiled, gpu: Gpu) -> Launch:
    """The main launch of a generic flash kernel, with the step that Triton gives it."""
    spills = max(0, kernel.wanted_regs - main.regs)
    if kernel.live_regs + BOOKKEEPING_REGS <= main.regs < kernel.most_regs:
        spills = 0  # the compiler's own count, which it would have raised rather than spill
    live_spills = min(spills, max(0, kernel.live_regs + WORKING_REGS - main.regs))
    spill_bytes = 4 * main.threads * (ADDRESS_SPILL_TRIPS * spills + LIVE_SPILL_TRIPS * live_spills)
    spill_bytes //= 1 + loop.backward  # of its two loops, only the first holds two sums
    step = _step(loop, kernel, gpu, converts=work.kv_dtype != work.dtype)

    stages = loop.stages if kernel.buffers else 1
    # Timing counts one trip for a single stage, where K and V each make their own.
    waits = 1 if stages == 1 else TWO_STAGE_WAITS * (stages == 2 and gpu.has("cuda"))
    return main._replace(
        step=step._replace(sram_bytes=step.sram_bytes + spill_bytes),  # L1 and SRAM share a port
        stages=stages,
        load_waits=waits + INDEX_WAITS * bool(work.block_mask),
        # A warp does its products and its softmax in turn. Others in its quarter of the SM fill the gaps.
        serial_share=min(1.0, REGISTER_BANKS / loop.warps),
        spills=spills,
    )


def _step(loop: Loop, kernel: Compiled, gpu: Gpu, converts: bool) -> Work:
    """Backward, the mean of its two loops: both find scores and their gradients, for three sums in all."""
    instruction, score_rows, score_columns, out_rows, out_columns, exchanges = kernel.division
    warps, columns, size, both = loop.warps, loop.columns, loop.element_bytes, loop.dim + loop.v_dim
    depth, sums = (both, 1.5) if loop.backward else (loop.dim, 1.0)
    rows, outputs = warps * score_rows, warps * out_rows * out_columns
    scores, walked = rows * score_columns, columns * both

    vector_flops = SCORE_FLOPS * scores + LOAD_FLOPS * walked * size / LOAD_BYTES + 2 * walked * converts
    if not loop.backward:
        vector_flops += ROW_FLOPS * rows + 2 * outputs

    reads = score_rows / ROWS_PER_READ.get(instruction, score_rows) * warps * score_columns * depth
    reads += out_rows / ROWS_PER_READ.get(instruction, out_rows) * warps * out_columns * columns * sums
    if gpu.has("cuda"):  # with spare warpgroups, wgmma is narrower and reads the held tile more often
        reads += rows * depth * (rows / loop.rows if instruction == "wgmma" else 1)
    sram_bytes = size * (reads + walked * (1 if kernel.buffers else 2))  # unpipelined loads pass L1 too
    if exchanges:  # each warp also reads every other's maxima and sums
        sram_bytes += sums * size * columns * (loop.rows + warps * out_rows) + 16 * rows * warps
    return Work(2.0 * (scores * depth + sums * outputs * columns), vector_flops, scores, sram_bytes)
