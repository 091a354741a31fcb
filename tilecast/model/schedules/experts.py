"""The fused expert layer: sort the tokens, two grouped GEMMs with the activation between, and a sum."""

import math
from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Plan, round_up
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import one_pass
from tilecast.model.schedules.gemm import product
from tilecast.model.schedules.gemm_tiles import Tile
from tilecast.model.workloads import Elementwise, Experts, Gemm


def plans(work: Experts, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    touched = round(work.touched)
    m = math.ceil(work.rows / touched)
    tile = Tile(min(128, round_up(m, 16)), 128, 64)
    up, down = (
        product(Gemm(m, n, k, work.dtype, work.weight_dtype, touched), gpu, tile, "experts")
        for n, k in ((2 * work.inter, work.hidden), (work.hidden, work.inter))
    )
    size = 2.0 * work.rows * work.inter
    yield up, one_pass(Elementwise("activation", work.tokens, 2 * size, size))._replace(auxiliary=True), down
