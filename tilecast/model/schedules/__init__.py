"""Schedules: what each kernel family launches for a workload. A new family is one file and one line here."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

from tilecast.errors import InputError, unknown
from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.architectures import ARCHITECTURES
from tilecast.model.estimate import Workload
from tilecast.model.launch import Plan
from tilecast.model.schedules import collectives, elementwise, fixed_cost, moe
from tilecast.model.schedules.attention import (
    amd,
    cudnn,
    engines,
    fa1,
    fa2,
    fa3,
    fa4,
    flashinfer,
    mla,
    triton,
    unfused,
)
from tilecast.model.schedules.attention.limits import needs_generic_kernel
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.gemm import library as gemm
from tilecast.model.schedules.own import attention as own_attention
from tilecast.model.schedules.own import linear as own_linear
from tilecast.model.schedules.own.tiles import LINEAR_TILES
from tilecast.model.workloads import Attention, Collective, Elementwise, Experts, FixedCost, Gemm

Schedule = Callable[[Any, Gpu, KernelChoice], Iterable[Plan]]

NVIDIA = tuple(name for name, architecture in ARCHITECTURES.items() if architecture.vendor == "nvidia")
AMD = tuple(name for name in ARCHITECTURES if name not in NVIDIA)


class Impl(NamedTuple):
    plans: Schedule
    architectures: Collection[str] = ARCHITECTURES


# For each workload, its implementations by name.
IMPLS: dict[type, dict[str, Impl]] = {
    Attention: {
        "fa1": Impl(fa1.plans, NVIDIA),
        "fa2": Impl(fa2.plans, NVIDIA),
        "fa3": Impl(fa3.plans, ("hopper", "ampere", "ada")),
        "fa4": Impl(fa4.plans, ("hopper", "blackwell")),
        "cudnn": Impl(cudnn.plans, NVIDIA),
        "flashinfer": Impl(flashinfer.plans, NVIDIA),
        "aiter": Impl(amd.aiter_plans, ("cdna2", "cdna3")),
        "ck": Impl(amd.ck_plans, AMD),
        "triton": Impl(triton.plans),
        "unfused": Impl(unfused.plans),
        "naive": Impl(own_attention.naive_plans, NVIDIA),
        "tiled": Impl(own_attention.tiled_plans, NVIDIA),
        "mma": Impl(own_attention.mma_plans, NVIDIA),
        "wgmma": Impl(own_attention.wgmma_plans, ("hopper",)),
        **{name: Impl(partial(own_attention.decode_plans, name)) for name in own_attention.DECODE_IMPLS},
    },
    Gemm: {
        "cublas": Impl(gemm.plans, NVIDIA),
        "hipblaslt": Impl(gemm.plans, AMD),
        **{name: Impl(partial(own_linear.plans, name)) for name in LINEAR_TILES},
    },
    Elementwise: {"elementwise": Impl(elementwise.plans)},
    Experts: {"aiter": Impl(moe.tuned_plans, ("cdna3",)), "triton": Impl(moe.triton_plans)},
    FixedCost: {"engine": Impl(fixed_cost.plans)},
    Collective: {
        "nccl": Impl(collectives.nccl_plans, NVIDIA),
        "rccl": Impl(collectives.nccl_plans, AMD),
        "vllm": Impl(collectives.vllm_plans),
    },
}

# Absorbed MLA has kernels of its own.
LATENT_IMPLS = {
    "fa3": Impl(mla.fa3_plans, ("hopper",)),
    "flashmla": Impl(mla.flashmla_plans, ("hopper", "blackwell")),
    "aiter": Impl(mla.aiter_plans, ("cdna3",)),
    "triton": Impl(mla.triton_plans),
}

AMD_ATTENTION_NAMES = {"fa2": "ck", "hip": "aiter", "max": "aiter"}
VENDOR_GEMM_NAMES = ("cublas", "cutlass", "hipblaslt", "rocblas", "ck", "aiter")


def schedule(workload: Workload, gpu: Gpu, choice: KernelChoice) -> tuple[str, Iterable[Plan]]:
    """The name of the implementation that runs, and the plans that it may launch."""
    impls = LATENT_IMPLS if isinstance(workload, Attention) and workload.latent else IMPLS[type(workload)]
    able = [name for name, impl in impls.items() if gpu.architecture in impl.architectures]
    name = _impl_name(workload, gpu, choice) or able[0]
    if name not in impls:
        raise unknown("`impl`", name, able)
    if name not in able:
        raise InputError(f"`impl` {name} does not run on {gpu.name}; choose from {', '.join(able)}")
    if choice.engine and isinstance(workload, Attention):
        return name, engines.whole_call(name, impls[name].plans, workload, gpu, choice)
    return name, impls[name].plans(workload, gpu, choice)


def _impl_name(workload: Workload, gpu: Gpu, choice: KernelChoice) -> str | None:
    """The name asked for, as this GPU knows it. None leaves it to the first that the GPU can run."""
    name = choice.impl and choice.impl.strip().lower()
    if isinstance(workload, Gemm):
        return None if name in VENDOR_GEMM_NAMES else name
    if not isinstance(workload, Attention):
        return None if name in ("nccl", "rccl") and isinstance(workload, Collective) else name
    if workload.latent and choice.in_model_graph:  # a model's `impl` may have no MLA kernel for this GPU
        able = name in LATENT_IMPLS and gpu.architecture in LATENT_IMPLS[name].architectures
        name = name if able else None
    if not name and needs_generic_kernel(workload, gpu, choice):
        return "triton"
    if not name:
        return engines.backend(workload, gpu, choice.engine)
    return AMD_ATTENTION_NAMES.get(name, name) if gpu.arch.vendor == "amd" else name
