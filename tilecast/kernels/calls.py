"""The public calls: check the tensors, ask the model for the fastest variant, and launch it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilecast.errors import InputError, require_choice, require_sizes
from tilecast.kernels import flash_mma, flash_wgmma, flat_gemm, gemv, naive, paged, rope, split_kv, tiled
from tilecast.kernels.checks import (
    HEAD_AXES,
    LONGEST_AXIS,
    checked_device,
    require_angles,
    require_indices,
    require_pages,
    require_scales,
    require_shape,
)
from tilecast.kernels.driver import DTYPES, Tensor
from tilecast.model.schedules.choice import SPLIT_POLICIES, KernelChoice
from tilecast.model.schedules.own import linear as linear_schedule
from tilecast.model.schedules.own.paged import paged_grid
from tilecast.model.schedules.own.pick import Pick, dataflow, pick_attention
from tilecast.model.schedules.own.tiles import ATTENTION_TILES, LINEAR_TILES
from tilecast.model.workloads import Attention, Gemm, Sequences

Splits: TypeAlias = int | str | None
TileSizes: TypeAlias = tuple[int, int] | None

PREFILL_KERNELS: dict[str, Callable[..., None]] = {
    "naive": naive.run,
    "tiled": tiled.run,
    "mma": flash_mma.run,
    "wgmma": flash_wgmma.run,
}
# How far a score may lie from the unified maximum. Weights must be normal numbers in the inputs' type,
# and their sums over all the keys must fit in fp32.
SAFE_RANGES = {"bf16": (-60.0, 60.0), "fp16": (-9.0, 11.0)}
KEY_GRANULE = 32  # divides every decode tile, so a growing cache needs a new pick only this often


@dataclass(frozen=True)
class UnifiedMaxResult:
    output: Tensor
    _flags: Tensor

    @property
    def fallback_rows(self) -> int:
        """Rows, each one head of one query, that met a score outside the safe range. Waits for the GPU."""
        return int(self._flags.flatten(1).any(1).sum())


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    impl: str | None = None,
    tiles: TileSizes = None,
    splits: Splits = None,
) -> Tensor:
    """softmax(q k' / sqrt(head_dim)) v, on bf16 or fp16 tensors of [batch, length, heads, head_dim].

    K and V may have fewer heads than Q. A causal mask aligns to the last key, and a query that then sees
    no key gives zeros. `impl` is naive, tiled, mma, wgmma, split-kv or unified-max. `tiles` is
    (block_m, block_n). `splits` is a count, or a policy: best, fa2, fa3 or sequence-aware. Whatever is
    left as None is what the model predicts to be fastest.
    """
    pick = _pick(q, k, v, causal, impl, tiles, splits)
    out = q.new_empty(q.shape)
    if pick.impl in PREFILL_KERNELS:
        PREFILL_KERNELS[pick.impl](q, k, v, out, _reach(q, k, causal), pick.tiles)
    else:
        unified = (0.0, *SAFE_RANGES[DTYPES[str(q.dtype)]]) if pick.impl == "unified-max" else None
        split_kv.run(q, k, v, out, _reach(q, k, causal), pick.tiles, pick.splits, unified)
    return out


def unified_max_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    maximum: float = 0.0,
    safe_range: tuple[float, float] | None = None,
    splits: Splits = None,
) -> UnifiedMaxResult:
    """`attention` with one `maximum` for every row's softmax, and a count of the rows that fell back.

    A row falls back to the online softmax unless `score - maximum` stays inside `safe_range`, which is
    by default the widest that the type allows. The output is right either way.
    """
    pick = _pick(q, k, v, causal, "unified-max", None, splits)
    least, most = SAFE_RANGES[DTYPES[str(q.dtype)]]
    lowest, highest = safe_range or (least, most)
    if not least <= lowest < highest <= most:
        raise InputError(f"`safe_range` must rise, and for {q.dtype} lie within {least:g} to {most:g}")
    if not abs(maximum) < 1e6:
        raise InputError(f"`maximum` must be a score, less than a million in size, not {maximum}")
    out, unified = q.new_empty(q.shape), (maximum, lowest, highest)
    flags = split_kv.run(q, k, v, out, _reach(q, k, causal), pick.tiles, pick.splits, unified)
    return UnifiedMaxResult(out, flags)


def rope_attention(
    q: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cos: Tensor,
    sin: Tensor,
    fused: bool = True,
    splits: Splits = None,
) -> Tensor:
    """One decode step: rotates `q` and `k_new`, writes the caches' last token, and attends to the caches.

    `cos` and `sin` are float32, [head_dim / 2], for the new token's position. Element i of a head turns
    with element i + head_dim / 2. Unless `fused`, rotating and writing take a launch of their own.
    """
    checked_device(HEAD_AXES, q=q, k_new=k_new, v_new=v_new, k_cache=k_cache, v_cache=v_cache)
    pick = _pick(q, k_cache, v_cache, False, "split-kv", None, splits)
    batch, kv_len, kv_heads, head_dim = k_cache.shape
    for name, x, heads in (("q", q, q.shape[2]), ("k_new", k_new, kv_heads), ("v_new", v_new, kv_heads)):
        require_shape(name, x, (batch, 1, heads, head_dim), "for one new token")
    require_angles(q, cos=cos, sin=sin)
    out, new_token = q.new_empty(q.shape), (k_new, v_new, cos, sin)
    if not fused:
        q = rope.run(q, k_cache, v_cache, new_token)
    split_kv.run(
        q, k_cache, v_cache, out, kv_len, pick.tiles, pick.splits, None, new_token if fused else None
    )
    return out


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    window: int = 0,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Tensor:
    """One decode step's attention over a paged cache. `q` and the result are [batch, 1, heads, head_dim].

    Pages are [pages, page_size, kv_heads, head_dim], in `q`'s type or fp8 e4m3, and are multiplied by their
    scale. `page_table` [batch, most pages] and `kv_lens` [batch] are int32, and only the GPU reads them, so a
    captured graph serves any lengths. A query sees its last `window` keys, or all of them if that is 0.

    A length is cut to what its row of the table holds, keys on a page that does not exist are left out, and
    a query that sees no key gives zeros.
    """
    gpu = checked_device(HEAD_AXES, q=q).profile
    batch, _, q_heads, head_dim = q.shape
    require_shape("q", q, (batch, 1, q_heads, head_dim), "for one new token")
    require_pages(q, k_pages, v_pages)
    require_indices("page_table", page_table, ("batch", "most pages"), q)
    require_indices("kv_lens", kv_lens, ("batch",), q)
    require_sizes(0, window=window)
    require_scales(k_scale=k_scale, v_scale=v_scale)
    _, page_size, kv_heads, _ = k_pages.shape
    capacity = page_table.shape[1] * page_size
    if capacity > LONGEST_AXIS or batch * capacity > paged.MOST_KEYS:
        raise InputError(
            f"`page_table` may have room for {LONGEST_AXIS:,} keys in a row and {paged.MOST_KEYS:,} in all, "
            f"not {batch:,} rows of {capacity:,}"
        )
    dtype, reach = DTYPES[str(q.dtype)], min(int(window) or capacity, capacity)
    kv_dtype = dtype if k_pages.dtype == q.dtype else "fp8"
    fullest = Attention(
        (Sequences(batch, 1, reach),), q_heads, kv_heads, head_dim, head_dim, dtype=dtype, kv_dtype=kv_dtype
    )
    out, grid = q.new_empty(q.shape), paged_grid(fullest, gpu, KernelChoice())
    paged.run(q, k_pages, v_pages, out, page_table, kv_lens, reach, float(k_scale), float(v_scale), grid)
    return out


def linear(x: Tensor, weight: Tensor, impl: str | None = None, tiles: TileSizes = None) -> Tensor:
    """x @ weight', on bf16 or fp16 tensors of [m, k] and [n, k].

    `impl` is gemv, flat, flat-double or cublas. None picks by M, at the crossover points that the model
    predicts for this weight. `tiles` is (block_m, block_n).
    """
    gpu = checked_device(("rows", "k"), x=x, weight=weight).profile
    (m, k), n = x.shape, len(weight)
    require_shape("weight", weight, (n, k), "to match `x`")
    if impl is None:
        impl = "flat-double" if tiles else dataflow(n, k, gpu).impl(m)
    require_choice("impl", impl, (*LINEAR_TILES, "cublas"))
    if impl == "cublas":
        if tiles:
            raise InputError("cublas picks its own `tiles`; choose another `impl`")
        return x @ weight.T
    chosen = linear_schedule.tiles_for(impl, Gemm(m, n, k), gpu, _choice(impl, tiles, None))
    out = x.new_empty((m, n))
    (gemv if impl == "gemv" else flat_gemm).run(x, weight, out, chosen)
    return out


def _pick(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, impl: str | None, tiles: TileSizes, splits: Splits
) -> Pick:
    gpu = checked_device(HEAD_AXES, q=q, k=k, v=v).profile
    (batch, q_len, q_heads, head_dim), (_, kv_len, kv_heads, _) = q.shape, k.shape
    require_shape("k", k, (batch, kv_len, kv_heads, head_dim), "to match `q`")
    require_shape("v", v, k.shape, "to match `k`")
    if impl is not None:
        require_choice("impl", impl, ATTENTION_TILES)
    # Queries that see no key cost next to nothing, and the model does not take them.
    q_len = min(q_len, kv_len) if causal else q_len
    if q_len == 1:
        kv_len = math.ceil(kv_len / KEY_GRANULE) * KEY_GRANULE
    phase = "decode" if q_len == 1 else "prefill"
    work = Attention(
        (Sequences(batch, q_len, kv_len),), q_heads, kv_heads, head_dim, head_dim, phase, bool(causal)
    )
    return pick_attention(work, gpu, _choice(impl, tiles, splits))


def _choice(impl: str | None, tiles: Any, splits: Splits) -> KernelChoice:
    if tiles is not None and not (isinstance(tiles, tuple | list) and len(tiles) == 2):
        raise InputError(f"`tiles` must be (block_m, block_n), not {tiles!r}")
    block_m, block_n = tiles or (None, None)
    count, policy = (None, splits) if isinstance(splits, str) else (splits, None)
    sizes = {"splits": count, "block_m": block_m, "block_n": block_n}
    require_sizes(**{name: size for name, size in sizes.items() if size is not None})
    if policy is not None:
        require_choice("split_policy", policy, SPLIT_POLICIES)
    return KernelChoice(impl, splits=count, split_policy=policy, block_m=block_m, block_n=block_n)


def _reach(q: Tensor, k: Tensor, causal: bool) -> int:
    """The keys that the first query sees. Each later one sees one more."""
    return int(k.shape[1] - q.shape[1] + 1 if causal else k.shape[1])
