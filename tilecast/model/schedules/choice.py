"""What a user asks of the kernel. Whatever is left as None is the library's own choice."""

from dataclasses import dataclass

from tilecast.hw_profiles import Engine

SPLIT_POLICIES = ("fa2", "fa3", "sequence-aware", "best")
TILE_ORDERS = ("head-first", "swizzled", "block-first")
TILE_OPTIONS = ("block_m", "block_n", "stages", "warps", "regs", "smem_bytes", "tile_order")


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one is slow to make
class KernelChoice:
    impl: str | None = None
    engine: Engine | None = None
    page_size: int | None = None
    splits: int | None = None
    split_policy: str | None = None
    block_m: int | None = None
    block_n: int | None = None
    stages: int | None = None
    warps: int | None = None
    regs: int | None = None
    smem_bytes: int | None = None
    tile_order: str | None = None
    in_model_graph: bool = False  # the engine's call is one of many in a model step's CUDA graph

    @property
    def has_tiles(self) -> bool:
        sizes = self.block_m or self.block_n or self.stages or self.warps or self.regs
        return bool(sizes or self.tile_order) or self.smem_bytes is not None


LIBRARY_DEFAULTS = KernelChoice()
