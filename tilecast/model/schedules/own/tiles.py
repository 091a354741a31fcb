"""The tiles of tilecast's own kernels, and what a block of each needs. The kernels are built from these.

Register counts are those of the kernels as compiled for Hopper. They move a little between CUDA versions.
"""

from dataclasses import dataclass, replace

from tilecast.model.launch import ceil_div, next_power_of_two

WARP = 32
WARPGROUP_ROWS = 64  # of a tile, for each four warps that issue wgmma together
REGS_PER_SM = 65536
HALF_BYTES = 2
HEAD_DIMS = (64, 128)


@dataclass(frozen=True)
class Tiles:
    depth: int  # of a product: the head dim, or a linear layer's step along K
    block_m: int  # query rows, or rows of a linear layer's input
    block_n: int  # keys, or rows of its weight
    warps: int
    stages: int
    regs: int

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def smem_bytes(self) -> int:
        """A tile of queries, and for each stage one of keys and one of values."""
        return HALF_BYTES * self.depth * (self.block_m + 2 * self.stages * self.block_n)


class NaiveTiles(Tiles):
    @property
    def smem_bytes(self) -> int:
        """Each thread's maximum and total, in the softmax."""
        return 8 * self.threads


class TiledTiles(Tiles):
    @property
    def smem_bytes(self) -> int:
        """Queries as they come. Keys, values and weights in fp32."""
        return HALF_BYTES * self.depth * self.block_m + 4 * self.block_n * (2 * self.depth + self.block_m)


class WgmmaTiles(Tiles):
    """One warpgroup produces. It hands most of its registers to the others, which consume."""

    @property
    def consumers(self) -> int:
        return self.block_m // WARPGROUP_ROWS

    @property
    def consumer_regs(self) -> int:
        return 232 if self.consumers == 2 else 160

    @property
    def producer_regs(self) -> int:
        return self.regs - self.consumers * (self.consumer_regs - self.regs)

    @property
    def q_in_registers(self) -> bool:
        """Three consumers have no registers to spare for it."""
        return self.consumers == 2

    @property
    def q_buffers(self) -> int:
        """The output leaves through a buffer of queries that is no longer read."""
        return 1 if self.q_in_registers else 2

    @property
    def buffer_bytes(self) -> int:
        return HALF_BYTES * self.depth * (self.q_buffers * self.block_m + 2 * self.stages * self.block_n)

    @property
    def smem_bytes(self) -> int:
        """Two barriers for each stage and for the queries, and the producer's note."""
        return self.buffer_bytes + 16 * (self.stages + 2)

    def first_row(self, q_len: int) -> int:
        """Whole warpgroups of padding go before the queries, as under a mask the first tile costs least."""
        return -(-q_len % self.block_m // WARPGROUP_ROWS * WARPGROUP_ROWS)

    def jobs(self, heads: int, q_len: int, kv_len: int, causal: bool, sms: int) -> tuple[int, int]:
        """How many heads run in order, so that their keys stay in L2, and the query tiles in each job.

        Those jobs are alike. Where a mask makes tiles uneven, one is a head's i-th tile from the end and
        the next head's i-th from the start. The other heads then end the launch with about two tiles per
        SM, longest first, so that all SMs finish together.
        """
        if causal and 2 * q_len > kv_len:
            return max(0, heads - ceil_div(2 * sms, ceil_div(q_len, self.block_m))) // 2 * 2, 2
        return heads, 1


class GemvTiles(Tiles):
    """A stage is one 16-byte load in flight, by each thread from each row of the weight."""

    @property
    def smem_bytes(self) -> int:
        """Each warp's sums."""
        return 4 * self.warps * self.block_m * self.block_n


class FlatTiles(Tiles):
    @property
    def smem_bytes(self) -> int:
        return HALF_BYTES * self.stages * self.depth * (self.block_m + self.block_n)


@dataclass(frozen=True)
class CombineTiles:
    """Several lanes may share four columns of a row, each with its own splits."""

    head_dim: int
    threads: int = 128
    loads: int = 8  # splits that a lane has in flight
    regs: int = 112

    def lanes_sharing(self, splits: int) -> int:
        return min(WARP, next_power_of_two(ceil_div(splits, self.loads)))

    def blocks(self, rows: int, splits: int) -> int:
        return ceil_div(rows * self.head_dim // 4 * self.lanes_sharing(splits), self.threads)


# Head dim, block_m, block_n, warps, stages and registers.
_DECODE = (
    Tiles(128, 16, 128, 8, 2, 144),
    Tiles(128, 16, 64, 4, 2, 144),
    Tiles(128, 16, 32, 2, 3, 144),
    Tiles(64, 16, 256, 8, 2, 128),
    Tiles(64, 16, 128, 4, 2, 128),
    Tiles(64, 16, 64, 4, 3, 104),
)
ATTENTION_TILES: dict[str, tuple[Tiles, ...]] = {
    "naive": (NaiveTiles(128, 1, 128, 4, 1, 56), NaiveTiles(64, 1, 64, 2, 1, 56)),
    "tiled": (TiledTiles(128, 64, 16, 2, 1, 208), TiledTiles(64, 64, 16, 2, 1, 144)),
    "mma": (
        Tiles(128, 128, 64, 4, 1, 255),
        Tiles(128, 128, 32, 4, 1, 255),
        Tiles(128, 64, 64, 4, 1, 168),
        Tiles(128, 64, 128, 4, 1, 240),
        Tiles(64, 128, 64, 4, 1, 232),
        Tiles(64, 128, 128, 4, 1, 255),
        Tiles(64, 64, 64, 4, 1, 128),
        Tiles(64, 64, 128, 4, 1, 168),
    ),
    "wgmma": (
        WgmmaTiles(128, 128, 128, 12, 3, 168),
        WgmmaTiles(128, 192, 80, 16, 3, 128),
        WgmmaTiles(128, 128, 64, 12, 4, 168),
        WgmmaTiles(64, 128, 128, 12, 4, 168),
        WgmmaTiles(64, 192, 128, 16, 4, 128),
    ),
    "split-kv": _DECODE,
    "unified-max": tuple(replace(tiles, regs=tiles.regs + 16) for tiles in _DECODE),
}

# The step along K, block_m, block_n, warps, stages and registers.
_FLAT = (
    FlatTiles(1024, 8, 16, 8, 2, 56),
    FlatTiles(512, 8, 16, 4, 2, 64),
    FlatTiles(512, 16, 32, 4, 2, 88),
    FlatTiles(512, 32, 32, 4, 2, 112),
    FlatTiles(256, 64, 32, 4, 2, 152),
    FlatTiles(256, 64, 16, 4, 2, 96),
    FlatTiles(128, 64, 16, 2, 2, 96),
)
LINEAR_TILES: dict[str, tuple[Tiles, ...]] = {
    "gemv": (
        GemvTiles(4096, 1, 4, 8, 2, 64),
        GemvTiles(4096, 2, 4, 8, 2, 80),
        GemvTiles(4096, 4, 4, 8, 2, 96),
        GemvTiles(2048, 8, 4, 8, 1, 128),
    ),
    "flat": tuple(replace(tiles, stages=1) for tiles in _FLAT),
    "flat-double": _FLAT,
}


def choices(impl: str, head_dim: int) -> tuple[Tiles, ...]:
    """The tiles that an attention kernel is built with."""
    return tuple(tiles for tiles in ATTENTION_TILES[impl] if tiles.depth == head_dim)
