"""Schedules: what each kernel family launches for a workload. A new family is one file and one line here."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from tilecast.errors import InputError, require_choice, unknown
from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.architectures import Capability
from tilecast.model.launch import Plan
from tilecast.model.schedules import collectives, eager, elementwise, moe
from tilecast.model.schedules.attention import (
    amd,
    blackwell,
    cascade,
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
from tilecast.model.schedules.choice import LIBRARY_DEFAULTS, KernelChoice
from tilecast.model.schedules.gemm import engines as products
from tilecast.model.schedules.gemm import library as gemm
from tilecast.model.schedules.gemm import narrow, skinny, weight_only
from tilecast.model.schedules.own import attention as own_attention
from tilecast.model.schedules.own import layer_ops as own_layer_ops
from tilecast.model.schedules.own import linear as own_linear
from tilecast.model.schedules.own import paged as own_paged
from tilecast.model.schedules.own.tiles import LINEAR_TILES
from tilecast.model.workloads import Attention, Collective, Elementwise, Experts, Gemm, Workload

Schedule = Callable[[Any, Gpu, KernelChoice], Iterable[Plan]]

OWN = "own"  # each call as tilecast.kernels.Decoder makes it


class Impl(NamedTuple):
    plans: Schedule
    needs: Capability | None = None
    unless: Capability | None = None

    def runs_on(self, gpu: Gpu) -> bool:
        return (not self.needs or gpu.has(self.needs)) and not (self.unless and gpu.has(self.unless))


# For each workload, its implementations by name.
IMPLS: dict[type, dict[str, Impl]] = {
    Attention: {
        "fa1": Impl(fa1.plans, "cuda"),
        "fa2": Impl(fa2.plans, "cuda"),
        "fa3": Impl(fa3.plans, "cuda", unless="tcgen05"),
        "fa4": Impl(fa4.plans, "async_mma"),
        "cudnn": Impl(cudnn.plans, "cuda"),
        "flashinfer": Impl(flashinfer.plans, "cuda"),
        blackwell.GENERATED: Impl(blackwell.plans, "tcgen05"),
        "aiter": Impl(amd.aiter_plans, "mfma"),
        "ck": Impl(amd.ck_plans, "rocm"),
        "triton": Impl(triton.plans),
        "unfused": Impl(unfused.plans),
        "naive": Impl(own_attention.naive_plans, "cuda"),
        "tiled": Impl(own_attention.tiled_plans, "cuda"),
        "mma": Impl(own_attention.mma_plans, "cuda"),
        "wgmma": Impl(own_attention.wgmma_plans, "wgmma"),
        **{name: Impl(partial(own_attention.decode_plans, name)) for name in own_attention.DECODE_IMPLS},
        "paged": Impl(own_paged.plans),
        OWN: Impl(own_paged.plans),
    },
    Gemm: {
        "cublas": Impl(gemm.plans, "cuda"),
        "hipblaslt": Impl(gemm.plans, "rocm"),
        "cutlass": Impl(narrow.cutlass_plans, "async_mma"),
        "deepgemm": Impl(narrow.deepgemm_plans, "async_mma"),
        "machete": Impl(weight_only.machete_plans, "wgmma"),
        "marlin": Impl(weight_only.marlin_plans, "cuda"),
        "trtllm": Impl(weight_only.trtllm_plans, "cuda"),
        "skinny": Impl(skinny.plans, "rocm"),
        **{name: Impl(partial(own_linear.plans, name)) for name in LINEAR_TILES},
        OWN: Impl(own_linear.preloading_plans),
    },
    Elementwise: {
        "elementwise": Impl(elementwise.plans),
        OWN: Impl(own_layer_ops.plans),
        **{name: Impl(plans) for name, plans in eager.PLANS.items()},
    },
    Experts: {
        "aiter": Impl(moe.aiter_plans, "aiter_assembly"),
        "triton": Impl(moe.triton_plans),
        "marlin": Impl(moe.marlin_plans, "cuda"),
        "trtllm-gen": Impl(moe.trtllm_gen_plans, "tcgen05"),
        "triton-kernels": Impl(moe.triton_kernels_plans),
    },
    Collective: {
        "nccl": Impl(collectives.nccl_plans, "cuda"),
        "rccl": Impl(collectives.nccl_plans, "rocm"),
        "vllm": Impl(collectives.vllm_plans),
        "deepep": Impl(collectives.deepep_plans),
    },
}

# Absorbed MLA has kernels of its own.
LATENT_IMPLS = {
    "fa3": Impl(mla.fa3_plans, "wgmma"),
    "flashmla": Impl(mla.flashmla_plans, "async_mma"),
    "flashinfer": Impl(mla.flashinfer_plans, "cuda"),
    blackwell.GENERATED: Impl(blackwell.mla_plans, "tcgen05"),
    "aiter": Impl(amd.aiter_mla_plans, "aiter_assembly"),
    "triton": Impl(mla.triton_plans),
}

AMD_ATTENTION_NAMES = {"fa2": "ck", "hip": "aiter", "max": "aiter"}
VENDOR_GEMM_NAMES = ("cublas", "cutlass", "hipblaslt", "rocblas", "ck", "aiter")


def schedule(workload: Workload, gpu: Gpu, choice: KernelChoice) -> tuple[str, Iterable[Plan]]:
    """The name of the implementation that runs, and the plans that it may launch."""
    if (choice is LIBRARY_DEFAULTS and not isinstance(workload, Attention)) or (
        isinstance(workload, Gemm) and products.is_plain(workload, gpu, choice)
    ):  # most of a step's calls
        name, plans = _first_able(type(workload), gpu)
        return name, plans(workload, gpu, choice)
    impls = LATENT_IMPLS if isinstance(workload, Attention) and workload.latent else IMPLS[type(workload)]
    name = _impl_name(workload, gpu, choice) or _first_able(type(workload), gpu)[0]
    if name not in impls or not impls[name].runs_on(gpu):
        able = [name for name, impl in impls.items() if impl.runs_on(gpu)]
        if name not in impls:
            raise unknown("`impl`", name, able)
        raise InputError(f"`impl` {name} does not run on {gpu.name}; choose from {', '.join(able)}")
    if isinstance(workload, Attention):
        return name, _attention_plans(name, impls[name].plans, workload, gpu, choice)
    if isinstance(workload, Gemm | Experts):
        return name, products.whole_call(name, impls[name].plans, workload, gpu, choice)
    return name, impls[name].plans(workload, gpu, choice)


def _attention_plans(
    impl: str, plans: Schedule, work: Attention, gpu: Gpu, choice: KernelChoice
) -> Iterable[Plan]:
    if work.block_mask and impl != "triton":
        raise InputError(f"{impl} takes no `block_mask`; try `impl` triton, which stands for FlexAttention")
    if work.shared_prefix:
        plans = partial(cascade.plans, impl, plans)
    if choice.engine:
        return engines.whole_call(choice.engine, impl, plans, work, gpu, choice)
    return plans(work, gpu, choice)


@lru_cache(maxsize=256)
def _first_able(workload: type, gpu: Gpu) -> tuple[str, Schedule]:
    return next((name, impl.plans) for name, impl in IMPLS[workload].items() if impl.runs_on(gpu))


def require_attention_impl(name: str) -> None:
    require_choice("impl", name.strip().lower(), IMPLS[Attention] | LATENT_IMPLS | AMD_ATTENTION_NAMES)


def _impl_name(workload: Workload, gpu: Gpu, choice: KernelChoice) -> str | None:
    """The name asked for, as this GPU knows it. None leaves it to the first that the GPU can run."""
    name = choice.impl and choice.impl.strip().lower()
    if isinstance(workload, Gemm | Experts) and not name:
        return products.rule_for(workload, gpu, choice).impl
    if isinstance(workload, Gemm):
        # Any vendor's name means the GPU's own library, but an engine has CUTLASS kernels of its own.
        engines_own = name == "cutlass" and products.rule_for(workload, gpu, choice).impl == name
        return None if name in VENDOR_GEMM_NAMES and not engines_own else name
    if not isinstance(workload, Attention):
        return None if name in ("nccl", "rccl") and isinstance(workload, Collective) else name
    if workload.latent and choice.in_model_graph:
        # A model's `impl` may have no MLA kernel for this GPU, and then serves only its prompts.
        name = name if name in LATENT_IMPLS and LATENT_IMPLS[name].runs_on(gpu) else None
    if not name and needs_generic_kernel(workload, gpu, choice):
        return "triton"
    if not name and workload.shared_prefix and not choice.engine:
        return "flashinfer" if gpu.has("cuda") else "triton"
    if not name:
        return engines.backend(workload, gpu, choice)
    return AMD_ATTENTION_NAMES.get(name, name) if gpu.arch.vendor == "amd" else name
