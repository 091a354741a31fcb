"""Every variant of every kernel that the public calls can launch."""

from itertools import product

from tilecast.kernels import (
    combine,
    flash_mma,
    flash_wgmma,
    flat_gemm,
    gemv,
    layer_ops,
    naive,
    paged,
    paged_combine,
    rope,
    split_kv,
    tiled,
)
from tilecast.kernels.compiler import HOPPER, PTX_TYPES, Capability, Kernel, cached_cubin
from tilecast.model.schedules.own.layer_ops import NORM_LOADS
from tilecast.model.schedules.own.paged import paged_tiles
from tilecast.model.schedules.own.tiles import ATTENTION_TILES, HEAD_DIMS, LINEAR_TILES, CombineTiles


def variants(capability: Capability) -> list[Kernel]:
    """Those that take longest to compile come first."""
    return [
        *(split_kv.build(tiles, True, False) for tiles in ATTENTION_TILES["unified-max"]),
        *(
            split_kv.build(tiles, False, fused)
            for tiles in ATTENTION_TILES["split-kv"]
            for fused in (True, False)
        ),
        *(flash_wgmma.build(tiles) for tiles in ATTENTION_TILES["wgmma"] if capability == HOPPER),
        *(paged.build(paged_tiles(*case)[0]) for case in product(HEAD_DIMS, (8, 16), (1, 2))),
        *map(flash_mma.build, ATTENTION_TILES["mma"]),
        *map(tiled.build, ATTENTION_TILES["tiled"]),
        *(kernel for tiles in ATTENTION_TILES["naive"] for kernel in naive.build(tiles)),
        *map(flat_gemm.build, LINEAR_TILES["flat"] + LINEAR_TILES["flat-double"]),
        *(flat_gemm.build(tiles, True) for tiles in LINEAR_TILES["flat-double"]),
        *map(gemv.build, LINEAR_TILES["gemv"]),
        *(combine.build(CombineTiles(head_dim)) for head_dim in HEAD_DIMS),
        *map(rope.build, HEAD_DIMS),
        *map(paged_combine.build, HEAD_DIMS),
        *map(layer_ops.build_rope, HEAD_DIMS),
        *map(layer_ops.build_add_norm, NORM_LOADS),
        layer_ops.EMBED,
        layer_ops.SWIGLU,
    ]


def compile_variant(capability: Capability, index: int) -> None:
    """Fills the cache for one variant. It goes by number because closures cannot cross between processes."""
    for dtype in PTX_TYPES:
        cached_cubin(variants(capability)[index], dtype, capability)
