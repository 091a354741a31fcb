"""What a GPU generation fixes, as architectures.toml holds it. Code asks for a capability, never a name."""

import tomllib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

Capability = Literal[
    "cuda",
    "rocm",
    "mma_sync",  # the fastest matrix instruction: a warp's, on registers
    "wgmma",  # the same: a warpgroup's
    "tcgen05",  # the same: into tensor memory
    "mfma",  # the same: AMD's matrix cores
    "async_mma",  # tensor cores read shared memory, which a copy engine fills
    "fp8_attention",  # the default library has fp8 kernels
    "short_fp8_sums",  # tensor cores add up fp8 products in too few bits
    "nvlink_sharp",  # the switch between GPUs can reduce
    "private_l2",  # each partition of L2 serves only its own SMs
    "aiter_assembly",  # AITER ships hand-written kernels
]


class GemmLibrary(NamedTuple):
    """The GEMM kernels that the vendor ships."""

    sides: tuple[int, ...]  # one side of a tile is among these
    tensor_flops_per_clock: int  # of the SM that its heuristic was tuned on
    granule: int = 0  # the other side is a multiple of this, or with 0 a power of two
    max_stages: int = 4
    least_split_steps: int = 6  # 0 if it never splits K
    warpgroups: bool = False  # persistent blocks in clusters, whose tensor cores read shared memory
    slab_rows: int = 64  # of one operand, that one such instruction takes


class Architecture(NamedTuple):
    name: str
    reference_gpu: str  # lends its figures to a profile that has no `base`
    relatives: Sequence[str]  # lend it their fitted constants, the nearest first
    capabilities: Collection[Capability]
    gemm: GemmLibrary
    attention: str  # the default `impl`
    latent_attention: str = "triton"  # the same, for MLA
    compute_capability: Sequence[int] = ()  # CUDA's first for this generation
    llvm_targets: Sequence[str] = ()  # ROCm's names for it
    max_regs: int = 256  # per thread
    regs_granule: int = 8
    smem_granule_bytes: int = 128
    smem_reserved_bytes: int = 1024  # per block
    merged_reads: float = 0.0  # of neighbouring SMs' reads of a line at once, the share that L2 never sees

    @property
    def vendor(self) -> Literal["nvidia", "amd"]:
        return "amd" if "rocm" in self.capabilities else "nvidia"

    def nearest(self, fitted: Collection[str]) -> str:
        """Of the architectures that have constants, the one whose constants serve here."""
        return next(name for name in (self.name, *self.relatives, *fitted) if name in fitted)


def _read(name: str, gemm: dict[str, Any], **keys: Any) -> Architecture:
    return Architecture(name, gemm=GemmLibrary(tuple(gemm.pop("sides")), **gemm), **keys)


_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
ARCHITECTURES = {name: _read(name, **keys) for name, keys in _TABLES.items()}
