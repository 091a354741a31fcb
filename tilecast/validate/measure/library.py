"""The library kernels that we time, as torch reaches them.

Attention tensors are [batch, length, heads, head_dim] unless a function says otherwise.
"""

from tilecast.validate.measure.stopwatch import Call, Tensor


def fa2(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, window: int = 0) -> Tensor:
    """FlashAttention-2, torch's flash backend. Masks align to the last key."""
    return _fa2_forward(q, k, v, causal, window)[0]


def fa2_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int = 0) -> Call:
    """Runs the forward pass now, and returns the call that makes the backward pass alone."""
    import torch

    out, log_sum_exp, seed, offset, _ = _fa2_forward(q, k, v, causal, window)
    lengths = (None, None, q.shape[1], k.shape[1])
    return lambda: torch.ops.aten._flash_attention_backward(
        grad, q, k, v, out, log_sum_exp, *lengths, 0.0, causal, seed, offset, **_window(window)
    )


def fa2_unsplit(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Call:
    """The call to FA2's variable-length entry, which never splits the keys of two or more queries."""
    import torch

    sequences = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    lengths = (sequences * q.shape[1], sequences * k.shape[1], q.shape[1], k.shape[1])
    tokens = [x.flatten(0, 1) for x in (q, k, v)]
    return lambda: torch.ops.aten._flash_attention_forward(*tokens, *lengths, 0.0, causal, False)


def _fa2_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int) -> Tensor:
    # scaled_dot_product_attention has no window, and aligns its mask to the first key.
    import torch

    lengths = (None, None, q.shape[1], k.shape[1])
    return torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, causal, False, **_window(window))


def _window(window: int) -> dict[str, int]:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


def fa2_with_rope(q: Tensor, k_new: Tensor, v_new: Tensor, k: Tensor, v: Tensor, *turns: Tensor) -> Tensor:
    """Rotates a new token by `turns`, its cosines and sines, puts it last in the caches, and attends."""
    import torch

    def rotated(x: Tensor) -> Tensor:
        (low, high), (cos, sin) = x.chunk(2, dim=-1), turns
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

    k[:, -1:], v[:, -1:] = rotated(k_new), v_new
    return fa2(rotated(q), k, v)


def cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """torch's cuDNN backend. Its mask aligns to the first key, so `causal` needs equal lengths."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def cudnn_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Call:
    """Runs the forward pass now, and returns the call that makes the backward pass alone."""
    import torch

    grad, q, k, v = (x.transpose(1, 2) for x in (grad, q, k, v))
    forward = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal)
    out, log_sum_exp, *lengths, seed, offset, _ = forward
    return lambda: torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        grad, q, k, v, out, log_sum_exp, seed, offset, None, *lengths, 0.0, causal
    )


def unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Matmul, scale, softmax, matmul. Takes [batch, heads, length, head_dim], which needs no copies."""
    scores = (q @ k.mT) * q.shape[-1] ** -0.5
    return scores.softmax(-1) @ v


def cublas(x: Tensor, weight: Tensor) -> Tensor:
    """[m, k] times the transpose of [n, k], in 16 bits."""
    from torch.nn.functional import linear

    return linear(x, weight)


def cublas_fp8(x: Tensor, weight: Tensor) -> Call:
    """The call that makes the same product in fp8, with per-tensor scales and a bf16 result."""
    import torch

    scale = torch.ones((), device=x.device)
    return lambda: torch._scaled_mm(x, weight.T, scale, scale, out_dtype=torch.bfloat16)
