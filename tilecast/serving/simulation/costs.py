"""What a step costs on the GPU. The timing core costs a few rounded shapes, and other steps scale from those.

A step is three sums: the layers' work on each token, attention over the sequences, and the LM head.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from operator import mul
from statistics import NormalDist
from typing import NamedTuple

from tilecast.model.launch import ceil_div
from tilecast.model.llm.attention import attention_calls
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.forward import forward_calls, head_calls
from tilecast.model.llm.layers import Layer
from tilecast.model.llm.operations import Call, Part, Parts, count_tokens, fullest_share
from tilecast.model.llm.step import added_load, estimator
from tilecast.model.timing.power import Load, idle_watts, throttle_us
from tilecast.model.workloads import HostWork
from tilecast.serving.server import STEADY_STEPS

# Rounded sizes in each doubling. GEMMs take most of the time, and step up with each wave of tiles.
TOKEN_SIZES, PROMPT_SIZES, BATCH_SIZES, CONTEXT_SIZES = 16, 4, 8, 2
RAGGED_LENGTHS = 16  # different contexts that stand for a batch's
EVEN = 0.05  # a batch whose contexts spread less than this is taken as even
GOLDEN = (math.sqrt(5) - 1) / 2


class Cost(NamedTuple):
    time_us: float  # through every stage of a pipeline
    microjoules: float  # of one GPU in each stage, beyond its idle power
    launches: float


class Keys(NamedTuple):
    """What a decode batch's mean context leaves unsaid."""

    spread: float = 0.0  # the contexts' standard deviation over their mean
    l2_share: float = 0.0  # of its keys, those of shared prefixes that come from L2


Sums = Sequence[float]  # the fields of a Load, and then the launches
Terms = list[tuple[float, Sums]]


