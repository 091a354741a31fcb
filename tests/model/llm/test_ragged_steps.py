import pytest

from tilecast.model.llm.deployment import deploy
from tilecast.model.llm.operations import Part, fullest_share
from tilecast.model.llm.step import time_step
from tilecast.model.workloads import Attention

RAGGED = (
    Part("prefill", 1, 700, 700),
    Part("prefill", 1, 300, 5000),
    *(Part("decode", 1, 1, 3000 + 99 * i) for i in range(20)),
)


def attention_launches(model, parts, **options):
    step = time_step(deploy(model, "h100", **options), *parts)
    return [op for op in step.operations if isinstance(op.estimate.workload, Attention)]


@pytest.mark.parametrize("engine", [None, "vllm", "sglang"])
def test_a_layer_launches_attention_once_for_all_sequences(engine):
    (op,) = attention_launches("llama-3.1-8b", RAGGED, engine=engine)
    assert (op.count, op.estimate.workload.batch, op.estimate.workload.tokens) == (32, 22, 1020)
    apart = [attention_launches("llama-3.1-8b", [part], engine=engine)[0] for part in RAGGED]
    assert op.estimate.flops == sum(one.estimate.flops for one in apart)
    assert max(one.time_us for one in apart) < op.time_us < sum(one.time_us for one in apart)


@pytest.mark.parametrize(
    "model", ["deepseek-v3", "deepseek-v3.2", "deepseek-v4-flash", "gemma-3-27b", "llama-4-scout"]
)
def test_more_lengths_add_no_launches(model):
    assert len(attention_launches(model, RAGGED)) == len(attention_launches(model, RAGGED[:3]))


def test_mla_runs_prompts_and_decodes_through_a_kernel_each():
    batches = {op.name: op.estimate.workload.batch for op in attention_launches("deepseek-v3", RAGGED)}
    assert batches == {"attention": 2, "latent attention": 20}


def test_dp_attention_deals_the_sequences_out():
    # Of 22 sequences over 8 GPUs, the first gets the 1st, 9th and 17th largest.
    assert fullest_share(RAGGED, 8) == [RAGGED[0], RAGGED[-7], RAGGED[-15]]
