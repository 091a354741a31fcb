"""From steps to requests: how prefill and decode share a replica, in a static batch or steady serving."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from tilecast.model.launch import ceil_div
from tilecast.model.llm.deployment import Deployment, deploy
from tilecast.model.llm.description import Model
from tilecast.model.llm.footprint import Memory
from tilecast.model.llm.generation import Generation
from tilecast.model.llm.operations import Part
from tilecast.model.llm.requests import Requests, require_tokens
from tilecast.model.llm.speculation import Speculation
from tilecast.model.llm.step import Step, time_step

# Three-point Gauss-Legendre quadrature: where to sample a range, and each sample's weight.
SAMPLES = ((0.5 - math.sqrt(0.15), 5 / 18), (0.5, 8 / 18), (0.5 + math.sqrt(0.15), 5 / 18))
STEADY_STEPS = 10_000  # enough for the power limit to have settled


class Decoding(NamedTuple):
    """A request's later tokens: `steps` steps, or rounds of speculation, of `step_us` on average."""

    steps: float
    step_us: float
    typical: Step
    speculation: Speculation | None


class Prefilling(NamedTuple):
    """A group of prompts from start to end, in `steps` steps."""

    steps: int
    total_us: float
    last_us: float  # the slowest step, which attends to the most
    typical: Step


