"""What every kernel computes, slowly and plainly, in NumPy's float64."""

from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Exact: TypeAlias = NDArray[np.float64]


def attention(q: ArrayLike, k: ArrayLike, v: ArrayLike, causal: bool = False) -> Exact:
    """softmax(q k' / sqrt(head_dim)) v, on arrays of [batch, length, heads, head_dim].

    A causal mask aligns to the last key. A query that sees no key gives zeros.
    """
    q, k, v = (np.asarray(x, np.float64).swapaxes(1, 2) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])
    q_len, kv_len = scores.shape[2:]
    visible = np.tri(q_len, kv_len, kv_len - q_len if causal else kv_len, dtype=bool)
    maximum = scores.max(axis=3, keepdims=True, where=visible, initial=-np.inf)
    weights = np.exp(scores - maximum, where=visible, out=np.zeros_like(scores))
    total = np.maximum(weights.sum(axis=3, keepdims=True), 1)  # below 1 only where no key is seen
    return np.asarray(weights @ v / total).swapaxes(1, 2)


def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    page_table: ArrayLike,
    kv_lens: ArrayLike,
    window: int = 0,
) -> Exact:
    """Each query against its last `window` keys, or all of them, but for those on no page."""
    q, k_pages, v_pages = (np.asarray(x, np.float64) for x in (q, k_pages, v_pages))
    out, (pages, page_size) = np.zeros_like(q), k_pages.shape[:2]
    for i, (row, length) in enumerate(
        zip(np.asarray(page_table, int), np.asarray(kv_lens, int), strict=True)
    ):
        keys = np.arange(np.clip(length, 0, len(row) * page_size))[-window:]
        page, slot = row[keys // page_size], keys % page_size
        exists = (page >= 0) & (page < pages)
        k, v = (x[page[exists], slot[exists]][None] for x in (k_pages, v_pages))
        out[i] = attention(q[i, None], k, v)[0]
    return out


def linear(x: ArrayLike, weight: ArrayLike) -> Exact:
    """[m, k] times the transpose of [n, k]."""
    return np.asarray(x, np.float64) @ np.asarray(weight, np.float64).T


def rope(x: ArrayLike, cos: ArrayLike, sin: ArrayLike) -> Exact:
    """Rotary position embedding as Llama has it: element i turns with element i + head_dim / 2."""
    low, high = np.split(np.asarray(x, np.float64), 2, axis=-1)
    cos, sin = np.asarray(cos, np.float64), np.asarray(sin, np.float64)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
