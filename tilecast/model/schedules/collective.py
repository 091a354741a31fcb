"""Exchanges between GPUs: NCCL's and RCCL's rings, and the engines' own all-reduce."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Collective

CHANNELS = 24  # blocks, each with a ring of its own
DIRECT_MAX_BYTES = 8 << 20


def nccl_plans(work: Collective, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """NCCL keeps the faster of two protocols: one flags each word as it goes, the other fences whole chunks."""
    hops = 1 if work.op in ("alltoall", "send") else work.passes * (work.gpus - 1)
    yield (_exchange(work, "ring, low latency", "nccl-ll", work.sent_bytes, hops),)
    yield (_exchange(work, "ring", "nccl", work.sent_bytes, hops),)


def vllm_plans(work: Collective, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """vLLM reduces a small buffer by reading its peers' memory, and leaves the rest to NCCL."""
    if work.op != "allreduce" or work.bytes >= DIRECT_MAX_BYTES or work.gpus > max(2, gpu.link_gpus):
        yield from nccl_plans(work, gpu, choice)
    elif work.gpus == 2 or work.bytes < (512 << 10 if work.gpus <= 4 else 256 << 10):
        yield (_exchange(work, "one-shot", "direct-allreduce", (work.gpus - 1) * work.bytes, 1),)
    else:
        yield (_exchange(work, "two-shot", "direct-allreduce", work.sent_bytes, 2),)


def _exchange(work: Collective, algorithm: str, family: str, sent_bytes: float, hops: int) -> Launch:
    operands = (Operand("buffer", "input", work.bytes), Operand("result", "output", work.bytes))
    launch = Launch(f"{work.op} ({algorithm})", family, 512, 96, 0, (Blocks.alike(CHANNELS, 1),), operands)
    return launch._replace(link_bytes=sent_bytes, link_hops=hops, link_gpus=work.gpus)
