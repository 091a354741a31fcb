"""Search one GPU's parallel layouts and batches for the most throughput inside the latency targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from tilecast.errors import InputError
from tilecast.model.launch import ceil_div
from tilecast.model.llm.deployment import NODE_GPUS, Deployment
from tilecast.model.llm.layouts import refusal
from tilecast.serving.generation import Generation
from tilecast.serving.requests import Requests
from tilecast.serving.server import Server

MAX_STAGES = 16
BATCH_TOLERANCE = 0.01  # the search for the largest batch stops this close to it


class Targets(NamedTuple):
    max_ttft_ms: float | None
    max_tpot_ms: float | None
    users: int | None

    def excess(self, run: Generation) -> float:
        """The worse of its latencies over its target: at most 1 if it meets both."""
        limits = (run.ttft_ms, self.max_ttft_ms), (run.tpot_ms, self.max_tpot_ms)
        return max((time_ms / limit for time_ms, limit in limits if limit), default=0.0)

    def met_by(self, run: Generation) -> bool:
        return run.fits and self.excess(run) <= 1


@dataclass(frozen=True)
class Space:
    """The values that may be tried. Whatever is empty is searched."""

    batch: Sequence[int]
    tp: Sequence[int]
    pp: Sequence[int]
    ep: Sequence[int]
    dp_attention: bool | None


def search(base: Deployment, requests: Requests, space: Space, targets: Targets) -> list[Generation]:
    """Every set-up tried that fits, or if none does, the one that comes nearest."""
    servers = list(_servers(base, requests, space))
    runs = [run for server in servers for run in _runs(server, space.batch, targets)]
    if runs:
        return runs
    batch = min(space.batch, default=1)
    return [max(servers, key=lambda server: server.memory(batch).free_bytes).run(batch)]


def _servers(base: Deployment, requests: Requests, space: Space) -> Iterator[Server]:
    """Layouts of one stage. Pipelines are added until some layout has room for a fair batch."""
    stages = _stages(base, space)
    wanted = min(space.batch, default=NODE_GPUS)
    depths = space.pp or [pp for pp in range(1, MAX_STAGES + 1) if pp <= 4 or pp.bit_count() == 1]
    widest = max(stage.stage_gpus for stage in stages)
    for pp in depths:
        if pp > base.model.layers and not space.pp:
            return
        eligible = [stage for stage in stages if space.pp or pp == 1 or stage.stage_gpus == widest]
        servers = [Server(replace(stage, pp=pp), requests) for stage in eligible]
        yield from servers
        if not space.pp and any(server.memory(wanted).fits for server in servers):
            return


def _stages(base: Deployment, space: Space) -> list[Deployment]:
    """Tensor parallelism inside a node; for experts, also whole on each GPU, with or without DP attention."""
    stages, errors = [], []
    for tp in space.tp or [tp for tp in range(1, NODE_GPUS + 1) if tp.bit_count() == 1]:
        eps = space.ep or ({1, tp} if base.model.moe else {1})
        for ep, dp_attention in product(sorted(eps), (False, True)):
            usual = not dp_attention or (ep > 1 and tp > 1)
            if dp_attention == space.dp_attention or (space.dp_attention is None and usual):
                try:
                    stages.append(replace(base, tp=tp, ep=ep, dp_attention=dp_attention))
                except InputError as error:
                    errors.append(error)
    if not stages:
        raise errors[0]
    return [stage for stage in stages if not refusal(stage)] or stages  # if all are refused, the answer warns


def _runs(server: Server, batches: Sequence[int], targets: Targets) -> list[Generation]:
    """Doubling batches up to the largest that fits, and then the largest that meets the targets."""
    room = server.memory(1).max_batch
    if batches:
        return [server.run(batch) for batch in batches if batch <= room]
    most = min(room, targets.users or room, server.deployment.budget.max_seqs * server.deployment.pp)
    ladder = sorted({*(2**power for power in range(most.bit_length())), most} - {0})
    runs = {batch: server.run(batch) for batch in ladder}
    low = max((batch for batch in ladder if targets.met_by(runs[batch])), default=0)
    high = min(2 * low, most)
    while high - low > max(1, BATCH_TOLERANCE * low):
        middle = (low + high) // 2
        runs[middle] = server.run(middle)
        low, high = (middle, high) if targets.met_by(runs[middle]) else (low, middle)
    if low and targets.users and (even := even_batch(targets.users, low)) not in runs:
        runs[even] = server.run(even)
    return [runs[batch] for batch in sorted(runs)]


def even_batch(users: int, batch: int) -> int:
    """Each replica's share, once the users are spread evenly over as few as hold `batch` each."""
    return ceil_div(users, ceil_div(users, batch))
