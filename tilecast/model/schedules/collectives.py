"""Exchanges between GPUs: NCCL's and RCCL's algorithms, the engines' own all-reduce, and DeepEP."""

import math
from collections.abc import Iterator

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Collective

KIB = 1024
CHANNELS = 32  # blocks, each with a ring of its own
STEP_BYTES = 8 * KIB  # 16 for each of a block's threads
UNROLL = 8  # steps whose loads are in flight together
FLAGGED_SEND_BYTES = 16 * KIB  # the most that NCCL sends to a peer with its low-latency protocol
DIRECT_BYTES = 8192 * KIB  # from here on, vLLM leaves an all-reduce to NCCL


def nccl_plans(work: Collective, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """NCCL runs whichever algorithm it expects to be fastest.

    Its low-latency protocol sends a flag with every word: no fences, but a fraction of the bandwidth.
    """
    if work.nodes(gpu) > 1:
        hops = 1 if work.op in ("alltoall", "send") else work.passes * _tree_depth(work, gpu)
        yield _between_nodes(work, gpu, "between nodes", "nccl-network", hops)
        return
    if work.op in ("alltoall", "send"):
        peers = work.gpus - 1 if work.op == "alltoall" else 1
        if work.sent_bytes <= peers * FLAGGED_SEND_BYTES:
            yield _exchange(work, "low-latency sends", "nccl-ll", work.sent_bytes, 2)
        else:
            yield _exchange(work, "sends", "nccl-send", work.sent_bytes, peers)
        return
    hops = work.passes * (work.gpus - 1)
    yield _exchange(work, "low-latency ring", "nccl-ll", work.sent_bytes, hops)
    yield _exchange(work, "ring", "nccl", work.sent_bytes, hops)
    if work.op == "allreduce" and gpu.sums_in_switch(work.gpus):
        yield _exchange(work, "in the switch", "nccl-nvls", work.switched_bytes, 0)


def vllm_plans(work: Collective, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """vLLM sums a small buffer by reading its peers' memory: all of it, or one share and then the others'."""
    linked = work.gpus == 2 or (gpu.link_bandwidth and work.gpus <= gpu.link_gpus)
    if work.op == "alltoall" and work.nodes(gpu) > 1:
        yield from deepep_plans(work, gpu, choice)
    elif work.op != "allreduce" or work.bytes >= DIRECT_BYTES or not linked:
        yield from nccl_plans(work, gpu, choice)
    elif work.gpus == 2 or work.bytes < (512 if work.gpus <= 4 else 256) * KIB:
        yield _exchange(work, "one-shot", "direct-allreduce", (work.gpus - 1) * work.bytes, 0)
    else:
        yield _exchange(work, "two-shot", "direct-allreduce", work.sent_bytes, 1)


def deepep_plans(work: Collective, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """The GPU itself writes each token into its expert's memory, so no host thread drives the network."""
    if work.op != "alltoall":
        raise InputError(f"deepep only dispatches and combines tokens: `op` must be alltoall, not {work.op}")
    if work.nodes(gpu) == 1:
        yield _exchange(work, "DeepEP", "deepep", work.sent_bytes, 0)
    else:
        yield _between_nodes(work, gpu, "DeepEP between nodes", "deepep-network", _tree_depth(work, gpu))


def _tree_depth(work: Collective, gpu: Gpu) -> int:
    return (work.nodes(gpu) - 1).bit_length()


def _between_nodes(work: Collective, gpu: Gpu, algorithm: str, family: str, hops: int) -> Plan:
    """The buffer moves in pieces, so a node's links and the network work at the same time."""
    within, between = work.shortest_routes(gpu)
    (launch,) = _exchange(work, algorithm, family, within, hops)
    launch = launch._replace(link_gpus=gpu.node_gpus)
    return (launch._replace(network_bytes=between, network_bandwidth=work.network_bandwidth),)


def _exchange(work: Collective, algorithm: str, family: str, sent_bytes: float, hops: int) -> Plan:
    operands = (Operand("buffer", "input", work.bytes), Operand("result", "output", work.bytes))
    blocks = Blocks.alike(CHANNELS, math.ceil(work.bytes / (CHANNELS * STEP_BYTES)))
    launch = Launch(f"{work.op}, {algorithm}", family, 512, 64, 0, (blocks,), operands, stages=UNROLL)
    return (launch._replace(link_bytes=sent_bytes, link_hops=hops, link_gpus=work.gpus),)
