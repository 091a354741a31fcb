"""The fused expert layer: sort the tokens, two grouped GEMMs with the activation between, and a sum."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.architectures import GemmLibrary
from tilecast.hw_profiles.engine import builtin_engine
from tilecast.model.dtypes import ELEMENT_BYTES, output_bytes
from tilecast.model.launch import Launch, Plan, ceil_div, next_power_of_two
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import helper_pass, quantisation
from tilecast.model.schedules.gemm import engines
from tilecast.model.schedules.gemm.library import promotes
from tilecast.model.schedules.gemm.product import Grouped, Kernel, depth, largest_tile, product
from tilecast.model.schedules.gemm.tiles import Tile, choose_tile
from tilecast.model.schedules.gemm.weight_only import marlin_experts
from tilecast.model.workloads import Elementwise, Experts

MARLIN_FULLNESS = 0.9  # of a tile, from which vLLM takes the next taller one


def triton_plans(work: Experts, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """SGLang's and vLLM's kernel."""
    rule = engines.rule_for(work, gpu, choice)
    if rule.widens_weights:
        work = replace(work, weight_dtype=work.dtype, scales=None)
    tiles = rule.tiles or _shipped_tiles(work, gpu, choice)
    kernel, tile = {"tuned": _tuned, "vllm": _vllm_fallback, "sglang": _sglang_fallback}[tiles](work, gpu)
    yield _layer(work, gpu, choice, *_products(work, gpu, kernel, tile))


def aiter_plans(work: Experts, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """Its fp8 kernel was timed with block scales, and stands for the others."""
    kernel, tile = _tuned(replace(work, scales=None) if work.scales else work, gpu)
    kernel = kernel._replace(family="aiter-experts-fp8") if work.dtype == "fp8" else kernel
    yield _layer(work, gpu, choice, *_products(work, gpu, kernel, tile))


def marlin_plans(work: Experts, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """The tile is the shortest that the average expert's rows do not nearly fill."""
    rows = next((rows for rows in (8, 16, 32, 48) if _mean_rows(work) < MARLIN_FULLNESS * rows), 64)
    up, down = Grouped.of_experts(work, rows)
    products = marlin_experts("gate and up", up, rows, gpu), marlin_experts("down", down, rows, gpu)
    yield _layer(work, gpu, choice, *products)


