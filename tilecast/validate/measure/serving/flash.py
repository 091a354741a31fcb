"""Calls of FlashAttention-3, and of FlashAttention-2's entry for sequences that differ in length."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from tilecast.errors import InputError
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention
from tilecast.validate.measure.serving.layout import Layout
from tilecast.validate.measure.stopwatch import Call, Draw, Prepare

FA3_MODULES = ("flash_attn_interface", "fa3_fwd_interface")  # of its authors' build, and of `fa3-fwd`


def fa3_interface() -> ModuleType:
    for name in FA3_MODULES:
        if find_spec(name):
            return import_module(name)
    raise InputError("FlashAttention-3 is not installed; build it from its source, or pip install fa3-fwd")


def fa3(work: Attention, choice: KernelChoice) -> Prepare:
    """Its entry for a cache, unless the queries differ in length. It is given no scheduler metadata."""
    library, layout = fa3_interface(), Layout(work, choice.page_size or 1)
    options = {"causal": work.causal, "window_size": (work.window - 1, 0) if work.window else (-1, -1)}
    if work.tokens < work.batch * work.q_len and not choice.page_size:
        entry = partial(library.flash_attn_varlen_func, num_splits=choice.splits or 1, **options)
        return partial(_packed, entry, work, layout)

    rows, cache = (work.batch, work.q_len), (work.batch, work.kv_len)
    more = {"cache_seqlens": layout.lengths} if len(work.sequences) > 1 or choice.page_size else {}
    if choice.page_size:
        cache, more["page_table"] = (layout.pages, choice.page_size), layout.page_table()
    if ragged := work.tokens < work.batch * work.q_len:
        more |= {"cu_seqlens_q": layout.q_starts, "max_seqlen_q": work.q_len}

    def prepare(draw: Draw) -> Call:
        q = draw(*([work.tokens] if ragged else rows), work.q_heads, work.head_dim, dtype=work.dtype)
        k, v = (
            draw(*cache, work.kv_heads, dim, dtype=work.dtype) for dim in (work.head_dim, work.v_head_dim)
        )
        return partial(
            library.flash_attn_with_kvcache, q, k, v, num_splits=choice.splits or 0, **options, **more
        )

    return prepare


def fa2(work: Attention, choice: KernelChoice) -> Prepare:
    import torch

    def entry(*arguments: object) -> object:
        window = {"window_size_left": work.window - 1, "window_size_right": 0} if work.window else {}
        return torch.ops.aten._flash_attention_forward(*arguments, 0.0, work.causal, False, **window)

    return partial(_packed, entry, work, Layout(work))


def _packed(entry: Callable[..., object], work: Attention, layout: Layout, draw: Draw) -> Call:
    """All the sequences' tokens lie end to end."""
    q = draw(work.tokens, work.q_heads, work.head_dim, dtype=work.dtype)
    k, v = (
        draw(layout.keys, work.kv_heads, dim, dtype=work.dtype) for dim in (work.head_dim, work.v_head_dim)
    )
    return partial(entry, q, k, v, layout.q_starts, layout.kv_starts, work.q_len, work.kv_len)
