"""What a user asks of the kernel. Whatever is left as None is the library's own choice."""

from dataclasses import dataclass

from tilecast.errors import require_choice, require_sizes
from tilecast.hw_profiles import Engine

SPLIT_POLICIES = ("fa2", "fa3", "sequence-aware", "best")
TILE_ORDERS = ("head-first", "swizzled", "block-first")
TILE_SIZES = ("block_m", "block_n", "stages", "warps", "regs")
TILE_OPTIONS = (*TILE_SIZES, "tile_order")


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
    tile_order: str | None = None
    in_model_graph: bool = False  # the engine's call is one of many in a model step's CUDA graph

    def __post_init__(self) -> None:
        sizes = self.page_size, self.splits, self.block_m, self.block_n, self.stages, self.warps, self.regs
        if sizes.count(None) < len(sizes):
            named = zip(("page_size", "splits", *TILE_SIZES), sizes, strict=True)
            require_sizes(**{name: size for name, size in named if size is not None})
        if self.split_policy is not None:
            require_choice("split_policy", self.split_policy, SPLIT_POLICIES)
        if self.tile_order is not None:
            require_choice("tile_order", self.tile_order, TILE_ORDERS)

    @property
    def has_tiles(self) -> bool:
        return bool(self.block_m or self.block_n or self.stages or self.warps or self.regs or self.tile_order)


LIBRARY_DEFAULTS = KernelChoice()
