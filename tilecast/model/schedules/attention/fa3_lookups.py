"""The trips to L2 that each variant of FlashAttention-3 waits for outside its main loop.

The source says where a variant waits. How many trips each wait is worth was read from our timings.
"""

from math import ceil
from typing import NamedTuple

from tilecast.hw_profiles.engine import Fa3Build
from tilecast.model.launch import smaller
from tilecast.model.schedules.attention.fa3_scheduler import WALK_TRIPS, WARP_SEQUENCES
from tilecast.model.schedules.attention.fa3_tiles import WARPGROUP_ROWS
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.workloads import Attention

# Before a block's first tile.
DESCRIPTOR_TRIPS = 7  # TMA fetches its tensor maps
FIRST_TRANSPOSE_TRIPS = 3  # in fp8, V passes through one more buffer
CLUSTER_TRIPS = 8  # both blocks must be running before either loads
# Between two tiles.
PACKED_TRIPS = 5  # packed rows of Q and O cannot use TMA, so they do not move under the tile before
VARLEN_TRIPS = 3  # the next tile's sequence, its place in the batch and its lengths
GATHERED_BYTES_PER_TRIP = 11 * 1024  # a lone warpgroup has no work to do while its first keys are gathered
TRANSPOSE_TRIPS = 3  # nor, in fp8, while V is transposed
# In every tile.
SPLIT_TRIPS = 2  # the sequence's own count of splits, before the loop and again after it


class Variant(NamedTuple):
    """How the kernel was compiled."""

    packed: bool  # the query heads of a KV head are rows of one tile
    varlen: bool  # it reads each sequence's lengths
    gathered: bool  # its pages are too small for TMA
    split: bool
    paired: bool  # two blocks form a cluster


def lookups(work: Attention, build: Fa3Build, tiles: Tiles, variant: Variant, waves: float) -> float:
    """Of an average tile."""
    fp8 = work.dtype == "fp8"
    once = (
        DESCRIPTOR_TRIPS * (not variant.gathered)
        + FIRST_TRANSPOSE_TRIPS * fp8
        + CLUSTER_TRIPS * variant.paired
    )
    if variant.varlen:  # in all, each block walks the whole batch to find its tiles' sequences
        once += (work.batch - 1) // WARP_SEQUENCES * (WALK_TRIPS if build.sorts_batch else 1)
    between: float = PACKED_TRIPS * variant.packed
    if (
        variant.gathered and tiles.block_m == WARPGROUP_ROWS
    ):  # its few rows of Q take no time, but its keys do
        first_bytes = smaller(tiles.block_n * work.key_bytes, work.kv_bytes / (work.batch * work.kv_heads))
        between = first_bytes / GATHERED_BYTES_PER_TRIP + TRANSPOSE_TRIPS * fp8
    if work.latent:  # its rows are so wide that Q and O have no buffers to spare
        rows = smaller(tiles.block_m, work.tokens * work.group / work.batch)
        between += 2 * rows * (work.head_dim + work.v_head_dim) / GATHERED_BYTES_PER_TRIP
    between += VARLEN_TRIPS * variant.varlen
    return (
        once / ceil(waves)
        + between * (1 - smaller(1.0, 1 / waves))
        + SPLIT_TRIPS * (variant.varlen and variant.split)
    )
