"""One replica's scheduler, after vLLM's: what joins each step, and when the host and the GPU finish it."""

import math
from collections import deque
from typing import NamedTuple

from tilecast.model.llm.operations import Part
from tilecast.serving.simulation.batch import Batch, Served
from tilecast.serving.simulation.costs import Keys
from tilecast.serving.simulation.front import FrontEnd
from tilecast.serving.simulation.log import Log
from tilecast.serving.simulation.pages import Pages
from tilecast.serving.simulation.replica import Replica

REPEATED_GROWTH = 1 / 64  # like decode steps share one cost until their context has grown by this share


class Launched(NamedTuple):
    """A step whose tokens have not been read yet."""

    end_s: float
    batch: Batch
    decodes: int
    joined: list[Served]  # the decodes for which it is their first step in this batch
    prefilled: list[Served]
    ended: list[Served]


class Worker:
    def __init__(self, replica: Replica, log: Log) -> None:
        self.replica, self._log = replica, log
        self.load = 0  # requests that the balancer has sent and that have not ended
        self.now_s = 0.0  # when its host is next free
        self.asleep = True
        self._pages = Pages(replica.memory, replica.capacity, replica.host.scheduler.cache_page_size)
        self._waiting: deque[Served] = deque()
        self._prefilling: list[Served] = []
        self._running: dict[Served, Batch | None] = {}  # in the order of admission
        # A pipeline has a batch for each stage, since a decode must leave the last before it goes on.
        self._batches = deque(Batch() for _ in range(replica.deployment.pp))
        self._stages_s = [0.0] * replica.deployment.pp  # when each is next free
        self._launched: deque[Launched] = deque()
        self._depth = replica.deployment.pp + replica.host.scheduler.runs_ahead
        self.front = FrontEnd(replica.host)
        self._repeats, self._period_s, self._joules = 0, 0.0, 0.0  # of the last step

    @property
    def wake_s(self) -> float:
        return self.now_s + self._repeats * self._period_s

    def receive(self, one: Served, time_s: float) -> None:
        one.ready_s = time_s
        self._waiting.append(one)
        if self._repeats:
            self._repeats = min(self._repeats, max(0, math.ceil((time_s - self.now_s) / self._period_s)))
        if self.asleep:
            self.now_s, self.asleep = max(self.now_s, time_s), False

    @property
    def transit_s(self) -> float:
        """From the front end to the scheduler."""
        return self.front.transit_s(streaming=bool(self._running))

    def turn(self) -> list[Served]:
        """Launch a step, or else wait for the oldest one. Returns the requests that end."""
        if self._repeats:
            self._repeat()
        before = self.now_s, self._stages_s[-1], self.front.free_s
        context = self._launch()
        if context is not None and len(self._launched) < self._depth:
            return []
        if not self._launched:
            self.asleep = True
            return []
        step = self._launched.popleft()
        self._deliver(step)
        if context and self.replica.repeats and not (step.ended or step.prefilled or step.joined):
            self._plan_repeats(context, *before)
        return step.ended

    def _launch(self) -> int | None:
        """None if nothing can run. For a step that may repeat, its mean context; else 0."""
        replica = self.replica
        for _ in range(len(self._batches)):
            self._batches.rotate()
            batch = self._batches[0]
            if len(self._batches) > 1 and self._in_flight(batch) > replica.host.scheduler.runs_ahead:
                continue
            preempted = self._make_room(batch)
            decodes = len(batch.members)
            budget = replica.step_tokens - decodes * replica.q_len * replica.host.scheduler.mixes_phases
            chunks = self._chunks(batch, budget, admits=not preempted)
            if chunks or batch.members:
                break
        else:
            return None
        decoding = bool(batch.members) and (replica.host.scheduler.mixes_phases or not chunks)
        prompts = [Part("prefill", 1, tokens, one.computed) for one, tokens in chunks]
        start_s, end_s, gpu_s = self._occupy(prompts, batch if decoding else None)
        step = Launched(end_s, batch, decoding * len(batch.members), batch.joined if decoding else [], [], [])
        if decoding:
            self._pages.held += batch.byte_growth
            batch.joined, batch.free_s = [], end_s
            step.ended.extend(batch.advance(1))
        for one in [*(one for one, _ in chunks), *step.joined]:
            if not one.first_s and one.computed <= one.request.input_len:  # this step is part of its TTFT
                one.queue_s += max(0.0, start_s - one.ready_s)
                one.gpu_s += min(gpu_s, end_s - one.ready_s)
                one.ready_s = end_s
        for one, _ in chunks:
            if one.computed == one.context:
                self._prefilling.remove(one)
                self._decode(one, batch, step)
        self._launched.append(step)
        self._log.sample(self, self.now_s, len(self._running), len(self._waiting), self._pages)
        return 0 if chunks or step.ended or step.joined else round(batch.context)

    def _in_flight(self, batch: Batch) -> int:
        return sum(step.batch is batch and step.decodes > 0 for step in self._launched)

    def _make_room(self, batch: Batch) -> bool:
        """Preempt the newest requests until the batch's next tokens fit. They will be prefilled again."""
        preempted = False
        while batch.members and batch.byte_growth > self._pages.free and len(self._running) > 1:
            if any(step.ended for step in self._launched):  # whose pages are about to be free
                break
            one, its_batch = self._running.popitem()
            if its_batch:
                its_batch.remove(one)
                one.last_s = max(one.last_s, its_batch.token_s)
            else:
                self._prefilling.remove(one)
            self._pages.release(
                one, one.request, one.own_bytes, one.context - 1 if its_batch else one.computed
            )
            one.preemptions, one.computed, preempted = one.preemptions + 1, 0, True
            self._waiting.appendleft(one)
        return preempted

    def _chunks(self, batch: Batch, budget: int, admits: bool) -> list[tuple[Served, int]]:
        """Prompts under way come first, and then those that wait, in order, while their whole prompts fit."""
        chunks: list[tuple[Served, int]] = []
        while budget > 0:
            if len(chunks) == len(self._prefilling):
                if not (admits and self._waiting and self._admit(batch)):
                    break
                if len(chunks) == len(self._prefilling):  # it came with its cache, and only decodes
                    budget -= self.replica.q_len
                    continue
            one = self._prefilling[len(chunks)]
            tokens = min(budget, self.replica.chunk_size, one.context - one.computed)
            one.computed, budget = one.computed + tokens, budget - tokens
            chunks.append((one, tokens))
        return chunks

    def _admit(self, batch: Batch) -> bool:
        one, pages = self._waiting[0], self._pages
        if len(self._running) >= self.replica.max_seqs:
            return False
        room = pages.free - batch.byte_growth if self._running or self._launched else math.inf
        if (cached := pages.admit(one, one.request, one.context, room)) is None:
            return False
        self._waiting.popleft()
        one.own_bytes = pages.own_bytes(one.request, one.context)
        if one.computed:
            one.steps += 1  # its first token comes from running the prompt's last again
            self._join(one, batch)
            return True
        one.computed, self._running[one] = cached, None
        if not one.preemptions:
            one.cached_tokens = cached
        self._prefilling.append(one)
        return True

    def _decode(self, one: Served, batch: Batch, step: Launched) -> None:
        """A prompt's last chunk gives a token. After a preemption, that stands for a decode step."""
        if self.replica.prefills_only:
            step.ended.append(one)
            return
        step.prefilled.append(one)
        one.steps, one.context, one.computed = one.steps - one.decodes, one.context + 1, one.computed + 1
        if one.steps:
            batch.free_s = step.end_s
            self._join(one, batch)
        else:
            step.ended.append(one)

    def _join(self, one: Served, batch: Batch) -> None:
        self._running[one], one.decodes = batch, True
        batch.add(one, self._pages.own_bytes(one.request, one.end_context))

    def _occupy(self, prompts: list[Part], batch: Batch | None) -> tuple[float, float, float]:
        """Take the host and each stage in turn. Returns when it could start, its end, and its GPU time."""
        decodes, keys = (self.replica.decodes(batch), self._keys(batch)) if batch else ([], Keys())
        prepare_s, launch_s, gpu_s, self._joules = self.replica.step(prompts, decodes, keys)
        stages_s, start_s = self._stages_s, max(self.now_s, self._stages_s[0], batch.free_s if batch else 0.0)
        time_s, stage_s = max(self.now_s + prepare_s, start_s), gpu_s / len(stages_s)
        self.now_s += prepare_s + launch_s
        # A stage cannot end before its host has launched its last layer.
        time_s = stages_s[0] = max(time_s + stage_s, self.now_s + stage_s / self.replica.host.layers)
        for stage in range(1, len(stages_s)):
            time_s = stages_s[stage] = max(time_s, stages_s[stage]) + max(stage_s, launch_s)
        self._log.joules += self._joules
        return start_s, time_s, gpu_s

    def _keys(self, batch: Batch) -> Keys:
        batches = len(self._batches) * self.replica.deployment.attention_groups
        share = self._pages.l2_tokens(batches) * batches / len(self._running) / batch.context
        return Keys(batch.spread, min(1.0, share))

    def _deliver(self, step: Launched) -> None:
        self.now_s = max(self.now_s, step.end_s)
        starting = (one.request.input_len for one in (*step.prefilled, *step.joined) if not one.first_s)
        streamed = self.front.send(self.now_s, step.batch, step.decodes, len(step.prefilled), sum(starting))
        time_s = self.front.free_s
        if step.decodes and streamed:
            self._log.gap(time_s - step.batch.token_s, step.decodes - len(step.joined))
            step.batch.token_s = time_s
        for one in (*step.prefilled, *step.joined):
            if one.first_s:
                self._log.gap(time_s - one.last_s, 1)
            one.first_s, one.last_s = one.first_s or time_s, time_s
        for one in step.ended:
            one.last_s = time_s
            del self._running[one]
            self._pages.release(one, one.request, one.own_bytes, one.context)
        if step.ended:
            self._log.sample(self, time_s, len(self._running), len(self._waiting), self._pages)

    def _plan_repeats(self, context: int, now_s: float, end_s: float, reply_s: float) -> None:
        """Once the host, the GPU and the front end keep one pace, like steps follow until a change."""
        period_s, batch = self._stages_s[-1] - end_s, self._batches[0]
        paces_s = self.now_s - now_s, self.front.free_s - reply_s
        if max(abs(pace_s - period_s) for pace_s in paces_s) < period_s / 100:
            fitting = self._pages.free / batch.byte_growth if batch.byte_growth > 1 else math.inf
            growing = context * REPEATED_GROWTH / self.replica.q_len
            self._repeats = max(0, int(min(batch.steps_to_an_end - 1, fitting, growing)))
            self._period_s = period_s

    def _repeat(self) -> None:
        steps, batch, self._repeats = self._repeats, self._batches[0], 0
        time_s = steps * self._period_s
        batch.advance(steps)
        self._pages.held += steps * batch.byte_growth
        self._log.gap(self._period_s, steps * len(batch.members))
        self._log.joules += steps * self._joules
        self.now_s += time_s
        self.front.skip(time_s)
        self._stages_s[0] += time_s
        batch.free_s += time_s
        batch.token_s += time_s
        if self._launched:
            self._launched[0] = self._launched[0]._replace(end_s=self._stages_s[0])