def trtllm_gen_plans(work: Experts, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """TensorRT-LLM's generated kernels. A tile is the tallest that the average expert's rows fill."""
    rows = min(128, max(8, next_power_of_two(math.ceil(_mean_rows(work) / 2))))
    block_scaled = _is_block_scaled(work, gpu)
    kernel = Kernel(
        "trtllm-experts" + "-block-scaled" * block_scaled, gpu.arch.gemm, block_scaled, cluster=(1, 2), band=1
    )
    yield _layer(work, gpu, choice, *_products(work, gpu, kernel, Tile(rows, 128)), fused=not block_scaled)


def triton_kernels_plans(work: Experts, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """Triton's own `matmul_ogs`, for MXFP4 weights."""
    rows = min(128, max(16, next_power_of_two(math.ceil(_mean_rows(work)))))
    kernel = Kernel("triton-kernels", _library(gpu), block_k=128, threads=256)
    yield _layer(work, gpu, choice, *_products(work, gpu, kernel, Tile(rows, 256)), fused=True)


def _shipped_tiles(work: Experts, gpu: Gpu, choice: KernelChoice) -> str:
    """With no engine, a layer on its own is SGLang's, as it was timed. A model's is taken to be tuned."""
    engine = choice.engine or (None if choice.in_model_graph else builtin_engine("sglang"))
    if not (engine and (shipped := engine.products.tuned_layers)) or ELEMENT_BYTES[work.weight_dtype] < 2:
        return "tuned"
    experts = ceil_div(work.experts, work.ep)
    return "tuned" if any(layer.covers(experts, work.inter, gpu) for layer in shipped) else "sglang"


def _is_block_scaled(work: Experts, gpu: Gpu) -> bool:
    """Weights that are widened get their scales then."""
    return work.scales == "block" and work.dtype == "fp8" and gpu.fp8_speedup > 0


def _mean_rows(work: Experts) -> float:
    return work.tokens * work.topk / work.experts


def _tuned(work: Experts, gpu: Gpu) -> tuple[Kernel, Tile]:
    """Both GEMMs use one tile, since the sort pads each expert's rows to its height."""
    if _is_block_scaled(work, gpu):  # the shipped tiles are twice as tall as the average expert's rows
        return _block_scaled(min(64, max(16, next_power_of_two(math.ceil(2 * _mean_rows(work))))), gpu)
    twice, touched = promotes(work.dtype, gpu), work.touched
    shape = round(touched), math.ceil(work.rows / touched), 2 * work.inter, ceil_div(work.hidden, 64)
    tile = choose_tile(_library(gpu), gpu.sms, largest_tile(twice, gpu), *shape)
    deep = tile.block_m <= 32 and gpu.has("cuda")  # the tuners give short tiles deep steps
    return Kernel("experts", _library(gpu), twice, depth(work.dtype) * (2 if deep else 1)), tile


def _vllm_fallback(work: Experts, gpu: Gpu) -> tuple[Kernel, Tile]:
    """What vLLM runs where it has no tuned tiles. They are close enough to stand for the tuned ones too."""
    tokens = work.tokens
    if _is_block_scaled(work, gpu):
        return _block_scaled(16 if tokens <= 64 else 64, gpu)
    rows = 16 if tokens <= 32 else 32 if tokens <= 96 else 64 if tokens <= 512 else 128
    tile, threads = Tile(rows, 64 if tokens <= 64 else 128), 128 if tokens <= 128 else 256
    block_k = 128 if work.dtype == "fp8" or tokens <= 64 else 64
    regs = tile.block_m * tile.block_n // threads + 48
    return Kernel("experts", _library(gpu), block_k=block_k, stages=3, threads=threads, regs=regs), tile


def _sglang_fallback(work: Experts, gpu: Gpu) -> tuple[Kernel, Tile]:
    if _is_block_scaled(work, gpu):
        return _block_scaled(64, gpu)
    if work.tokens <= work.experts:
        return Kernel("experts-small", _library(gpu), block_k=64), Tile(16, 32)
    return Kernel("experts-untuned", _library(gpu), block_k=32, stages=3, band=8), Tile(64, 64)


def _block_scaled(rows: int, gpu: Gpu) -> tuple[Kernel, Tile]:
    regs = {16: 100, 32: 160, 64: 236}[rows]  # as compiled for Hopper
    kernel = Kernel(
        "experts-block-scaled", _library(gpu), promotes=True, block_k=128, stages=3, threads=128, regs=regs
    )
    return kernel, Tile(rows, 128)


@lru_cache(maxsize=64)
def _library(gpu: Gpu) -> GemmLibrary:
    """Tiles in powers of two, with no clusters and no split."""
    return GemmLibrary((64, 128), gpu.arch.gemm.tensor_flops_per_clock, least_split_steps=0)


def _products(work: Experts, gpu: Gpu, kernel: Kernel, tile: Tile) -> tuple[Launch, Launch]:
    up, down = Grouped.of_experts(work, tile.block_m)
    return product("gate and up", kernel, up, tile, gpu), product("down", kernel, down, tile, gpu)


def _layer(
    work: Experts, gpu: Gpu, choice: KernelChoice, up: Launch, down: Launch, fused: bool = False
) -> Plan:
    """With `fused`, the first GEMM applies the activation, and quantises its results, as it writes them."""
    tokens, hidden, inter, rows = work.tokens, work.hidden, work.inter, work.rows
    size, between = output_bytes(work.dtype), []
    if fused:
        *read, result = up.operands
        up = up.on(up.blocks, (*read, result._replace(bytes=down.operands[0].bytes)))
    else:
        between.append(
            helper_pass(Elementwise("activation", tokens, size * rows * 2 * inter, size * rows * inter))
        )
        if quantiser := engines.quantiser(work, gpu, choice):
            between += quantisation(quantiser, math.ceil(rows), inter, work.sized_dtypes[0], gpu, fresh=True)
    total = Elementwise("weighted sum", tokens, size * rows * hidden, size * min(tokens, rows) * hidden)
    return _sort(work), *_quantised_input(work, gpu, choice), up, *between, down, helper_pass(total)


def _sort(work: Experts) -> Launch:
    logit_bytes = output_bytes(work.dtype) * work.tokens * work.experts
    return helper_pass(Elementwise("route and sort", work.tokens, logit_bytes, 8 * work.rows), "experts-sort")


def _quantised_input(work: Experts, gpu: Gpu, choice: KernelChoice) -> Plan:
    quantiser = engines.quantiser(work, gpu, choice)
    return quantisation(quantiser, work.tokens, work.hidden, work.sized_dtypes[0], gpu) if quantiser else ()
