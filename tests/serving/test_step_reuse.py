"""The simulation's shortcuts, against a run in which the timing core costs every step as it is."""

import pytest

from tilecast.model.llm.deployment import deploy
from tilecast.model.llm.operations import Part, count_tokens
from tilecast.model.llm.step import time_step
from tilecast.serving.server import STEADY_STEPS
from tilecast.serving.simulation import Plan, read_traffic, run
from tilecast.serving.simulation.cluster import Cluster
from tilecast.serving.simulation.costs import Cost, Keys, costs_of
from tilecast.serving.simulation.replica import Replica


class EveryStep(Replica):
    """No step repeats, no length is rounded, and each decode has its own context."""

    repeats = False

    def __init__(self, plan, deployment, *others, **named):
        super().__init__(plan, deployment, *others, **named)
        self._costs = WholeSteps(deployment)

    def decodes(self, batch):
        return [
            Part(
                "decode", 1, self.q_len, one.context + round((batch._step - joined) * growth) + self.q_len - 1
            )
            for one, (joined, growth, *_) in batch.members.items()
        ]


class WholeSteps:
    def __init__(self, deployment):
        self.deployment = deployment

    def step(self, prompts, decodes, keys, padded):
        tokens = count_tokens(prompts + decodes)
        padding = padded(tokens, bool(prompts)) - tokens
        step = time_step(self.deployment, *decodes, *prompts, in_a_row=STEADY_STEPS)
        time_us = sum(op.time_us for op in step.operations if op.group != "engine")
        if padding:  # which every layer's products and experts take, but not attention or the head
            whole, bare = (self._tokenwise_us(count) for count in (tokens + padding, tokens))
            time_us += whole - bare
        return Cost(time_us, 0.0, sum(op.count * len(op.estimate.launches) for op in step.operations))

    def _tokenwise_us(self, tokens):
        step = time_step(self.deployment, Part("prefill", 1, tokens, tokens), in_a_row=STEADY_STEPS)
        return sum(op.time_us for op in step.operations if op.group != "attention")


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama-3.1-70b", {"tp": 4, "pp": 2}),
        ("gpt-oss-120b", {"tp": 2}),
        ("qwen3-next-80b-a3b", {"tp": 4}),
        ("deepseek-v3", {"tp": 8}),
        ("deepseek-v3", {"tp": 32, "ep": 32, "dp_attention": True}),
    ],
)
@pytest.mark.parametrize("part", [Part("decode", 64, 1, 2048), Part("prefill", 1, 2048, 4096)])
def test_a_round_steps_three_sums_are_the_whole_step(model, layout, part):
    deployment = deploy(model, "h200", engine="vllm", **layout)
    prompts, decodes = ([part], []) if part.phase == "prefill" else ([], [part])
    step = time_step(deployment, part, in_a_row=STEADY_STEPS)
    cost = costs_of(deployment).step(prompts, decodes, Keys(), lambda tokens, _: tokens)
    host_us = sum(op.time_us for op in step.operations if op.group == "engine")
    assert cost.time_us == pytest.approx(step.time_us - host_us, rel=0.003)


CHAT = {"input_len": "lognormal:700:1:8000", "output_len": "uniform:20:120", "requests": 100}


@pytest.mark.parametrize(
    ("model", "layout", "load"),
    [
        ("llama-3.1-8b", {}, {"rate": 12}),
        ("llama-3.1-8b", {}, {"concurrency": 48}),
        ("qwen3-30b-a3b", {}, {"rate": 8}),
        ("gemma-3-27b", {"tp": 2}, {"concurrency": 16}),
        ("deepseek-v2-lite", {}, {"concurrency": 16}),
    ],
)
def test_reusing_costs_moves_the_means_by_under_one_percent(model, layout, load):
    plan, traffic = Plan(deploy(model, "h100", engine="vllm", **layout)), read_traffic(**CHAT, **load)
    quick, slow = run(plan, traffic), Cluster(plan, traffic, EveryStep).run()
    for key in "latency_s", "tpot_ms", "tokens_per_s":
        assert getattr(quick, key) == pytest.approx(getattr(slow, key), rel=0.01)
