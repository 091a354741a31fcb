"""How many blocks an SM holds at once, by the vendors' own allocation rules."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import ceil_div, round_up
from tilecast.model.result import Result

MAX_THREADS_PER_BLOCK = 1024
REGISTER_BANKS = 4  # a warp lives wholly in one of an SM's sub-partitions (AMD: SIMDs)


class Limits(NamedTuple):
    """Resident blocks that each resource allows; None where a kernel uses none of it."""

    warps: int
    regs: int | None
    smem: int | None
    blocks: int


@dataclass(frozen=True)
class Occupancy(Result):
    gpu: Gpu = field(compare=False)
    threads: int
    regs: int
    smem_bytes: int
    limits: Limits
    blocks_per_sm: int
    occupancy: float  # resident over possible warps
    reason: str = ""  # why the block cannot launch, if it cannot

    @property
    def limiter(self) -> str:
        """Every limit that binds, joined by "+"."""
        return "+".join(name for name, limit in self.limits._asdict().items() if limit == self.blocks_per_sm)


class CannotLaunchError(InputError):
    """A block that no SM of this GPU can hold. Tables show it as an answer with no time."""

    def __init__(self, occupancy: Occupancy) -> None:
        super().__init__(f"cannot launch: {occupancy.reason}")
        self.occupancy = occupancy

    def __reduce__(self) -> tuple[type, tuple[Occupancy]]:
        return type(self), (self.occupancy,)


@lru_cache(maxsize=1024)
def occupancy_of(gpu: Gpu, threads: int, regs: int, smem_bytes: int) -> Occupancy:
    warps = ceil_div(threads, gpu.warp_size)
    # AMD's cap is on barriers, and a block of one wave needs none.
    uncapped = gpu.arch.vendor == "amd" and warps == 1
    limits = Limits(
        warps=gpu.max_warps_per_sm // warps if threads <= MAX_THREADS_PER_BLOCK else 0,
        regs=_register_limit(gpu, warps, regs),
        smem=_smem_limit(gpu, smem_bytes),
        blocks=gpu.max_warps_per_sm if uncapped else gpu.max_blocks_per_sm,
    )
    blocks = min(limit for limit in limits if limit is not None)
    reason = "" if blocks else _reason(gpu, limits, threads, regs, smem_bytes)
    return Occupancy(
        gpu, threads, regs, smem_bytes, limits, blocks, blocks * warps / gpu.max_warps_per_sm, reason
    )


def _register_limit(gpu: Gpu, warps: int, regs: int) -> int | None:
    if regs == 0:
        return None
    if regs > gpu.arch.max_regs:
        return 0
    warp_bytes = 4 * round_up(regs, gpu.arch.regs_granule) * gpu.warp_size
    return gpu.register_file // REGISTER_BANKS // warp_bytes * REGISTER_BANKS // warps


def _smem_limit(gpu: Gpu, smem_bytes: int) -> int | None:
    if smem_bytes > gpu.smem_per_block:
        return 0
    allotted = round_up(smem_bytes + gpu.arch.smem_reserved_bytes, gpu.arch.smem_granule_bytes)
    return gpu.smem_per_sm // allotted if allotted else None


def _reason(gpu: Gpu, limits: Limits, threads: int, regs: int, smem_bytes: int) -> str:
    reasons = []
    if limits.warps == 0:
        most = min(MAX_THREADS_PER_BLOCK, gpu.max_warps_per_sm * gpu.warp_size)
        reasons.append(f"{threads:,} threads, where a block may have {most:,}")
    if regs > gpu.arch.max_regs:
        reasons.append(f"{regs:,} registers, where a thread may have {gpu.arch.max_regs}")
    elif limits.regs == 0:
        reasons.append(f"{threads:,} threads of {regs} registers overflow an SM's {gpu.register_file // 4:,}")
    if limits.smem == 0:
        reasons.append(f"{smem_bytes:,} B of shared memory, where a block may have {gpu.smem_per_block:,}")
    return "; ".join(reasons)
