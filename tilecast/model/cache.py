"""Bytes at each memory level, from a launch's operands, its block order and the caches' capacities."""

from tilecast.hw_profiles import Gpu
from tilecast.model.estimate import Traffic
from tilecast.model.launch import Launch


def retained(working_set_bytes: float, capacity_bytes: float) -> float:
    """The share of a working set that is still cached when it is read again."""
    return min(1.0, max(0.0, 1.5 - working_set_bytes / capacity_bytes))


def traffic_of(launch: Launch, gpu: Gpu, resident_blocks: int, warm: bool) -> Traffic:
    kept = retained(sum(operand.bytes for operand in launch.operands), gpu.l2_capacity * 0.6)
    reads = writes = l2 = l2_reads = 0.0
    for _, role, size, visits, _ in launch.operands:
        l2 += size * visits
        moved = size * (1 - kept) if warm or role in ("scratch", "fresh") else size
        if role in ("input", "fresh"):
            reads += moved
            l2_reads += size * visits
        else:
            writes += moved
    sram = launch.step_count * launch.step.sram_bytes + launch.block_count * launch.edge.sram_bytes
    return Traffic(reads, writes, l2, sram, l2_reads, reads)
