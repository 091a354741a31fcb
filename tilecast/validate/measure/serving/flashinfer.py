"""Calls of FlashInfer. A wrapper's `plan` serves every layer of a step, so it is not timed."""

from functools import cache, partial
from typing import Any

from tilecast.model.schedules.attention.split_kv import is_decode
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention
from tilecast.validate.measure.serving import layout as layouts
from tilecast.validate.measure.serving.layout import Layout, int32
from tilecast.validate.measure.stopwatch import Call, Draw, Prepare, Tensor, torch_dtype

WORKSPACE_BYTES = 512 * 2**20  # holds the splits' partial results


def attention(work: Attention, choice: KernelChoice) -> Prepare:
    """Decode runs on tensor cores with the `fa2` backend. Prefill takes the GPU's best backend."""
    import flashinfer

    heads = work.q_heads, work.kv_heads, work.head_dim
    options: dict[str, Any] = {
        "q_data_type": torch_dtype(work.dtype),
        "kv_data_type": torch_dtype(work.kv_dtype),
    }
    options["window_left"] = work.window - 1
    backend, page_size = "fa2" if is_decode(work) else "auto", choice.page_size or 1
    layout = Layout(work, page_size)
    paged = work.q_len == 1 or choice.page_size
    if paged:
        last_page_keys = int32([(keys - 1) % page_size + 1 for keys in layout.kv_lens])
        pages = layout.page_starts, layout.page_list(), last_page_keys
    if work.q_len == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            _workspace(), use_tensor_cores=True, backend=backend
        )
        wrapper.plan(*pages, *heads, page_size, **options)
    elif paged:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend=backend)
        wrapper.plan(layout.q_starts, *pages, *heads, page_size, causal=work.masked, **options)
    else:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(), backend=backend)
        wrapper.plan(
            layout.q_starts, layout.kv_starts, *heads, work.v_head_dim, causal=work.masked, **options
        )

    def prepare(draw: Draw) -> Call:
        q = draw(work.tokens, work.q_heads, work.head_dim, dtype=work.dtype)
        rows = (layout.pages, page_size) if paged else (layout.keys,)
        k, v = (
            draw(*rows, work.kv_heads, dim, dtype=work.kv_dtype) for dim in (work.head_dim, work.v_head_dim)
        )
        return partial(wrapper.run, q, (k, v)) if paged else partial(wrapper.run, q, k, v)

    return prepare


def mla(work: Attention, choice: KernelChoice) -> Prepare:
    import flashinfer

    layout, dtype = Layout(work, choice.page_size or 1), torch_dtype(work.dtype)
    dims = work.v_head_dim, work.head_dim - work.v_head_dim  # the latent, and RoPE's part
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace())
    batch = layout.q_starts, layout.page_starts, layout.page_list(), layout.lengths
    wrapper.plan(
        *batch, work.q_heads, *dims, layout.page_size, work.q_len > 1, work.head_dim**-0.5, dtype, dtype
    )

    def prepare(draw: Draw) -> Call:
        queries = [draw(work.tokens, work.q_heads, dim, dtype=work.dtype) for dim in dims]
        caches = [draw(layout.pages, layout.page_size, dim, dtype=work.dtype) for dim in dims]
        return partial(wrapper.run, *queries, *caches)

    return prepare


@cache
def _workspace() -> Tensor:
    import torch

    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=layouts.DEVICE)