class Costs:
    """Of one deployment's steps, with no host time."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self._estimate = estimator(deployment.gpu, deployment.impl, deployment.engine)
        self._spare_w = deployment.gpu.power_limit - idle_watts(deployment.gpu)
        gpu, measured = deployment.gpu, deployment.gpu.measured
        self._l2_saving = 1 - gpu.hbm_bandwidth * measured.hbm_efficiency / (
            gpu.l2_bandwidth * measured.l2_efficiency
        )
        self._tokenwise, self._attention = cache(self._tokenwise_sums), cache(self._attention_sums)
        self._head = cache(lambda rows: self._sums([(1, head_calls(deployment, rows))]))

    def step(self, prompts: Parts, decodes: Parts, keys: Keys, padded: Callable[[int, bool], int]) -> Cost:
        """`decodes` is at most one part, with the mean context."""
        deployment, parts = self.deployment, [*prompts, *decodes]
        own = fullest_share(parts, deployment.attention_groups)
        tokens, own_tokens = count_tokens(parts), count_tokens(own)
        if own is not parts:
            prompts = [part for part in own if part.phase == "prefill"]
            decodes = [part for part in own if part.phase == "decode"]
        in_graph = padded(own_tokens, bool(prompts))
        size = in_graph if in_graph <= 256 else _rounded(in_graph, TOKEN_SIZES)
        others = _rounded((tokens - own_tokens) * size / own_tokens, BATCH_SIZES)
        tp_group = fullest_share(parts, deployment.stage_gpus // deployment.tp)
        rows = _rounded(sum([part.sampled for part in tp_group]), BATCH_SIZES)
        terms = [(in_graph / size, self._tokenwise(size, others)), (1.0, self._head(rows))]
        if prompts:
            terms += self._mixed(prompts, next(iter(decodes), None), keys.spread)
        if decodes and (keys.l2_share or not prompts):
            spread = 2 ** round(math.log2(keys.spread)) if keys.spread > EVEN else 0
            alone = self._decoding(decodes[0], spread)
            if not prompts:
                terms += alone
            if keys.l2_share:
                terms += self._from_l2(alone, keys.l2_share)
        return self._cost(terms)

    def _from_l2(self, decoding: Terms, share: float) -> Terms:
        """What is saved. Only the wait for HBM shrinks, which is the time that the clock does not set."""
        return [
            (-share * scale, (self._l2_saving * (time_us - clocked_us), 0, 0, hbm_uj, 0))
            for scale, (time_us, clocked_us, _, hbm_uj, _) in decoding
        ]

    def _decoding(self, decodes: Part, spread: float) -> Terms:
        """Between two rounded contexts."""
        _, batch, q_len, kv_len = decodes
        size, gap = (
            _rounded(batch, BATCH_SIZES),
            1 << max(4, kv_len.bit_length() - CONTEXT_SIZES.bit_length()),
        )
        below, above = kv_len - kv_len % gap, kv_len % gap / gap
        return [
            (share * batch / size, self._attention((), Part("decode", size, q_len, context), spread))
            for share, context in ((1 - above, max(q_len, below)), (above, below + gap))
        ]

    def _mixed(self, prompts: Parts, decodes: Part | None, spread: float) -> Terms:
        """The prompts scale with their scores. What the decodes add to that launch scales with their keys."""
        longest, *rest = sorted(prompts, key=_scores, reverse=True)
        rounded = _like([longest], PROMPT_SIZES), *([_like(rest, 2)] if rest else [])
        alone, scale = self._attention(rounded), sum(map(_scores, prompts)) / sum(map(_scores, rounded))
        if not decodes:
            return [(scale, alone)]
        _, batch, q_len, kv_len = decodes
        beside = Part("decode", _rounded(batch, 1), q_len, max(q_len, _rounded(kv_len, 1)))
        added = _scores(decodes) / _scores(beside)
        coarse = (_like(prompts, 2),)  # what they add hardly depends on the prompts' own shapes
        both = self._attention(coarse, beside, float(round(spread)))
        return [(scale, alone), (added, both), (-added, self._attention(coarse))]

    def _cost(self, terms: Terms) -> Cost:
        time_us = clocked_us = chip_uj = hbm_uj = launches = 0.0
        for scale, sums in terms:
            time_us += scale * sums[0]
            clocked_us += scale * sums[1]
            chip_uj += scale * sums[2]
            hbm_uj += scale * sums[3]
            launches += scale * sums[4]
        time_us += throttle_us(self.deployment.gpu, Load(time_us, clocked_us, chip_uj, hbm_uj), STEADY_STEPS)
        return Cost(time_us, min(chip_uj + hbm_uj, self._spare_w * time_us), launches)

    def _tokenwise_sums(self, own_tokens: int, other_tokens: int) -> Sums:
        """A whole step, less its attention and its head. Other groups' tokens only meet the experts."""
        deployment = self.deployment
        own, groups = Part("prefill", 1, own_tokens, own_tokens), deployment.attention_groups - 1
        each = min(own_tokens, ceil_div(other_tokens, groups or 1))
        parts = [own, Part("prefill", min(groups, round(other_tokens / each)), each, each)] if each else [own]
        rows = sum(part.batch for part in fullest_share(parts, deployment.stage_gpus // deployment.tp))
        sums = self._sums(forward_calls(deployment, parts)), self._attention((own,)), self._head(rows)
        return [whole - attention - head for whole, attention, head in zip(*sums, strict=True)]

    def _attention_sums(self, prompts: Parts, decodes: Part | None = None, spread: float = 0) -> Sums:
        deployment, parts = self.deployment, [*(_ragged(decodes, spread) if decodes else ()), *prompts]

        def calls(layer: Layer) -> Iterable[Call]:
            projections = deployment.weights[layer].keys() - {"KV expansion"}
            return (
                call for call in attention_calls(deployment, layer, parts) if call.name not in projections
            )

        return self._sums((layer.layers, calls(layer)) for layer in deployment.model.attention)

    def _sums(self, layers: Iterable[tuple[int, Iterable[Call]]]) -> Sums:
        counted = [
            (times * repeats, self._estimate(work, group == "elementwise", stand_in), hidden)
            for times, calls in layers
            for _, group, work, repeats, stand_in, hidden in calls
            if not isinstance(work, HostWork)
        ]
        launches = sum([count * len(estimate.launches) for count, estimate, _ in counted])
        return *Load.total([(count, added_load(call, hidden)) for count, call, hidden in counted]), launches


def costs_of(deployment: Deployment) -> Costs:
    """Kept from run to run. A GPU's own host costs are no part of them, so a fit of those reuses them too."""

    return _costs(replace(deployment, gpu=deployment.gpu.model_copy(update={"host": {}})))


_costs = lru_cache(maxsize=32)(Costs)


def _rounded(size: float, per_doubling: int) -> int:
    gap = 1 << max(0, int(size).bit_length() - per_doubling.bit_length())
    return gap * round(size / gap)


def _scores(part: Part) -> float:
    return part.batch * part.q_len * (part.kv_len - (part.q_len - 1) / 2)


def _like(prompts: Parts, per_doubling: int) -> Part:
    """Equal prompts of a rounded shape, with about the same tokens and scores."""
    tokens = count_tokens(prompts)
    batch = _rounded(len(prompts), per_doubling)
    q_len = max(1, _rounded(tokens / batch, per_doubling))
    cached = sum(map(_scores, prompts)) / tokens - (tokens / batch + 1) / 2
    return Part("prefill", batch, q_len, q_len + (_rounded(cached, 2) if cached > math.sqrt(q_len) else 0))


def _ragged(decodes: Part, spread: float) -> list[Part]:
    """Lognormal contexts with this mean and spread, in no order. Equal ones would all end a wave together."""
    kinds = min(decodes.batch, RAGGED_LENGTHS) if spread else 1
    normal = NormalDist(0, math.sqrt(math.log(1 + spread**2)) or 1)
    places = sorted(range(kinds), key=lambda place: (place + 1) * GOLDEN % 1)
    sizes = [math.exp(normal.inv_cdf((place + 0.5) / kinds)) for place in places]
    counts = [(decodes.batch + turn) // kinds for turn in range(kinds)]
    unit = decodes.batch * decodes.kv_len / sum(map(mul, counts, sizes))
    return [
        Part("decode", count, decodes.q_len, max(decodes.q_len, round(unit * size)))
        for count, size in zip(counts, sizes, strict=True)
    ]
