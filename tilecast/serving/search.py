"""Search one GPU's parallel layouts and batches for the most throughput inside the latency targets."""

import math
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

TPS = (*range(1, NODE_GPUS + 1), 2 * NODE_GPUS)
PPS = (1, 2, 3, 4, 6, 8, 16)
EPS = (2, 4, 8, 16, 32, 64)
PIPELINE_GAIN = 1.01  # a pipeline that gains less is not worth its trouble
BATCH_TOLERANCE = 0.005  # the search for the largest batch stops this close to it


class Targets(NamedTuple):
    max_ttft_ms: float | None = None
    max_tpot_ms: float | None = None
    max_itl_ms: float | None = None
    users: int | None = None

    @property
    def limits_ms(self) -> dict[str, float]:
        """Those that were given."""
        limits = {"TTFT": self.max_ttft_ms, "TPOT": self.max_tpot_ms, "ITL": self.max_itl_ms}
        return {name: limit for name, limit in limits.items() if limit}

    def ratios(self, run: Generation) -> dict[str, float]:
        """Each latency over its target."""
        times_ms = {"TTFT": run.ttft_ms, "TPOT": run.tpot_ms, "ITL": run.max_gap_ms}
        return {name: times_ms[name] / limit for name, limit in self.limits_ms.items()}

    def excess(self, run: Generation) -> float:
        """At most 1 if it meets every target."""
        return max(self.ratios(run).values(), default=0.0)

    def met_by(self, run: Generation) -> bool:
        return run.fits and self.excess(run) <= 1

    def merit(self, run: Generation) -> tuple[int, float]:
        """The fewest GPUs for `users`, and then the most throughput per GPU from the places in use."""
        throughput = run.tokens_per_s_per_gpu / (PIPELINE_GAIN if run.deployment.pp > 1 else 1)
        if not self.users:
            return 0, throughput
        replicas = ceil_div(self.users, run.batch)
        return -replicas * run.deployment.gpus, throughput / run.batch / replicas


@dataclass(frozen=True)
class Space:
    """The values that may be tried. Whatever is empty is searched."""

    batch: Sequence[int] = ()
    tp: Sequence[int] = ()
    pp: Sequence[int] = ()
    ep: Sequence[int] = ()
    dp_attention: bool | None = None


def search(base: Deployment, requests: Requests, space: Space, targets: Targets) -> list[Generation]:
    """Every set-up tried that fits, or if none does, the one that comes nearest."""
    servers = [Server(layout, requests) for layout in layouts(base, space)]
    if space.batch:
        runs = [one.run(batch) for one in servers for batch in space.batch if one.memory(batch).fits]
    else:
        runs = _searched(servers, targets)
    batch = min(space.batch, default=1)
    return runs or [max(servers, key=lambda server: server.memory(batch).free_bytes).run(batch)]


def best_of(runs: Sequence[Generation], targets: Targets) -> Generation | None:
    return max(filter(targets.met_by, runs), key=targets.merit, default=None)


def smallest_fit(run: Generation) -> Deployment | None:
    """Of all layouts, whatever was given, the one with the fewest GPUs that holds this batch."""
    by_size = sorted(layouts(run.deployment, Space()), key=lambda layout: layout.gpus)
    return next(filter(run.memory.fits_on, by_size), None)


def layouts(base: Deployment, space: Space) -> list[Deployment]:
    """Those of one stage come first, and among them the smallest."""
    found, errors = [], []
    for pp, (tp, ep, dp_attention) in product(space.pp or PPS, _stages(bool(base.model.moe), space)):
        try:
            found.append(replace(base, tp=tp, pp=pp, ep=ep, dp_attention=dp_attention))
        except InputError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    found.sort(key=lambda layout: (layout.pp, layout.gpus))
    return [
        layout for layout in found if not refusal(layout)
    ] or found  # if all are refused, the answer warns


def _stages(has_experts: bool, space: Space) -> Iterator[tuple[int, int, bool]]:
    """Tensor parallelism; for experts, also whole on each GPU, with or without DP attention."""
    for tp in space.tp or TPS:
        wider = [ep for ep in EPS if ep > tp and ep % tp == 0 and not space.tp]
        for ep in space.ep or (sorted({1, tp, *wider}) if has_experts else [1]):
            if space.dp_attention is not None:
                yield tp, ep, space.dp_attention
            elif space.tp or space.ep or tp.bit_count() == 1 or ep == 1:
                yield tp, ep, False
                yield from [(tp, ep, True)] * (min(tp, ep) > 1)


def most_requests(server: Server) -> int:
    """What memory and the engine's limit on sequences allow."""
    layout = server.deployment
    return min(server.memory(1).max_batch, layout.budget.max_seqs * layout.pp * layout.attention_groups)


def _searched(servers: Sequence[Server], targets: Targets) -> list[Generation]:
    runs: list[Generation] = []
    roomy: dict[Deployment, float] = {}  # stages that memory no longer limits, and how uneven they were
    for server in servers:
        layout = server.deployment
        stage, unevenness = replace(layout, pp=1), layout.stage_share * layout.pp
        # More stages only add memory, even out the layers, or let a long prompt's chunks overlap.
        if unevenness >= roomy.get(stage, math.inf) and not targets.max_ttft_ms:
            continue
        if most := most_requests(server):
            own = _runs(server, min(most, targets.users or most), targets, best_of(runs, targets))
            runs += own
            if most < server.memory(1).max_batch or not all(map(targets.met_by, own)):
                roomy[stage] = unevenness
    return runs


def _runs(server: Server, most: int, targets: Targets, rival: Generation | None) -> list[Generation]:
    """Closes in on the largest batch that meets the targets, for as long as that could beat `rival`."""
    layout, runs = server.deployment, {}

    def meets(batch: int) -> bool:
        if batch not in runs:
            runs[batch] = server.run(batch)
        return targets.met_by(runs[batch])

    ladder = {*(2**power for power in range(most.bit_length())), most}
    if layout.pp == 1 and layout.gpus <= NODE_GPUS and layout.ep <= layout.tp:
        probes = ladder  # the usual layouts are drawn in full
    elif rival:  # at the rival's batch per GPU, most layouts already lose
        probes = {min(most, ceil_div(rival.batch * layout.gpus, rival.deployment.gpus))}
    else:
        probes = {1}
    low = max(filter(meets, probes), default=0)
    if low == max(probes) and meets(most):
        low = most
    high = min((batch for batch in runs if batch > low), default=low)
    while high - low > max(1, BATCH_TOLERANCE * low) and _beats(runs[high], rival, targets):
        middle = (low + high) // 2
        low, high = (middle, high) if meets(middle) else (low, middle)
    if low and _beats(runs[low], rival, targets):
        # Throughput can peak below the largest batch, where a step's rows fill their tiles.
        whole = layout.pp << max(0, (low // layout.pp).bit_length() - 1)
        for batch in whole, whole * 3 // 2, even_batch(targets.users or low, low):
            meets(min(low, batch))
    return [runs[batch] for batch in sorted(runs)]


def _beats(run: Generation, rival: Generation | None, targets: Targets) -> bool:
    """Or, with `users`, needs no more GPUs, since spreading them evenly may yet settle it."""
    if rival and targets.users:
        return targets.merit(run)[0] >= targets.merit(rival)[0]
    return not rival or targets.merit(run) > targets.merit(rival)


def even_batch(users: int, batch: int) -> int:
    """Each replica's share, once the users are spread evenly over as few as hold `batch` each."""
    return ceil_div(users, ceil_div(users, batch))
