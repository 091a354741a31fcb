"""Attention and linear kernels in numba.cuda, on torch's CUDA tensors and its current stream."""

from importlib.util import find_spec

if find_spec("numba_cuda") is None:
    raise ImportError("tilecast's kernels need numba-cuda: pip install 'tilecast[gpu]'")

from tilecast.kernels import reference
from tilecast.kernels.calls import (
    SAFE_RANGES,
    UnifiedMaxResult,
    attention,
    linear,
    paged_attention,
    rope_attention,
    unified_max_attention,
)
from tilecast.kernels.decoder import Decoder

__all__ = [
    "SAFE_RANGES",
    "Decoder",
    "UnifiedMaxResult",
    "attention",
    "linear",
    "paged_attention",
    "reference",
    "rope_attention",
    "unified_max_attention",
]
