"""From steps to requests: how prefill and decode share a replica, in a static batch or steady serving."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

from tilecast.errors import MAX_TOKENS, require_tokens
from tilecast.model.launch import ceil_div
from tilecast.model.llm.deployment import Deployment, deploy
from tilecast.model.llm.description import Model
from tilecast.model.llm.footprint import Memory
from tilecast.model.llm.host import Host
from tilecast.model.llm.operations import Part
from tilecast.model.llm.step import Step, time_step
from tilecast.serving.generation import Generation
from tilecast.serving.requests import Requests
from tilecast.serving.speculation import Speculation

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
    """A group of prompts from start to end, in one step or one a chunk."""

    total_us: float
    last_us: float  # the slowest step, which attends to the most
    typical: Step


class RequestTiming(NamedTuple):
    """One request from start to end."""

    prefill: Step  # a typical one
    decoding: Decoding
    first_us: float  # from the start of its prefill to its first token
    later_us: float  # from there to its last
    wait_us: float = 0.0  # before its prefill
    stall_us: float = 0.0  # the longest step that it shares with others' prompts
    mixed_us: float = 0.0  # of `later_us`, all such steps
    admission_us: float = 0.0  # in the front end, and until the scheduler next looks
    late_us: float = 0.0  # of `later_us`, what a front end that has fallen behind adds

    @property
    def latency_us(self) -> float:
        return self.admission_us + self.wait_us + self.first_us + self.later_us


class Server:
    """One deployment at work on one kind of request."""

    def __init__(self, deployment: Deployment, requests: Requests) -> None:
        if deployment.engine and not requests.chunk_size:
            requests = replace(requests, chunk_size=deployment.budget.chunk_size)
        self.deployment, self.requests = deployment, requests
        self._drafter = _beside(deployment, requests.draft) if isinstance(requests.draft, Model) else None
        self.step: Callable[..., Step] = cache(partial(time_step, deployment))
        self._host = Host.of(deployment, requests.draft)

    def memory(self, batch: int) -> Memory:
        """With every request at its full length."""
        context = self.requests.context
        draft = Memory(self._drafter, batch, context) if self._drafter else None
        return Memory(self.deployment, batch, context, draft)

    def run(self, batch: int) -> Generation:
        requests = self.requests
        tokens = batch * (requests.context + (requests.draft_len or 0))
        require_tokens(tokens, "`batch` times the sum of `input_len` and `output_len`")
        timing = self.timing(batch)
        decoding, later_tokens = timing.decoding, requests.output_len - 1
        tpot_us = timing.later_us / later_tokens if later_tokens else decoding.step_us
        steps_us = timing.first_us + timing.later_us - timing.late_us
        decode_share = decoding.steps * decoding.step_us / steps_us
        return Generation(
            deployment=self.deployment,
            requests=requests,
            batch=batch,
            ttft_ms=(timing.admission_us + timing.wait_us + timing.first_us) / 1000,
            tpot_ms=tpot_us / 1000,
            max_gap_ms=max(timing.stall_us or self._last_step_us(decoding), tpot_us) / 1000,
            wait_ms=timing.wait_us / 1000,
            prefill=timing.prefill,
            decode=decoding.typical,
            prefill_share=max(0.0, 1 - decode_share),
            prefill_step_share=(timing.first_us + timing.mixed_us) / steps_us,
            streaming_share=timing.late_us / (timing.first_us + timing.later_us),
            speculation=decoding.speculation,
            memory=self.memory(batch),
        )

    def timing(self, batch: int) -> RequestTiming:
        """Requests beyond the budget of sequences wait for others to end."""
        admitted, admission_us = (
            min(batch, self._most_sequences),
            self._host.front_us(self.requests.input_len),
        )
        if self.requests.mode == "static":  # in even waves, of which the last is the one shown
            turns: float = ceil_div(batch, admitted)
            timing = self._static(math.ceil(batch / turns))
        else:
            serving = self._mixing if self._host.scheduler.mixes_phases else self._alternating
            timing, turns = serving(admitted), batch / admitted
            if self.deployment.engine and 1 < batch == admitted:  # the rest of this step, and any queued one
                admission_us += (0.5 + self._host.scheduler.runs_ahead) * timing.decoding.step_us
            timing = self._streamed(timing, admitted)
        served_us = timing.wait_us + timing.first_us + timing.later_us
        return timing._replace(wait_us=timing.wait_us + (turns - 1) * served_us, admission_us=admission_us)

    def _streamed(self, timing: RequestTiming, batch: int) -> RequestTiming:
        """Tokens reach the clients no faster than the front end sends them."""
        least_us = self._host.streaming_us(batch, self.requests.input_len, 1 + timing.decoding.steps)
        late_us = max(0.0, least_us - timing.latency_us)
        if self._host.merges(batch):  # it is taking requests in that falls behind
            return timing._replace(wait_us=timing.wait_us + late_us)
        return timing._replace(later_us=timing.later_us + late_us, late_us=late_us)

    def _static(self, batch: int) -> RequestTiming:
        """The prompts are prefilled together, or as many at a time as a step holds. Then all decode."""
        pp, micro_batch = self.deployment.pp, self._micro_batch(batch)
        together = min(micro_batch, self._prompts_a_step)
        rounds, rest = divmod(micro_batch, together)
        prefilling = self._prefilling(together, rounds)
        first_us = rounds * prefilling.total_us + (self._prefilling(rest, rounds).total_us if rest else 0)
        # Every step passes the first stage in turn, and the last one then passes the others.
        first_us = (min(batch, pp) * first_us + (pp - 1) * prefilling.last_us) / pp
        decoding = self._decoding(micro_batch)
        return RequestTiming(prefilling.typical, decoding, first_us, decoding.steps * decoding.step_us)

    def _mixing(self, batch: int) -> RequestTiming:
        """While one request lives, every request in flight is replaced, and so prefilled, once."""
        micro_batch, chunks = self._micro_batch(batch), self._chunks
        decoding = self._decoding(micro_batch)
        running = min(micro_batch, math.floor(self._prompts_a_step * (1 + decoding.steps / chunks)))
        if running < micro_batch:  # the others wait for room in a step
            decoding = self._decoding(running)
        steps = chunks + decoding.steps
        # With DP attention every rank waits for the slowest, so they all prefill at once.
        together = min(running, self.deployment.attention_groups)
        mean_rounds = running / together * chunks / steps  # in a step, so each step has `most` or one fewer
        most = math.ceil(round(mean_rounds, 9))

        def mixed(rounds: int) -> Prefilling:
            prompts = min(running, rounds * together)
            piggybacked_decodes = decoding.typical.parts[0]._replace(batch=running - prompts)
            return self._prefilling(prompts, STEADY_STEPS, piggybacked_decodes, running)

        fuller = mixed(most)
        lighter_us = mixed(most - 1).total_us / chunks if most > 1 else decoding.step_us
        lighter_share = most - mean_rounds
        request_us = steps * (lighter_share * lighter_us + (1 - lighter_share) * fuller.total_us / chunks)
        wait_us = request_us * (micro_batch / running - 1)
        stall_us = fuller.last_us if most * together < running or batch > micro_batch else 0
        later_us = request_us - fuller.total_us
        mixed_us = later_us - (steps * lighter_share * lighter_us if most == 1 else 0)
        timing = RequestTiming(
            fuller.typical, decoding, fuller.total_us, later_us, wait_us, stall_us, mixed_us
        )
        return self._pipelined(timing, fuller, batch)

    def _alternating(self, batch: int) -> RequestTiming:
        """Prompts run first and alone, so every decode stalls until their last chunk is done."""
        micro_batch = self._micro_batch(batch)
        decoding = self._decoding(micro_batch)
        arriving = max(self.deployment.attention_groups, math.ceil(micro_batch / (1 + decoding.steps)))
        together = min(micro_batch, arriving, self._prompts_a_step)
        own = self._prefilling(together, STEADY_STEPS, in_flight=micro_batch)
        others_us = (micro_batch / together - 1) * own.total_us
        wait_us, mixed_us = (0.0, others_us) if decoding.steps else (others_us, 0.0)
        stall_us = own.total_us + decoding.step_us if batch > together else 0
        later_us = decoding.steps * decoding.step_us + mixed_us
        timing = RequestTiming(own.typical, decoding, own.total_us, later_us, wait_us, stall_us, mixed_us)
        return self._pipelined(timing, own, batch)

    def _pipelined(self, timing: RequestTiming, own: Prefilling, batch: int) -> RequestTiming:
        """A prompt's chunks follow one another through the stages, in turns that other micro-batches lose."""
        pp = self.deployment.pp
        turn_us = (own.total_us - own.last_us) / pp
        timing, lost_us = (
            timing._replace(first_us=own.total_us - (pp - 1) * turn_us),
            (min(batch, pp) - 1) * turn_us,
        )
        if not timing.decoding.steps:
            return timing._replace(wait_us=timing.wait_us + lost_us)
        return timing._replace(later_us=timing.later_us + lost_us, mixed_us=timing.mixed_us + lost_us)

    @property
    def _most_sequences(self) -> int:
        """An engine's budget holds for each group of DP attention, and for each stage of a pipeline."""
        deployment = self.deployment
        groups = deployment.attention_groups * deployment.pp
        usual = deployment.budget.max_seqs if deployment.engine else MAX_TOKENS
        return groups * (self.requests.max_seqs or usual)

    def _micro_batch(self, batch: int) -> int:
        """A pipeline keeps one micro-batch in each stage, so a request meets only those of its own."""
        return ceil_div(batch, self.deployment.pp)

    @property
    def _chunks(self) -> int:
        """Steps that one prompt takes."""
        return ceil_div(self.requests.input_len, self.requests.chunk_size or self.requests.input_len)

    @property
    def _prompts_a_step(self) -> int:
        """Each group of data-parallel attention has its own budget of tokens."""
        if not (chunk_size := self.requests.chunk_size):
            return MAX_TOKENS
        return max(1, chunk_size // self.requests.input_len) * self.deployment.attention_groups

    def _prefilling(
        self, prompts: int, in_a_row: int, piggybacked_decodes: Part | None = None, in_flight: int = 0
    ) -> Prefilling:
        """Each chunk reads the weights and the earlier cache again."""
        input_len, chunks = self.requests.input_len, self._chunks
        chunk_size = self.requests.chunk_size or input_len
        others = (piggybacked_decodes,) if piggybacked_decodes and piggybacked_decodes.batch else ()

        # Requests of one length end together, so their successors share a step, and the host's work on it.
        sharing = max(1.0, min(in_flight, self._prompts_a_step) / prompts)

        def chunk(index: int) -> Part:
            end = min(input_len, (index + 1) * chunk_size)
            return Part("prefill", prompts, end - index * chunk_size, end)

        def step(index: int) -> Step:
            return self.step(chunk(index), *others, in_a_row=in_a_row * chunks)

        def step_us(index: int) -> float:
            drafting_us = self._draft_us(chunk(index))
            alone_us = self._host.paced_us(step(index), self.requests.draft_len or 1, drafting_us)
            return max(step(index).time_us + drafting_us, alone_us / sharing) + self.requests.step_overhead_us

        last_us = step_us(chunks - 1)
        if chunks == 1:
            return Prefilling(last_us, last_us, step(0))
        total_us = (chunks - 1) * _mean(step_us, 0, chunks - 2) + last_us
        return Prefilling(total_us, max(last_us, step_us(chunks - 2)), step((chunks - 1) // 2))

    def _decoding(self, batch: int) -> Decoding:
        requests = self.requests
        first, last = requests.input_len + 1, requests.input_len + max(1, requests.output_len - 1)
        middle = round((first + last) / 2)
        in_a_row = STEADY_STEPS if requests.mode == "serving" else last - first + 1
        speculation = self._speculation(partial(_decode_step, self.deployment, batch, in_a_row, middle))
        draft_len = speculation.draft_len if speculation else 0
        groups, q_len = self.deployment.attention_groups, 1 + draft_len
        tokens = ceil_div(batch, groups) * q_len
        padding = groups * ((self._host.padded(tokens) - tokens) // q_len)

        def step(context: int, *others: Part) -> Step:
            return self.step(Part("decode", batch, q_len, context + draft_len), *others, in_a_row=in_a_row)

        # A graph's spare places hold tokens with no cache.
        spare = [Part("decode", padding, q_len, q_len)] if padding else []
        drafting = draft_len, 1000 * draft_len * speculation.draft_token_ms if speculation else 0.0
        step_us = _mean(lambda context: self._host.paced_us(step(context, *spare), *drafting), first, last)
        step_us += requests.step_overhead_us
        steps = (requests.output_len - 1) / (speculation.tokens_per_step if speculation else 1)
        return Decoding(steps, step_us, step(middle), speculation)

    def _last_step_us(self, decoding: Decoding) -> float:
        """The decode step over the longest cache."""
        part = decoding.typical.parts[0]
        last = part._replace(kv_len=max(part.kv_len, self.requests.context - 1))
        return decoding.step_us * max(1.0, self.step(last).time_us / self.step(part).time_us)

    def _speculation(self, step: Callable[[int], Step]) -> Speculation | None:
        requests, draft = self.requests, self.requests.draft
        if draft is None:
            return None
        if isinstance(draft, Model):
            name, token_us = draft.name, self._draft_us(*step(0).parts)
        else:
            name, token_us = f"{draft:g} of a step" if draft else "ngram", draft * step(0).time_us
        overhead_ms, hosts = requests.step_overhead_us / 1000, (Host.of(self.deployment), self._host)
        plan = Speculation(
            name, requests.draft_len or 1, requests.acceptance, token_us / 1000, overhead_ms, step, hosts
        )
        return plan if requests.draft_len else replace(plan, draft_len=plan.best_draft_len)

    def _draft_us(self, *parts: Part) -> float:
        return time_step(self._drafter, *parts).time_us if self._drafter else 0.0


@lru_cache(maxsize=64)
def _decode_step(deployment: Deployment, batch: int, in_a_row: int, context: int, draft_len: int) -> Step:
    """Not a closure, since a speculative result holds it and must pickle."""
    return time_step(deployment, Part("decode", batch, 1 + draft_len, context + draft_len), in_a_row=in_a_row)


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