class Server:
    """One deployment at work on one kind of request."""

    def __init__(self, deployment: Deployment, requests: Requests) -> None:
        self.deployment, self.requests = deployment, requests
        self._drafter = _beside(deployment, requests.draft) if isinstance(requests.draft, Model) else None
        self._step = cache(partial(time_step, deployment))

    def memory(self, batch: int) -> Memory:
        """With every request at its full length."""
        context = self.requests.context
        draft = Memory(self._drafter, batch, context) if self._drafter else None
        return Memory(self.deployment, batch, context, draft)

    def run(self, batch: int) -> Generation:
        """A pipeline keeps one micro-batch in each stage, so a request meets only those of its own."""
        tokens = batch * (self.requests.context + (self.requests.draft_len or 0))
        require_tokens(tokens, "`batch` times the sum of `input_len` and `output_len`")
        micro_batch = ceil_div(batch, self.deployment.pp)
        return (self._static if self.requests.mode == "static" else self._serving)(batch, micro_batch)

    def _static(self, batch: int, micro_batch: int) -> Generation:
        """The prompts are prefilled together, or as many at a time as a step holds. Then all decode."""
        pp, together = self.deployment.pp, min(micro_batch, self._prompts_a_step)
        rounds, rest = divmod(micro_batch, together)
        prefilling = self._prefilling(together, rounds)
        prefill_us = rounds * prefilling.total_us + (self._prefilling(rest, rounds).total_us if rest else 0)
        prefill_us *= (min(batch, pp) + pp - 1) / pp  # the last micro-batch waits for the first stage
        decoding = self._decoding(micro_batch)
        slowest_us = decoding.step_us * self._growth(decoding)
        decode_us = decoding.steps * decoding.step_us
        return self._answer(batch, prefill_us, decode_us, slowest_us, prefill_us, prefilling, decoding)

    def _serving(self, batch: int, micro_batch: int) -> Generation:
        """While one request lives, every request in flight is replaced, and so prefilled, once."""
        decoding = self._decoding(micro_batch)
        life = self._chunks + decoding.steps
        running = min(micro_batch, max(1, math.floor(self._prompts_a_step * life / self._chunks)))
        if running < micro_batch:  # the others wait for room in a step
            decoding = self._decoding(running)
            life = self._chunks + decoding.steps
        together = min(running, math.ceil(running * self._chunks / life))
        riders = decoding.typical.parts[0]._replace(batch=running - together)
        prefilling = self._prefilling(together, STEADY_STEPS, riders)
        groups = running / together
        prefill_us = groups * prefilling.total_us
        life_us = prefill_us + max(0.0, life - groups * prefilling.steps) * decoding.step_us
        slowest_us = prefilling.last_us if riders.batch else decoding.step_us * self._growth(decoding)
        ttft_us, wait_us = prefilling.total_us, life_us * (micro_batch / running - 1)
        answer = self._answer(batch, ttft_us, life_us - ttft_us, slowest_us, prefill_us, prefilling, decoding)
        return replace(answer, ttft_ms=(ttft_us + wait_us) / 1000, wait_ms=wait_us / 1000)

    def _answer(
        self,
        batch: int,
        ttft_us: float,
        decode_us: float,
        slowest_us: float,
        prefill_us: float,
        prefilling: Prefilling,
        decoding: Decoding,
    ) -> Generation:
        later_tokens = self.requests.output_len - 1
        tpot_us = decode_us / later_tokens if later_tokens else decoding.step_us
        return Generation(
            self.deployment,
            self.requests,
            batch,
            ttft_us / 1000,
            tpot_us / 1000,
            max(slowest_us, tpot_us) / 1000,
            0.0,
            prefilling.typical,
            decoding.typical,
            min(1.0, prefill_us / (ttft_us + decode_us)),
            decoding.speculation,
            self.memory(batch),
        )

    @property
    def _chunks(self) -> int:
        """Steps that one prompt takes."""
        return ceil_div(self.requests.input_len, self.requests.chunk_size or self.requests.input_len)

    @property
    def _prompts_a_step(self) -> int:
        """Each group of data-parallel attention has its own budget of tokens."""
        chunk_size = self.requests.chunk_size or self.requests.input_len * 2**40
        return max(1, chunk_size // self.requests.input_len) * self.deployment.attention_groups

    def _prefilling(self, prompts: int, in_a_row: int, riders: Part | None = None) -> Prefilling:
        """Each chunk reads the weights and the earlier cache again. `riders` decode in the same steps."""
        input_len, chunks = self.requests.input_len, self._chunks
        chunk_size = self.requests.chunk_size or input_len
        others = (riders,) if riders and riders.batch else ()

        def chunk(index: int) -> Part:
            end = min(input_len, (index + 1) * chunk_size)
            return Part("prefill", prompts, end - index * chunk_size, end)

        def step(index: int) -> Step:
            return self._step(chunk(index), *others, in_a_row=in_a_row * chunks)

        def step_us(index: int) -> float:
            draft_us = time_step(self._drafter, chunk(index)).time_us if self._drafter else 0.0
            return step(index).time_us + draft_us + self.requests.step_overhead_us

        last_us = step_us(chunks - 1)
        if chunks == 1:
            return Prefilling(1, last_us, last_us, step(0))
        total_us = (chunks - 1) * _mean(step_us, 0, chunks - 2) + last_us
        return Prefilling(chunks, total_us, max(last_us, step_us(chunks - 2)), step((chunks - 1) // 2))

    def _decoding(self, batch: int) -> Decoding:
        requests = self.requests
        first, last = requests.input_len + 1, requests.input_len + max(1, requests.output_len - 1)
        middle = round((first + last) / 2)

        @cache
        def step(draft_len: int, context: int = middle) -> Step:
            part = Part("decode", batch, 1 + draft_len, context + draft_len)
            return self._step(part, in_a_row=STEADY_STEPS if requests.mode == "serving" else last - first + 1)

        speculation = self._speculation(step)
        draft_len = speculation.draft_len if speculation else 0
        step_us = _mean(lambda context: step(draft_len, context).time_us, first, last)
        step_us += requests.step_overhead_us + (1000 * speculation.draft_ms if speculation else 0)
        steps = (requests.output_len - 1) / (speculation.tokens_per_step if speculation else 1)
        return Decoding(steps, step_us, step(draft_len), speculation)

    def _growth(self, decoding: Decoding) -> float:
        """The last decode step's time over the typical one's."""
        part = decoding.typical.parts[0]
        last = part._replace(kv_len=max(part.kv_len, self.requests.context - 1))
        return max(1.0, self._step(last).time_us / self._step(part).time_us)

    def _speculation(self, step: Callable[[int], Step]) -> Speculation | None:
        requests, draft = self.requests, self.requests.draft
        if draft is None:
            return None
        if isinstance(draft, Model):
            assert self._drafter
            name, token_us = draft.name, time_step(self._drafter, *step(0).parts).time_us
        else:
            name, token_us = f"{draft:g} of a step" if draft else "ngram", draft * step(0).time_us
        overhead_ms = requests.step_overhead_us / 1000
        plan = Speculation(
            name, requests.draft_len or 1, requests.acceptance, token_us / 1000, overhead_ms, step
        )
        return plan if requests.draft_len else replace(plan, draft_len=plan.best_draft_len)


def _mean(time_us: Callable[[int], float], first: int, last: int) -> float:
    """The mean over `first` to `last`, from three samples: exact for a cubic, whatever the count."""
    if last - first < len(SAMPLES):
        return sum(map(time_us, range(first, last + 1))) / (last - first + 1)
    return sum(weight * time_us(round(first + place * (last - first))) for place, weight in SAMPLES)


def _beside(target: Deployment, draft: Model) -> Deployment:
    """A draft model runs on its target's GPUs, split as widely as its heads allow."""
    tp = max(tp for tp in range(1, target.tp + 1) if target.tp % tp == 0 and draft.splits(tp))
    dtype, kv_dtype, engine = target.dtype, target.kv_dtype, target.engine
    return deploy(draft, target.gpu, tp=tp, dtype=dtype, kv_dtype=kv_dtype, impl=target.impl, engine=engine)
