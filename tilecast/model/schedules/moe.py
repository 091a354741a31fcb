"""The fused expert layer: sort the tokens, two grouped GEMMs with the activation between, and a sum."""

import math
from collections.abc import Iterator
from functools import lru_cache

from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.architectures import GemmLibrary
from tilecast.model.dtypes import ELEMENT_BYTES, output_bytes
from tilecast.model.launch import Plan, ceil_div
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import helper_pass
from tilecast.model.schedules.gemm.library import Grouped, largest_tile, product
from tilecast.model.schedules.gemm.tiles import Tile, choose_tile
from tilecast.model.workloads import Elementwise, Experts

FEWEST_LAYERS = 32  # of the models that engines ship tuned tiles for


def triton_plans(work: Experts, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """SGLang's and vLLM's kernel. Its tiles are tuned for layers that get deployed, and else small."""
    layer_bytes = work.experts / work.ep * 3 * work.hidden * work.inter * ELEMENT_BYTES[work.weight_dtype]
    if FEWEST_LAYERS * layer_bytes <= gpu.hbm_capacity:
        yield from tuned_plans(work, gpu, choice)
    elif work.tokens <= work.experts:
        yield _layer(work, gpu, "experts", Tile(16, 32))
    else:
        yield _layer(work, gpu, "experts-untuned", Tile(64, 64))


def tuned_plans(work: Experts, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """Both GEMMs use one tile, since the sort pads each expert's rows to its height."""
    touched, largest = work.touched, largest_tile(work.dtype, gpu)
    shape = round(touched), math.ceil(work.rows / touched), 2 * work.inter, ceil_div(work.hidden, 64)
    yield _layer(work, gpu, "experts", choose_tile(_library(gpu), gpu.sms, largest, *shape))


@lru_cache(maxsize=64)
def _library(gpu: Gpu) -> GemmLibrary:
    """Tiles in powers of two, with no clusters and no split."""
    return GemmLibrary((64, 128), gpu.arch.gemm.tensor_flops_per_clock, least_split_steps=0)


def _layer(work: Experts, gpu: Gpu, family: str, tile: Tile) -> Plan:
    tokens, hidden, inter, rows = work.tokens, work.hidden, work.inter, work.rows
    counts, formats = (work.touched, rows, work.row_tiles(tile.block_m)), (work.dtype, work.weight_dtype)
    library, size = _library(gpu), output_bytes(work.dtype)
    sort = Elementwise("route and sort", tokens, size * tokens * work.experts, 8 * rows)
    activation = Elementwise("activation", tokens, size * rows * 2 * inter, size * rows * inter)
    total = Elementwise("weighted sum", tokens, size * rows * hidden, size * min(tokens, rows) * hidden)
    return (
        helper_pass(sort, "experts-sort"),
        product("gate and up", family, Grouped(*counts, 2 * inter, hidden, *formats), tile, library, gpu),
        helper_pass(activation),
        product("down", family, Grouped(*counts, hidden, inter, *formats), tile, library, gpu),
        helper_pass(total),
    )
