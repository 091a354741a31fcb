"""The decoder against transformers, on a real GPU."""

import copy

import pytest

from tilecast import kernels
from tilecast.errors import InputError

pytestmark = pytest.mark.gpu

SMALL = {"vocab_size": 1001, "num_hidden_layers": 3, "intermediate_size": 1000, "initializer_range": 0.05}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": {
        **{"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2},
        "rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 64},
    },
    "mistral": {
        "hidden_size": 4224,
        "num_attention_heads": 33,
        "num_key_value_heads": 3,
        "sliding_window": 24,
    },
    "qwen2": {
        "hidden_size": 448,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
    },
    "qwen3": {"hidden_size": 328, "num_attention_heads": 4, "num_key_value_heads": 4, "rms_norm_eps": 1e-2},
}


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


def random_model(torch, model_type, dtype):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type, **SMALL, **copy.deepcopy(MODELS[model_type]))
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for weight in model.parameters():
        if weight.ndim == 1:  # gains start as ones and biases as zeros, which would hide their misuse
            weight += 0.3 * torch.randn_like(weight)
        elif weight.shape[1] > 2000:
            weight /= 3
    return model


def run(torch, decoder, tokens, prompt):
    return torch.stack([decoder.prefill(tokens[:, :prompt]), *map(decoder.step, tokens[:, prompt:].T)], 1)


@pytest.mark.parametrize(
    ("model_type", "dtype", "batch"),
    [*((name, "bfloat16", 3) for name in MODELS), ("qwen2", "float16", 1), ("llama", "bfloat16", 70)],
)
def test_logits_are_as_close_to_fp32_as_those_of_transformers(torch, tmp_path, model_type, dtype, batch):
    model, prompt = random_model(torch, model_type, getattr(torch, dtype)), 37
    model.config.save_pretrained(tmp_path)
    tokens = torch.randint(model.config.vocab_size, (batch, prompt + 64), device="cuda")
    ours = run(torch, kernels.Decoder(tmp_path, model.state_dict(), batch + 1, prompt + 64), tokens, prompt)
    theirs = model(tokens).logits[:, prompt - 1 :]
    exact = model.float()(tokens).logits[:, prompt - 1 :]
    errors, their_errors = ((x - exact).norm(dim=(0, 2)) for x in (ours, theirs))
    assert ours.dtype == theirs.dtype
    assert (errors <= 2 * their_errors).all()  # at every step


def test_a_new_prefill_forgets_the_old_and_a_refused_step_changes_nothing(torch):
    model = random_model(torch, "llama", torch.bfloat16)
    tokens = torch.randint(1001, (2, 12), device="cuda")
    with torch.inference_mode():
        decoder = kernels.Decoder(model.config, model.state_dict(), max_batch=3, max_context=12)
        first = run(torch, decoder, tokens, 10)
    with pytest.raises(InputError, match="`max_context`"):
        decoder.step(tokens[:, 0])
    run(torch, decoder, torch.randint(1001, (3, 9)), 1)

    decoder.prefill(tokens[:, :10])
    for bad, message in (
        (tokens[:, 0] + 1001, "from 0 to 1,000"),
        (tokens[:, 0] - 2**32, "from 0 to 1,000"),
        (tokens[:1, 0], "as many as prefill had"),
        (tokens[:, 0].float(), "torch.int64"),
    ):
        with pytest.raises(InputError, match=message):
            decoder.step(bad)
    with pytest.raises(InputError, match="`max_batch`"):
        decoder.prefill(tokens.repeat(2, 1))
    assert decoder.step(tokens[:, 10]).equal(first[:, 1])


def test_weights_that_do_not_match_are_named(torch):
    model = random_model(torch, "qwen2", torch.bfloat16)
    state, norm = model.state_dict(), "model.norm.weight"
    for change, message in (
        ({norm: None}, f"no tensor {norm}"),
        ({norm: state[norm][:8]}, r"must be \[448\]"),
        ({norm: state[norm].to(torch.int8)}, "floats"),
        ({"model.layers.3.mlp.up_proj.weight": state[norm]}, "no place for"),
        ({"lm_head.weight": state["lm_head.weight"] + 1}, "no place for"),
    ):
        with pytest.raises(InputError, match=message):
            kernels.Decoder(model.config, state | change)


def test_a_preset_runs_with_random_weights(torch):
    decoder, tokens = kernels.Decoder("qwen3-0.6b", max_context=40), torch.randint(9999, (2, 40))
    with pytest.raises(InputError, match="prefill first"):
        decoder.step(tokens[:, 0])
    stepped, at_once = run(torch, decoder, tokens, 35)[:, -1].float(), decoder.prefill(tokens).float()
    assert (stepped - at_once).norm() < 0.05 * at_once.norm()
