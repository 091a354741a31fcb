"""Quantised GEMMs and expert layers: torch's scaled products, and vLLM's kernels where it is installed."""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.architectures import Capability
from tilecast.model import calls
from tilecast.model.dtypes import has_tensor_cores, usual_scales
from tilecast.model.estimate import Estimate
from tilecast.model.launch import round_up
from tilecast.model.workloads import Experts, Gemm
from tilecast.validate.measure import quantised
from tilecast.validate.measure.stopwatch import Call, Draw, Tensor
from tilecast.validate.measure.trials import GemmTrial, Trial

MOST_FLOPS = 1.5e12

# A layer's weights as n and k: QKV, output, gate with up, and down.
LAYERS = {
    "Llama-3.2-1B": ((3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)),
    "Qwen3-4B": ((6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728)),
    "Qwen2.5-7B": ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)),
    "Llama-3.1-8B": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    "Qwen2.5-14B": ((7168, 5120), (5120, 5120), (27648, 5120), (5120, 13824)),
    "Qwen3-32B": ((10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)),
    "Llama-3.1-70B": ((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),
    "Llama-3.1-70B, TP 8": ((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)),
}
WEIGHTS = sorted({weight for layer in LAYERS.values() for weight in layer})

# The hidden size, one GPU's share of an expert's width, the experts, and how many a token takes.
EXPERT_LAYERS = {
    "OLMoE": (2048, 1024, 64, 8),
    "Qwen1.5-MoE": (2048, 1408, 60, 4),
    "DeepSeek-V2-Lite": (2048, 1408, 64, 6),
    "Qwen3-30B-A3B": (2048, 768, 128, 8),
    "Qwen3.5-35B-A3B": (2048, 512, 256, 8),
    "Qwen3-235B-A22B, TP 4": (4096, 384, 128, 8),
    "Mixtral-8x7B": (4096, 14336, 8, 2),
    "Mixtral-8x7B, TP 4": (4096, 3584, 8, 2),
    "Phi-3.5-MoE, TP 2": (4096, 3200, 16, 2),
    "Llama-4-Scout, TP 4": (5120, 2048, 16, 1),
    "DeepSeek-V3, TP 8": (7168, 256, 256, 8),
}


class Timeable(NamedTuple):
    """A kernel with its types."""

    impl: str
    dtype: str
    weight_dtype: str
    scales: str | None = None
    engine: str | None = "vllm"

    def runs_on(self, gpu: Gpu) -> bool:
        hoppers = self.impl == "machete" or (self.scales == "block" and self.impl != "triton")
        needs: Capability = "wgmma" if hoppers else "async_mma" if self.impl == "cutlass" else "cuda"
        return gpu.has(needs) and has_tensor_cores(gpu, self.dtype)

    @property
    def row_multiple(self) -> int:
        return 4 if (self.impl, self.scales) == ("cublas", "block") else 1

    def __str__(self) -> str:
        scales, engine = (
            f"{self.scales}-scaled " if self.scales else "",
            f" in {self.engine}" if self.engine else "",
        )
        return f"{self.impl}{engine} with {self.dtype} and {scales}{self.weight_dtype} weights"


GEMM_KERNELS = (
    *(Timeable("cublas", "fp8", "fp8", scales, None) for scales in ("channel", "block")),
    *(Timeable("cutlass", "fp8", "fp8", scales) for scales in ("tensor", "channel")),
    Timeable("cutlass", "int8", "int8", "channel"),
    Timeable("deepgemm", "fp8", "fp8", "block"),
    *(Timeable(impl, "bf16", "int4") for impl in ("machete", "marlin")),
)
EXPERT_KERNELS = (
    Timeable("triton", "bf16", "bf16"),
    *(Timeable("triton", "fp8", "fp8", scales) for scales in ("channel", "block")),
    Timeable("marlin", "bf16", "int4"),
)


@dataclass(frozen=True, kw_only=True)
class ScaledGemmTrial(GemmTrial):
    """With an engine, the activations start in 16 bits and their quantisation is timed too."""

    table = "gemm-quantised"

    weight_dtype: str
    scales: str | None = None
    engine: str | None = None

    @property
    def library(self) -> str:
        return "vLLM" if self.engine else "torch"

    @property
    def is_own(self) -> bool:
        return False

    def predict(self, gpu: Gpu) -> Estimate:
        return calls.gemm(gpu=gpu, **_given(self))

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        x = draw(self.m, self.k, dtype="bf16" if self.engine else self.dtype)
        if self.weight_dtype == "int4":
            return x, *quantised.awq_weight(draw, self.n, self.k)
        return x, draw(self.n, self.k, dtype="fp8")

    def bind(self, *inputs: Tensor) -> Call:
        if not self.engine:
            return quantised.scaled_mm(self.scales, *inputs)
        if self.weight_dtype == "int4":
            return (quantised.machete if self.impl == "machete" else quantised.marlin)(*inputs)
        if self.scales == "block":
            return quantised.deepgemm(*inputs)
        return quantised.cutlass(self.dtype, self.scales, *inputs)


