"""One layer's attention as vLLM's backends make it on Hopper: the KV write, and then the kernel.

The scheduler's metadata serves every layer of a step, so it is not timed.
"""

from collections.abc import Callable
from functools import partial

from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention
from tilecast.validate.measure.serving.layout import Layout
from tilecast.validate.measure.stopwatch import Call, Draw, Prepare, Tensor, torch_dtype


def attention(work: Attention, choice: KernelChoice) -> Prepare:
    from vllm import _custom_ops as ops

    layout = _layout(work, choice)
    slots, scale, fp8 = layout.new_slots(), _scale(layout), work.kv_dtype == "fp8"
    attend, scales = _fa3(work, choice, layout, work.head_dim), scale.expand(work.batch, work.kv_heads)

    def prepare(draw: Draw) -> Call:
        q, k, v = (
            draw(work.tokens, heads, work.head_dim, dtype=work.dtype)
            for heads in (work.q_heads, work.kv_heads, work.kv_heads)
        )
        cache = draw(layout.pages, 2, layout.page_size, work.kv_heads, work.head_dim, dtype=work.kv_dtype)

        def call() -> Tensor:
            queries = ops.scaled_fp8_quant(q.flatten(1), scale)[0].view(q.shape) if fp8 else q
            ops.reshape_and_cache_flash(k, v, *cache.unbind(1), slots, "fp8" if fp8 else "auto", scale, scale)
            return attend(queries, *cache.unbind(1), q_descale=scales, k_descale=scales, v_descale=scales)

        return call

    return prepare


def mla(work: Attention, choice: KernelChoice) -> Prepare:
    from vllm import _custom_ops as ops

    layout = _layout(work, choice)
    slots, scale = layout.new_slots(), _scale(layout)
    dims = work.v_head_dim, work.head_dim - work.v_head_dim  # the latent, and RoPE's part
    attend = (_flashmla if choice.impl == "flashmla" else _fa3_mla)(work, choice, layout)

    def prepare(draw: Draw) -> Call:
        q = draw(work.tokens, work.q_heads, work.head_dim, dtype=work.kv_dtype)
        new = [draw(work.tokens, dim, dtype=work.dtype) for dim in dims]
        cache = draw(layout.pages, layout.page_size, work.head_dim, dtype=work.kv_dtype)

        def call() -> Tensor:
            ops.concat_and_cache_mla(*new, cache, slots, "fp8" if work.kv_dtype == "fp8" else "auto", scale)
            return attend(q, cache.unsqueeze(-2))

        return call

    return prepare


def _layout(work: Attention, choice: KernelChoice) -> Layout:
    assert choice.engine
    return Layout(work, choice.page_size or choice.engine.attention.page_size)


def _scale(layout: Layout) -> Tensor:
    return layout.lengths.new_ones(()).float()


def _fa3(work: Attention, choice: KernelChoice, layout: Layout, head_dim: int) -> Callable[..., Tensor]:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    assert choice.engine
    build, window = choice.engine.attention.fa3, (work.window - 1, 0) if work.window else (-1, -1)
    shared = {
        "max_seqlen_q": work.q_len,
        "max_seqlen_k": work.kv_len,
        "cu_seqlens_q": layout.q_starts,
        "causal": work.causal or work.q_len == 1,
        "window_size": window,
        "num_splits": build.graph_splits if work.tokens <= build.graph_tokens else 0,
    }
    metadata = get_scheduler_metadata(
        batch_size=work.batch,
        num_heads_q=work.q_heads,
        num_heads_kv=work.kv_heads,
        headdim=head_dim,
        headdim_v=work.v_head_dim,
        cache_seqlens=layout.lengths,
        qkv_dtype=torch_dtype(work.kv_dtype),
        page_size=layout.page_size,
        **shared,
    )
    batch = {"seqused_k": layout.lengths, "block_table": layout.page_table(), "scheduler_metadata": metadata}
    return partial(flash_attn_varlen_func, fa_version=3, **shared, **batch)


def _fa3_mla(work: Attention, choice: KernelChoice, layout: Layout) -> Callable[[Tensor, Tensor], Tensor]:
    """RoPE's part is passed as the head, and the latent as V with a second query."""
    latent = work.v_head_dim
    attend = _fa3(work, choice, layout, work.head_dim - latent)
    return lambda q, cache: attend(
        q[..., latent:], cache[..., latent:], cache[..., :latent], q_v=q[..., :latent]
    )


def _flashmla(work: Attention, choice: KernelChoice, layout: Layout) -> Callable[[Tensor, Tensor], Tensor]:
    from vllm.v1.attention.ops import flashmla

    batch = layout.page_table(), layout.lengths, work.v_head_dim
    if work.kv_dtype == "fp8":
        schedule = flashmla.get_mla_metadata_dense_fp8(layout.lengths, work.q_len * work.q_heads, 1)
        scale = _scale(layout).reshape(1)
        entry = partial(flashmla.flash_mla_with_kvcache_fp8, descale_q=scale, descale_k=scale)
    else:  # the first call fills this in
        entry, schedule = flashmla.flash_mla_with_kvcache, flashmla.get_mla_metadata()[:1]
    return lambda q, cache: entry(q.unflatten(0, (work.batch, -1)), cache, *batch, *schedule, causal=True)
