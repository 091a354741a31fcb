"""A closed form for the rate that one replica can take, which picks the plans that are worth simulating."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import Any, NamedTuple

from tilecast.errors import InputError
from tilecast.model.launch import ceil_div
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.footprint import Memory
from tilecast.model.llm.layouts import refusal
from tilecast.model.llm.operations import Part
from tilecast.model.llm.transfer import transfer_us
from tilecast.serving.search import Targets
from tilecast.serving.simulation import Plan, Traffic
from tilecast.serving.simulation.costs import Keys
from tilecast.serving.simulation.plan import MAX_REPLICAS
from tilecast.serving.simulation.replica import Replica

CHUNK_SIZES = (256, 512, 1024, 2048, 4096)  # beside the engine's own
FULLEST = 0.85  # of the cache or the prefill workers' time, on average, since arrivals come in bursts
BUSY_SHARES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, FULLEST)
NEAR = 1.25  # misses within this factor count as alike, so that none is chased with GPUs
STEP_PROMPTS = 6  # that a prefill worker near its limit has for each step
WIDEST = 1.25  # a replica of this many times the best fleet's GPUs is not looked at
PIPELINE_DOUBT = 1.1  # no timing checks a pipeline, so at first a plain layout of about its size is preferred


class Lengths(NamedTuple):
    """The traffic in a few figures, all in tokens."""

    prompt: float
    uncached: float  # of the mean prompt, if no prefix is ever evicted
    tail: int  # the same at the targets' percentile
    output: float
    context: int  # of the mean decode step, in which long outputs count for more
    longest: int

    @classmethod
    def of(cls, traffic: Traffic, percentile: float) -> "Lengths":
        seen: set[object] = set()
        requests, uncached = traffic.requests, []
        for one in requests:
            uncached.append(max(1, one.input_len - sum(block[1] for block in one.prefix if block in seen)))
            seen.update(one.prefix)
        outputs = [one.output_len for one in requests]
        return cls(
            fmean(one.input_len for one in requests),
            fmean(uncached),
            sorted(uncached)[round(percentile / 100 * (len(requests) - 1))],
            fmean(outputs),
            math.ceil(fmean([one.input_len + one.output_len / 2 for one in requests], outputs)),
            max(one.input_len + one.output_len for one in requests),
        )


class Sketch(NamedTuple):
    """A plan, with a first guess at its workers."""

    plan: Plan
    excess: float  # the worst latency over its target, if that is above 1 even with no load
    replicas: float  # before they are rounded up
    prefill_replicas: float
    life_s: float  # of a request in a full replica

    @property
    def gpus(self) -> float:
        layout = self.plan.deployment
        return self.replicas * layout.gpus + self.prefill_replicas * (self.plan.prefill or layout).gpus

    @property
    def load(self) -> float:
        """What the closed form asks for, over what the plan has, of the scarcer kind of worker."""
        plan = self.plan
        return max(self.replicas / plan.replicas, self.prefill_replicas / (plan.prefill_replicas or 1))

    def within(self, gpus: int, free: Collection[str]) -> "Sketch | None":
        """With as many of each `free` kind of worker as `gpus` hold, shared so as to ease the load most."""
        plan, each = self.plan, self.plan.deployment.gpus
        shares = []
        for replicas in (
            range(min(MAX_REPLICAS, gpus // each), 0, -1) if "replicas" in free else [plan.replicas]
        ):
            prefills = plan.prefill_replicas
            if plan.prefill and "prefill_replicas" in free:
                prefills = max(1, min(MAX_REPLICAS, (gpus - replicas * each) // plan.prefill.gpus))
            if (share := replace(plan, replicas=replicas, prefill_replicas=prefills)).gpus <= gpus:
                shares.append(self._replace(plan=share))
        return min(shares, key=lambda share: share.load, default=None)

    @property
    def promise(self) -> tuple[float, float]:
        """Least is best. The guess may be a replica out, so its whole and its parts both count."""
        doubt = PIPELINE_DOUBT if self.plan.deployment.pp > 1 else 1
        return math.ceil(math.log(self.excess, NEAR)), doubt * self.gpus + self.plan.gpus


class Screen:
    def __init__(
        self,
        base: Plan,
        lengths: Lengths,
        rate: float,
        targets: Targets,
        percentile: float,
        given: Mapping[str, Any],
    ) -> None:
        self._lengths, self._rate, self._percentile, self._given = lengths, rate, percentile, given
        self._limits_ms = targets.limits_ms
        self._base, self._replica = base, cache(partial(_replica, base, lengths.longest))
        self._sketch = cache(self._fullest)

    def sketches(self, layouts: Sequence[Deployment], rival_gpus: int = 0) -> list[Sketch]:
        """Every plan that holds the longest request, the most promising first.

        `rival_gpus` is the size of a fleet that is known to pass, which the closed form may put too low.
        """
        found: list[Sketch] = []
        roomy: set[Deployment] = set()  # stages that more stages would not help
        base = self._base
        for layout in sorted(layouts, key=lambda layout: (layout.gpus, layout.pp)):
            fewest = min((one.plan.gpus for one in found if one.excess <= 1), default=math.inf)
            widest = rival_gpus or WIDEST * fewest
            if layout.gpus > widest or replace(layout, pp=1) in roomy or not self._replica(layout):
                continue
            plan, own = replace(base, deployment=layout), []
            if not self._given.get("prefill_replicas") and "prefill_tp" not in self._given:
                sizes = {size for size in CHUNK_SIZES if size < layout.budget.chunk_size} | {
                    layout.budget.chunk_size
                }
                own += [
                    self._sketch(replace(plan, chunk_size=size))
                    for size in ([base.chunk_size] if base.chunk_size else sorted(sizes))
                ]
            # vLLM's connector moves a cache between single stages.
            if self._given.get("prefill_replicas") != 0 and (layout.pp == 1 or "pp" in self._given):
                own += [self._sketch(one) for one in self._split(plan)]
            found += own
            in_flight = (self._rate * one.life_s * layout.gpus / one.gpus for one in own)
            if max(in_flight, default=0) < self._most(plan) / 2:
                roomy.add(replace(layout, pp=1))
        return sorted(found, key=lambda sketch: sketch.promise)

    def _split(self, plan: Plan) -> Iterator[Plan]:
        """With prefill workers of the same layout, and of each `prefill_tp`."""
        layout, tp = plan.deployment, self._given.get("prefill_tp")
        if not tp:
            yield replace(plan, prefill=layout, prefill_replicas=1)
        for one in [tp] if tp else [] if layout.weight_bytes else {1, 2, 4, 8} - {layout.tp}:
            try:
                prefill = replace(layout, tp=one, ep=min(layout.ep, one))
            except InputError:
                if tp:
                    raise
                continue
            if (tp or not refusal(prefill)) and self._replica(prefill):
                yield replace(plan, prefill=prefill, prefill_replicas=1)

    def _most(self, plan: Plan) -> int:
        """Requests in flight on one replica."""
        layout, lengths = plan.deployment, self._lengths
        shared = 0 if plan.prefill else round(lengths.prompt - lengths.uncached)
        room = FULLEST * Memory(layout, 1, max(1, lengths.context - shared)).max_batch
        seqs = min(plan.max_seqs or layout.budget.max_seqs, plan.chunk_size or layout.budget.chunk_size)
        return max(1, min(int(room), seqs * layout.attention_groups))

    def _fullest(self, plan: Plan) -> Sketch:
        """At the largest batch that meets the targets, or that misses them by little more than any must."""
        layout, most = plan.deployment, self._most(plan)
        chunk_size = plan.chunk_size or layout.budget.chunk_size
        plan = replace(
            plan, chunk_size=chunk_size, max_seqs=min(plan.max_seqs or layout.budget.max_seqs, chunk_size)
        )
        batches = sorted({most, *(round(2 ** (half / 2)) for half in range(2 * most.bit_length() - 1))})
        least = self._at(plan, 1)[0]
        limit = 1 if least <= 1 else NEAR * least
        passing = bisect_left(batches, True, key=lambda batch: self._at(plan, batch)[0] > limit)
        batch = batches[max(0, passing - 1)]
        _, life_s = self._at(plan, batch)
        replicas, prefills = self._rate * life_s / batch, 0.0
        if prefill := plan.prefill:
            groups = prefill.attention_groups
            tokens = min(chunk_size, max(1, STEP_PROMPTS / groups) * self._lengths.uncached)
            per_s = 1e3 * tokens * groups * prefill.pp / self._step_ms(prefill, groups, tokens)
            slack = self._limits_ms.get("TTFT", math.inf) / self._tail_ms(prefill, chunk_size)
            busy = max((share for share in BUSY_SHARES if _waits(share) <= slack), default=BUSY_SHARES[0])
            prefills = self._rate * self._lengths.uncached / (busy * per_s)
        counts = {"replicas": replicas, "prefill_replicas": prefills}
        whole: dict[str, Any] = {
            name: self._given.get(name) or min(MAX_REPLICAS, math.ceil(count))
            for name, count in counts.items()
        }
        return Sketch(replace(plan, **whole), max(1.0, least), replicas, prefills, life_s)

    def _at(self, plan: Plan, batch: int) -> tuple[float, float]:
        """The worst latency over its target, and a request's seconds, with `batch` in flight on a replica."""
        layout, lengths, chunk_size = plan.deployment, self._lengths, plan.chunk_size or 1
        decodes, groups = (
            Part("decode", ceil_div(batch, layout.pp), 1, lengths.context),
            layout.attention_groups,
        )
        decode_ms = tpot_ms = itl_ms = self._step_ms(layout, 0, 0, decodes)
        own_ms = 0.0  # that its own prompt keeps it on this replica
        if plan.prefill:
            ttft_ms = self._tail_ms(plan.prefill, chunk_size) * _waits(BUSY_SHARES[0]) + 1.5 * decode_ms
            ttft_ms += transfer_us(plan.prefill, layout, lengths.tail) / 1e3
        else:
            # While a request lives, each of the others is replaced, and its prompt's chunks join the steps.
            chunk_size = max(1, chunk_size - decodes.batch * (groups == 1))
            prompts = (batch - 1) / layout.pp / lengths.output  # per step
            chunks = prompts * max(1, lengths.uncached / chunk_size + 0.5)
            busy = prompts * lengths.uncached / (chunk_size * groups)
            if busy > FULLEST:
                return math.inf, math.inf
            share = max(busy, 1 - math.exp(-chunks))  # of the steps
            if share:
                at_once = min(groups, round(chunks / share))
                # A pipeline's micro-batches wait for the fullest, unless a small chunk evens them out.
                uneven = 1 + (1 - 1 / layout.pp) / 2
                tokens = min(chunk_size, uneven * prompts * lengths.uncached / share / at_once)
                tpot_ms += share * (self._step_ms(layout, at_once, tokens, decodes) - decode_ms)
            own_ms = self._step_ms(layout, 1, min(chunk_size, lengths.uncached), decodes)
            own_ms *= max(1, lengths.uncached / chunk_size / layout.pp)
            burst = lengths.tail + (prompts + 2 * math.sqrt(prompts)) * lengths.uncached / groups
            prefill_ms = self._step_ms(
                layout, min(groups, math.ceil(chunks) or 1), min(chunk_size, burst), decodes
            )
            itl_ms = prefill_ms if 100 * share > 100 - self._percentile else decode_ms
            ttft_ms = self._tail_ms(layout, chunk_size, decodes) * _waits(busy) + 1.5 * tpot_ms
        times_ms = {"TTFT": ttft_ms, "TPOT": tpot_ms, "ITL": itl_ms}
        excess = max((times_ms[name] / limit for name, limit in self._limits_ms.items()), default=0)
        return excess, (own_ms + lengths.output * tpot_ms) / 1e3

    def _tail_ms(self, layout: Deployment, chunk_size: int, *decodes: Part) -> float:
        """The prefill of a long prompt, whose chunks follow each other through the stages."""
        tail = self._lengths.tail
        chunks = ceil_div(tail, chunk_size)
        step_ms = self._step_ms(layout, 1, tail / chunks, *decodes, prompt=tail)
        return step_ms * (1 + (chunks - 1) / layout.pp)

    def _step_ms(
        self, layout: Deployment, groups: int, tokens: float, *decodes: Part, prompt: int = 0
    ) -> float:
        """Through every stage, with `tokens` of prompts in each of `groups`."""
        lengths, replica = self._lengths, self._replica(layout)
        count = max(1, round(tokens / (prompt or lengths.uncached)))
        each = max(1, round(tokens / count))
        chunks = [
            Part("prefill", count * groups, each, each + round(max(0, (prompt or lengths.prompt) - each) / 2))
        ]
        assert replica
        prepare_s, launch_s, gpu_s, _ = replica.step(chunks if groups else [], list(decodes), Keys())
        hidden_s, added_s = (prepare_s, 0) if replica.host.scheduler.runs_ahead else (0, prepare_s)
        return 1e3 * (added_s + max(gpu_s, layout.pp * (hidden_s + launch_s)))


def _waits(busy: float) -> float:
    """A prompt's time with its wait, over its time alone, in a queue with random arrivals (M/D/1)."""
    return 1 + busy / (2 * (1 - busy))


def _replica(base: Plan, longest: int, layout: Deployment) -> Replica | None:
    """None if it cannot hold the longest request."""
    try:
        return Replica(base, layout, longest)
    except InputError:
        return None