@dataclass(frozen=True, kw_only=True)
class ExpertsTrial(Trial):
    """One of vLLM's expert layers, from the router's random logits to the weighted sum."""

    table = "experts"

    tokens: int
    hidden: int
    inter: int
    experts: int
    topk: int
    weight_dtype: str
    scales: str | None = None
    engine: str = "vllm"

    @property
    def library(self) -> str:
        return "vLLM"

    @property
    def is_own(self) -> bool:
        return False

    def predict(self, gpu: Gpu) -> Estimate:
        return calls.experts(gpu=gpu, **_given(self))

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        tensors = [draw(self.tokens, self.hidden), draw(self.tokens, self.experts)]
        for n, k in ((2 * self.inter, self.hidden), (self.hidden, self.inter)):
            if self.weight_dtype == "int4":
                tensors += quantised.awq_weight(draw, n, k, self.experts)
            else:
                tensors.append(draw(self.experts, n, k, dtype=self.weight_dtype))
        return tuple(tensors)

    def bind(self, *inputs: Tensor) -> Call:
        from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

        x, logits, *weights = inputs
        layer = (
            quantised.marlin_experts(x, *weights)
            if self.impl == "marlin"
            else quantised.triton_experts(self.scales, x, *weights)
        )
        return lambda: layer(*fused_topk(x, logits, self.topk, renormalize=True)[:2])


def product_trials(gpu: Gpu, seed: int, each: int) -> list[Trial]:
    """`each` shapes of every kernel that this GPU can run. Rows are log-uniform, half powers of two."""
    sample = random.Random(seed)

    def rows(row_flops: int) -> int:
        exponent = sample.uniform(0, 13)
        drawn = 2 ** round(exponent) if sample.random() < 0.5 else round(2**exponent)
        return int(min(drawn, MOST_FLOPS // row_flops))

    def gemm(kernel: Timeable) -> Trial:
        n, k = sample.choice(WEIGHTS)
        return ScaledGemmTrial(m=round_up(rows(2 * n * k), kernel.row_multiple), n=n, k=k, **kernel._asdict())

    def layer(kernel: Timeable) -> Trial:
        hidden, inter, experts, topk = sample.choice(list(EXPERT_LAYERS.values()))
        tokens = rows(6 * topk * hidden * inter)
        return ExpertsTrial(
            tokens=tokens, hidden=hidden, inter=inter, experts=experts, topk=topk, **kernel._asdict()
        )

    makers = [(gemm, kernel) for kernel in GEMM_KERNELS] + [(layer, kernel) for kernel in EXPERT_KERNELS]
    return list(
        dict.fromkeys(make(kernel) for make, kernel in makers if kernel.runs_on(gpu) for _ in range(each))
    )


def trial_of(estimate: Estimate, engine: str | None) -> Trial:
    """The trial that runs what was predicted."""
    work = estimate.workload
    assert isinstance(work, Gemm | Experts)
    scales = work.scales or usual_scales(work.weight_dtype)
    kernel = Timeable(estimate.impl, work.dtype, work.weight_dtype, scales, engine)
    kernels = GEMM_KERNELS if isinstance(work, Gemm) else EXPERT_KERNELS
    if kernel not in kernels or not kernel.runs_on(estimate.gpu):
        able = "; ".join(str(one) for one in kernels if one.runs_on(estimate.gpu))
        raise InputError(f"{kernel} cannot be timed here. These can: {able or 'none'}")
    if isinstance(work, Gemm):
        return ScaledGemmTrial(m=work.m, n=work.n, k=work.k, **kernel._asdict())
    if work.routing != "uniform" or work.ep > 1:
        raise InputError("an expert layer can be timed only with a uniform `routing` and no `ep`")
    sizes = {name: getattr(work, name) for name in ("tokens", "hidden", "inter", "experts", "topk")}
    return ExpertsTrial(**sizes, **kernel._asdict())


def _given(trial: Trial) -> dict[str, Any]:
    return {name: value for name, value in trial.cells.items() if value is not None}
