"""The fused expert layer: sort the tokens, two grouped GEMMs with the activation between, and a weighted sum."""

import math
from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import output_bytes
from tilecast.model.launch import Launch, Plan
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import one_pass
from tilecast.model.schedules.gemm import Grouped, product
from tilecast.model.schedules.gemm_tiles import LIBRARIES, Tile, power_of_two
from tilecast.model.workloads import Elementwise, Experts


def plans(work: Experts, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    touched, rows = work.touched, work.rows
    block_m = min(128, max(16, power_of_two(math.ceil(1.5 * rows / touched))))
    tile = Tile(block_m, 64 if block_m == 16 else 128 if block_m < 128 else 256)
    row_tiles = work.row_tiles(block_m)
    threads = 256 if block_m == 128 else 128
    library = LIBRARIES[gpu.architecture]._replace(
        threads=threads, regs=128 if block_m < 128 else 224, max_stages=4, warpgroups=False
    )

    def grouped(kernel: str, n: int, k: int) -> Launch:
        shape = Grouped(touched, rows, row_tiles, n, k, work.dtype, work.weight_dtype)
        return product(kernel, "experts", shape, tile, library, gpu)

    def helper(name: str, read: float, written: float, family: str = "elementwise") -> Launch:
        size = output_bytes(work.dtype)
        return one_pass(
            Elementwise(name, work.tokens, size * read, size * written), family, "fresh"
        )._replace(auxiliary=True)

    yield (
        helper("route and sort", work.tokens * work.experts, 4 * rows, "experts-sort"),
        grouped("gate and up", 2 * work.inter, work.hidden),
        helper("activation", 2 * rows * work.inter, rows * work.inter),
        grouped("down", work.hidden, work.inter),
        helper("weighted sum", rows * work.hidden, min(work.tokens, rows) * work.hidden),
    )
