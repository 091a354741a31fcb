"""The calls that run torch's scaled GEMMs, and vLLM's quantised GEMMs and expert layers."""

import math
from collections.abc import Callable

from tilecast.model.launch import round_up
from tilecast.validate.measure.stopwatch import Call, Draw, Tensor

GROUP = 128  # values that share a scale, in AWQ and along each side of an fp8 block

Layer = Callable[[Tensor, Tensor], Tensor]  # takes the weights and indices of each token's experts


def _ones(like: Tensor, *shape: int) -> Tensor:
    import torch

    return torch.ones(shape, device=like.device)


def awq_weight(draw: Draw, n: int, k: int, *experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Values, scales and zeros. The bits are random, so they need no repacking into a kernel's own order."""
    import torch

    values = draw(*experts, k // 16, 8 * n, dtype="fp8").view(torch.int32)
    return values, draw(*experts, k // GROUP, n), draw(*experts, k // GROUP, n)


def _packed_zeros(zeros: Tensor) -> Tensor:
    """Marlin keeps each in four bits."""
    import torch

    *outer, n = zeros.shape
    return zeros.flatten().view(torch.int32)[: math.prod(outer) * n // 8].view(*outer, n // 8)


def scaled_mm(scales: str | None, x: Tensor, weight: Tensor) -> Call:
    import torch

    (m, k), n = x.shape, len(weight)
    if scales == "block":
        of_x = _ones(x, k // GROUP, m).T
        of_weight = _ones(x, n // GROUP, round_up(k // GROUP, 4))[:, : k // GROUP].T
    else:
        of_x, of_weight = _ones(x, m, 1), _ones(x, 1, n)
    return lambda: torch._scaled_mm(x, weight.T, of_x, of_weight, out_dtype=torch.bfloat16)


def cutlass(dtype: str, scales: str | None, x: Tensor, weight: Tensor) -> Call:
    import torch
    from vllm import _custom_ops as ops

    of_weight = _ones(x, 1) if scales == "tensor" else _ones(x, len(weight), 1)
    weight = weight.view(torch.int8) if dtype == "int8" else weight

    def call() -> Tensor:
        if dtype == "int8":
            narrow, of_x, _ = ops.scaled_int8_quant(x)
        else:
            narrow, of_x = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        return ops.cutlass_scaled_mm(narrow, weight.T, of_x, of_weight, x.dtype)

    return call


def deepgemm(x: Tensor, weight: Tensor) -> Call:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
    from vllm.utils.deep_gemm import fp8_gemm_nt

    n, k = weight.shape
    of_weight, result = _ones(x, n // GROUP, k // GROUP), x.new_empty(len(x), n)

    def call() -> None:
        narrow = per_token_group_quant_fp8(x, GROUP, column_major_scales=True, tma_aligned_scales=True)
        fp8_gemm_nt(narrow, (weight, of_weight), result)

    return call


def machete(x: Tensor, values: Tensor, scales: Tensor, zeros: Tensor) -> Call:
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    values = values.view(-1, scales.shape[1])
    return lambda: ops.machete_mm(x, values, scalar_types.uint4, None, scales, zeros, GROUP)


def marlin(x: Tensor, values: Tensor, scales: Tensor, zeros: Tensor) -> Call:
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    no_order, locks = marlin_utils.marlin_make_empty_g_idx(x.device), _marlin_locks(x)
    weight = values, scales, _packed_zeros(zeros), no_order, no_order
    sizes = scales.shape[1], x.shape[1]
    return lambda: marlin_utils.apply_gptq_marlin_linear(x, *weight, locks, scalar_types.uint4, *sizes, True)


def _marlin_locks(x: Tensor) -> Tensor:
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new

    return marlin_make_workspace_new(x.device, 4)


def marlin_experts(x: Tensor, *weights: Tensor) -> Layer:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.scalar_type import scalar_types

    up, up_scales, up_zeros, down, down_scales, down_zeros = weights
    matrices = up, down, None, None, up_scales, down_scales  # with no biases
    options = {"w1_zeros": _packed_zeros(up_zeros), "w2_zeros": _packed_zeros(down_zeros)}
    options |= {"workspace": _marlin_locks(x), "moe_sum": ops.moe_sum}
    return lambda *routes: fused_marlin_moe(x, *matrices, *routes, scalar_types.uint4.id, **options)


def triton_experts(scales: str | None, x: Tensor, up: Tensor, down: Tensor) -> Layer:
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    config = None
    if scales == "block":
        blocks = (_ones(x, len(w), w.shape[1] // GROUP, w.shape[2] // GROUP) for w in (up, down))
        config = fp8_w8a8_moe_quant_config(*blocks, block_shape=[GROUP, GROUP])
    elif scales:
        channels = (_ones(x, len(w), w.shape[1], 1) for w in (up, down))
        config = fp8_w8a8_moe_quant_config(*channels, per_act_token_quant=True)
    return lambda *routes: fused_experts(x, up, down, *routes, quant_config=config)
