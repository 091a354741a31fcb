"""Reading models: configs, presets, and files as people save them."""

import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import tilecast
from tilecast import InputError, load_model
from tilecast.model.llm.checkpoints.config import read_config
from tilecast.model.llm.checkpoints.config_keys import architectures

TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 256,
    "vocab_size": 1000,
}
# Each layer: Q and O, K and V, three MLP matrices and two norms. Then two tables and a norm.
TINY_PARAMETERS = 4 * (2 * 64 * 64 + 2 * 16 * 64 + 3 * 64 * 256 + 2 * 64) + 2 * 1000 * 64 + 64


def read(**changes):
    return read_config(TINY | changes, "tiny", "")


def test_every_reference_config_has_its_parameters_and_cache(shared):
    with (shared / "configs/expected.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 29
    for row in rows:
        path = shared / "configs" / row["file"]
        memory = tilecast.memory(path, gpu="h100", context=32768, kv_dtype="bf16")
        assert memory.parameters == pytest.approx(int(row["parameters"]), rel=1e-5), path.name
        assert memory.kv_bytes == int(row["kv_bytes_32k_bf16"]), path.name
        assert replace(load_model(path.stem), source=str(path)) == load_model(path)


def test_every_recent_checkpoint_has_its_parameters_cache_and_weights(shared):
    with (shared / "configs/recent/expected.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 46
    for row in rows:
        memory = tilecast.memory(
            shared / "configs/recent" / row["file"], gpu="h100", context=32768, kv_dtype="bf16"
        )
        assert memory.parameters == pytest.approx(int(row["parameters"]), rel=1e-4), row["file"]
        assert memory.kv_bytes == int(row["kv_bytes_32k_bf16"]), row["file"]
        if row["weight_gib"]:
            assert memory.weight_bytes / 2**30 == pytest.approx(float(row["weight_gib"]), rel=1e-3), row[
                "file"
            ]
        assert not any("sized wrongly" in warning for warning in memory.warnings), row["file"]


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Llama-2-70B", 69.0),
        ("llama-3.2-3b", 3.21),
        ("qwen2.5-72b", 72.7),
        ("qwen3-8b", 8.2),
        ("qwen3-235b-a22b", 235),
        ("mixtral-8x22b", 141),
        ("gpt-oss-120b", 117),
        ("dbrx", 132),
        ("deepseek-r1", 671),
        ("kimi-k2", 1026),
        ("gemma-4-31b", 30.7),
        ("nemotron-3-nano-30b-a3b", 31.6),
        ("qwen3-coder-480b-a35b", 480),
    ],
)
def test_presets_have_the_sizes_that_their_publishers_state(name, billions):
    assert load_model(name).parameters == pytest.approx(billions * 1e9, rel=0.005)


def test_active_parameters_leave_out_unrouted_experts():
    mixtral = load_model("mixtral-8x7b")
    assert mixtral.parameters - mixtral.active_parameters == 32 * 6 * 3 * 4096 * 14336


def test_parameters_and_a_tied_head():
    assert read().parameters == TINY_PARAMETERS
    assert read(tie_word_embeddings=True).parameters == TINY_PARAMETERS - 1000 * 64


def test_sizes_may_be_written_as_text_or_as_floats():
    assert read(hidden_size="64", vocab_size=1000.0) == read()


def test_without_kv_heads_every_head_has_its_own():
    config = TINY | {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
    del config["num_key_value_heads"]
    assert tilecast.memory(read_config(config, "", ""), gpu="a100", context=1).kv_bytes == 524_288


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"model_type": "mistral"}, {4096: 4}),
        ({"model_type": "mistral", "sliding_window": None}, {0: 4}),
        ({"model_type": "gemma2", "sliding_window": 32}, {32: 2, 0: 2}),
        ({"model_type": "qwen2", "sliding_window": 32}, {0: 4}),
        (
            {"model_type": "qwen2", "sliding_window": 32, "use_sliding_window": True, "max_window_layers": 1},
            {0: 1, 32: 3},
        ),
        ({"sliding_window": 8, "layer_types": ["sliding_attention"] + 3 * ["full_attention"]}, {8: 1, 0: 3}),
        ({"model_type": "smollm3", "sliding_window": 8, "use_sliding_window": True}, {0: 3, 8: 1}),
        ({"model_type": "qwen2_moe", "use_sliding_window": True, "max_window_layers": 2}, {4096: 1, 0: 3}),
        ({"model_type": "exaone4", "sliding_window": 8, "sliding_window_pattern": "LLLG"}, {8: 3, 0: 1}),
    ],
)
def test_which_layers_have_a_window(changes, windows):
    assert {kind.window: kind.layers for kind in read(**changes).attention} == windows


