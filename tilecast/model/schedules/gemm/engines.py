"""Which kernel multiplies a GEMM or an expert layer, and what an engine does to the activations first."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from tilecast.errors import InputError
from tilecast.hw_profiles import Engine, Gpu
from tilecast.hw_profiles.engine import Product
from tilecast.model.dtypes import ELEMENT_BYTES, base_dtype, has_tensor_cores, usual_scales
from tilecast.model.launch import Plan
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import quantisation
from tilecast.model.workloads import Experts, Gemm

VENDORS = Product.model_construct()  # where no rule matches
WIDE, NARROW = ("bf16", "fp16"), ("fp8", "int8", "fp4")
QUANTISED = ("int4", *NARROW)


class Takes(NamedTuple):
    """What a kernel can multiply. With no `weight_dtypes`, the weights have the activations' type."""

    dtypes: tuple[str, ...]
    weight_dtypes: tuple[str, ...] = ()
    scales: tuple[str, ...] = ()


TAKES = {
    "cutlass": Takes(NARROW, (), ("tensor", "channel", "nvfp4", "mxfp4")),
    "deepgemm": Takes(("fp8",), (), ("block",)),
    "machete": Takes(WIDE, ("int4", "int8")),
    "marlin": Takes(WIDE, QUANTISED),
    "trtllm": Takes((*WIDE, "int8"), QUANTISED),
    "triton-kernels": Takes(WIDE, ("fp4",), ("mxfp4",)),
    "trtllm-gen": Takes(("bf16", "fp8", "fp4"), ("bf16", "fp8", "fp4")),
    "skinny": Takes((*WIDE, "fp8")),
}


@lru_cache(maxsize=256)
def activation_dtype(dtype: str, gpu: Gpu) -> str:
    """An engine leaves the activations in 16 bits on a GPU that cannot multiply their narrow type."""
    return dtype if dtype == "fp32" or has_tensor_cores(gpu, dtype) else "bf16"


def rule_for(work: Gemm | Experts, gpu: Gpu, choice: KernelChoice) -> Product:
    """The first of the engine's rules that matches."""
    if not choice.engine:
        return VENDORS
    if isinstance(work, Experts):
        dense, rows = False, work.tokens
    elif work.batch == 1:
        dense, rows = True, work.m
    else:  # batches are torch's own
        return VENDORS
    for rule in _rules(
        choice.engine, dense, choice.in_model_graph, gpu, work.dtype, work.weight_dtype, work.scales
    ):
        if rows <= rule.max_rows:
            return rule
    return VENDORS


def is_plain(work: Gemm, gpu: Gpu, choice: KernelChoice) -> bool:
    """Whether the vendor's library is all that runs."""
    return not choice.impl and work.dtype in WIDE and rule_for(work, gpu, choice) is VENDORS


@lru_cache(maxsize=256)
def _require_types(impl: str, gpu: Gpu, *types: Any) -> None:
    takes, (dtype, weight_dtype, scales) = TAKES[impl], _types(gpu, *types)
    if dtype not in takes.dtypes:
        raise InputError(
            f"`impl` {impl} needs a `dtype` of {' or '.join(takes.dtypes)} that {gpu.name} multiplies"
        )
    if weight_dtype not in (allowed := takes.weight_dtypes or (dtype,)):
        raise InputError(f"`impl` {impl} needs a `weight_dtype` of {' or '.join(allowed)}")
    if takes.scales and scales not in takes.scales:
        raise InputError(f"`impl` {impl} needs `scales` of {' or '.join(takes.scales)}")


def whole_call(
    impl: str, plans: Callable[..., Iterable[Plan]], work: Gemm | Experts, gpu: Gpu, choice: KernelChoice
) -> Iterable[Plan]:
    """The kernel's plans. An engine's linear layer first quantises its input, if it is to be narrow."""
    if impl in TAKES:
        _require_types(impl, gpu, work.dtype, work.weight_dtype, work.scales)
    elif not choice.engine:
        return plans(work, gpu, choice)
    if (dtype := activation_dtype(work.dtype, gpu)) != work.dtype:
        work = work._replace(dtype=dtype) if isinstance(work, Gemm) else replace(work, dtype=dtype)
    if isinstance(work, Gemm) and (kernel := quantiser(work, gpu, choice)):
        before = quantisation(kernel, work.m, work.k, work.sized_dtypes[0], gpu)
        return ((*before, *plan) for plan in plans(work, gpu, choice))
    return plans(work, gpu, choice)


def quantiser(work: Gemm | Experts, gpu: Gpu, choice: KernelChoice) -> str | None:
    """The kernel, if any, with which the call quantises its input."""
    if ELEMENT_BYTES[work.dtype] >= 2 or not choice.engine or (isinstance(work, Gemm) and work.batch > 1):
        return None
    rule = rule_for(work, gpu, choice)
    if rule.quantiser == "none" or (rule.fuses and choice.in_model_graph):
        return None
    # A GEMM that is asked for by name runs outside the engine's compiler, with its library's own quantiser.
    if rule.quantiser and not (rule.quantiser == "inductor" and choice.impl):
        return rule.quantiser
    return (
        "per-token"
        if (work.scales or usual_scales(work.weight_dtype)) in ("tensor", "channel")
        else "streamed"
    )


def _types(gpu: Gpu, dtype: str, weight_dtype: str, scales: str | None) -> tuple[str, str, str | None]:
    """The activations' type, the weights' and their scales, as an engine runs them."""
    return (
        base_dtype(activation_dtype(dtype, gpu)),
        base_dtype(weight_dtype),
        scales or usual_scales(weight_dtype),
    )


@lru_cache(maxsize=256)
def _rules(engine: Engine, dense: bool, in_model: bool, gpu: Gpu, *types: Any) -> list[Product]:
    dtype, weight_dtype, scales = _types(gpu, *types)
    return [
        rule
        for rule in (engine.products.gemms if dense else engine.products.experts)
        if rule.matches(gpu)
        and dtype in (rule.dtypes or (dtype,))
        and weight_dtype in (rule.weight_dtypes or (dtype,))
        and scales in (rule.scales or (scales,))
        and (rule.in_models or not in_model)
    ]
