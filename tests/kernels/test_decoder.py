"""What the decoder makes of a model, what it refuses, and what the model says that it launches."""

import math
from dataclasses import replace

import pytest

import tilecast
from tilecast import kernels
from tilecast.errors import InputError
from tilecast.kernels.decoder_config import decoder_config
from tilecast.kernels.decoder_weights import weight_shapes
from tilecast.model.llm import load_model

LLAMA = {
    **{"model_type": "llama", "hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4},
    **{"intermediate_size": 1024, "vocab_size": 100},
}


def test_llama_3_slows_only_the_slow_pairs():
    _, eps, frequencies = decoder_config("llama-3.1-8b")
    plain = [5e5 ** (-pair / 64) for pair in range(64)]
    # Pair 28 turns 4.2 times in 8,192 positions, pair 35 just under once, and pair 32 1.844 times.
    assert frequencies[:29] == pytest.approx(plain[:29])
    assert frequencies[35:] == pytest.approx([x / 8 for x in plain[35:]])
    assert frequencies[32] / plain[32] == pytest.approx(1 / 8 + 7 / 8 * 0.844 / 3, rel=1e-3)
    assert eps == 1e-5


@pytest.mark.parametrize(
    "name", ["llama-2-7b", "llama-3.1-70b", "llama-3.2-1b", "mistral-7b", "qwen2.5-0.5b", "qwen3-0.6b"]
)
def test_a_preset_runs_as_its_real_config_does(shared, name):
    preset, real = decoder_config(name), decoder_config(shared / "configs" / f"{name}.json")
    assert (preset.eps, list(preset.frequencies)) == (real.eps, list(real.frequencies))


def test_rope_is_read_in_the_old_form_and_the_new():
    old = LLAMA | {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 2}}
    new = LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 100.0}}
    assert decoder_config(old).frequencies[32] == decoder_config(new).frequencies[32] == pytest.approx(0.05)


@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen2.5-0.5b", "qwen3-4b"])
def test_every_parameter_has_its_place(name):
    model = load_model(name)
    assert sum(map(math.prod, weight_shapes(model).values())) == model.parameters


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("mixtral-8x7b", "experts"),
        ("deepseek-v3", "attention other than"),
        ("gemma-2-27b", "layers of several kinds"),
        ("llama-2-7b-awq", "quantised"),
        ("chatglm2-6b", "model_type 'chatglm'"),
        (replace(load_model("llama-2-7b"), hidden=4100), "no multiple of 8"),
        (LLAMA | {"model_type": "granite"}, "model_type 'granite'"),
        (LLAMA | {"head_dim": 96}, "head dim of 96"),
        (LLAMA | {"attention_bias": True}, "bias outside"),
        (LLAMA | {"hidden_act": "gelu"}, "activation 'gelu'"),
        (LLAMA | {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "scaling 'yarn'"),
        (LLAMA | {"rope_scaling": {"rope_type": "llama3"}}, "must be a number"),
        (None, "a name, a path or a config"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(model, words):
    with pytest.raises(InputError, match=words):
        kernels.Decoder(model)


def test_paged_work_is_cut_evenly_however_uneven_the_batch():
    shape = {"gpu": "h100", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "impl": "paged"}
    uneven = tilecast.attention(kv_lens=[512] * 31 + [49664], **shape)
    # 31 x 4 + 388 steps of 128 keys make 16 shares of 32, each for 8 KV heads. The long one spans 13.
    assert (uneven.main.blocks, uneven.main.launch.splits) == (128, 13)
    assert uneven.time_us == pytest.approx(
        tilecast.attention(batch=32, kv_len=2048, **shape).time_us, rel=0.05
    )
    with pytest.raises(InputError, match="one token per sequence"):
        tilecast.attention(batch=1, q_len=2, kv_len=9, **shape)


def test_the_own_step_is_all_our_kernels():
    step = tilecast.decode("qwen3-4b", gpu="h100", batch=4, context=1024, impl="own")
    launches = [(op.count, timed.launch.family) for op in step.operations for timed in op.estimate.launches]
    assert all(family.startswith("own-") for _, family in launches)
    assert sum(count for count, _ in launches) == 36 * 10 + 2
    assert step.impl == "own"


@pytest.mark.parametrize(
    ("options", "words"),
    [({"tp": 2}, "one GPU"), ({"engine": "vllm"}, "no engine"), ({"kv_dtype": "fp8"}, "`kv_dtype` cannot")],
)
def test_the_own_step_is_predicted_only_as_it_can_run(options, words):
    with pytest.raises(InputError, match=words):
        tilecast.decode("qwen3-4b", gpu="h100", batch=4, context=1024, impl="own", **options)