def test_dense_layers_among_expert_layers():
    moe = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = read(model_type="qwen3_moe", decoder_sparse_step=2, mlp_only_layers=[1], **moe)
    assert [(kind.layers, kind.width) for kind in model.feed_forward] == [(3, 256), (1, 32)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"use_cla": True}, "use_cla is not modelled"),
        ({"block_configs": [{"attention": {"replace_with_linear": True}}] * 4}, "replace_with_linear"),
        ({"model_type": "minimax"}, "no layer_types"),
        ({"model_type": None}, "no model_type"),
        ({"layer_types": ["mamba"] * 4}, "layer type 'mamba'"),
        ({"layer_types": ["full_attention"]}, "1 entries for 4 layers"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"hidden_size": "wide"}, "hidden_size must be a whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads must be a whole number from 1"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"tie_word_embeddings": "no"}, "true or false"),
        ({"text_config": [1]}, "must be an object"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "exceeds its 8 experts"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "'aqlm' quantisation"),
    ],
)
def test_what_is_not_understood_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        read(**changes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_or_its_folder(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(TINY, indent=2), encoding, newline="\r\n")
    for model in (tmp_path, str(tmp_path), str(tmp_path / "config.json")):
        assert (load_model(model).name, load_model(model).parameters) == (tmp_path.name, TINY_PARAMETERS)


@pytest.mark.parametrize(
    ("text", "message"), [("{", "not valid JSON.*line 1"), ("[]", "no JSON object"), ("{}", "no model_type")]
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (path := tmp_path / "bad.json").write_text(text)
    with pytest.raises(InputError, match=f"bad.json.*{message}"):
        load_model(str(path))


def test_a_missing_file_or_preset():
    with pytest.raises(InputError, match=r"cannot read nowhere/config\.json"):
        load_model("nowhere/config.json")
    with pytest.raises(InputError, match=r"did you mean the preset llama-3\.1-8b"):
        load_model("lama-3.1-8b")


def test_a_config_of_several_mebibytes_is_ordinary(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(TINY) + " " * 15 * 2**20)
    assert load_model(path).parameters == TINY_PARAMETERS
    path.write_text(json.dumps(TINY) + " " * 16 * 2**20)
    with pytest.raises(InputError, match="over the limit of 16 MiB"):
        load_model(path)


def test_a_missing_key_takes_its_class_default_and_says_so():
    model = read_config({"model_type": "deepseek_v3"}, "bare", "")
    assert model.parameters == load_model("deepseek-v3").parameters
    assert any("class's defaults: " in note for note in tilecast.memory(model, gpu="h100").notes)
    config = {key: value for key, value in TINY.items() if key != "num_key_value_heads"}
    assert read_config(config | {"model_type": "qwen3_moe"}, "", "").attention[0].kv_heads == 4


def test_a_structural_key_that_was_not_read_draws_a_warning():
    model = read(num_memory_layers=3, num_spare_heads=0, attention_dropout=0.1, image_token_index=7)
    [warning] = tilecast.memory(model, gpu="h100").warnings
    assert warning.endswith("were not read: num_memory_layers")


def test_an_unknown_type_is_read_by_its_class_name():
    assert read(model_type="mine", architectures=["LlamaForCausalLM"]) == read()


def test_the_manual_lists_every_architecture():
    manual = (Path(__file__).parents[3] / "docs/memory.md").read_text("utf-8")
    assert [
        name for name in architectures() if f"`{re.sub('_text(_model)?$', '', name)}`" not in manual
    ] == []
