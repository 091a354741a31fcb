"""Each matrix's format, from each tool's settings, and the memory and time that follow from it."""

import json
from dataclasses import replace

import pytest

from tilecast import InputError, decode, load_model, memory, prefill
from tilecast.explain.checkpoints import quantisation

ATTENTION, MLP, HEAD = 256 * 1024 + 512 * 256, 3 * 256 * 512, 1024 * 256  # a layer's values, and the head's
MOE = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
INT8, FP8 = {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}


def compressed(weights, inputs=None, targets=("Linear",), **others):
    group = {"weights": weights, "input_activations": inputs, "targets": list(targets)}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **others}


@pytest.fixture
def saved(model_with):
    """The bytes that the settings save."""

    def saved(settings, **changes):
        plain, narrow = model_with(**changes), model_with(quantization_config=settings, **changes)
        return memory(plain, gpu="h100").weight_bytes - memory(narrow, gpu="h100").weight_bytes

    return saved


def gemm(step, name):
    return next(op.estimate.workload for op in step.operations if op.name == name)


@pytest.mark.parametrize(
    ("settings", "value_bytes", "name"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 0.5 + 2.5 / 32, "int4"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 64}, 3 / 8 + (2 + 3 / 8) / 64, "int3"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 1, "int8"),
        ({"quant_method": "auto-round", "bits": 4, "group_size": 128}, 0.5 + 2.5 / 128, "int4"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 1 + 4 / 128**2, "fp8"),
        ({"quant_method": "fbgemm_fp8"}, 1, "fp8"),
        ({"quant_method": "mxfp8"}, 1 + 1 / 32, "MXFP8"),
        (NVFP4, 9 / 16, "NVFP4"),
        ({"quant_algo": "W4A16_NVFP4"}, 9 / 16, "NVFP4 (W4A16)"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 0.5 + 4 / 64, "int4"),
        (compressed({"num_bits": 4, "type": "int", "group_size": 32}), 0.5 + 2 / 32, "int4"),
        (compressed(INT8, INT8), 1, "int8 (W8A8)"),
        (compressed(FP8), 1, "fp8 (W8A16)"),
        (
            {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}}},
            17 / 32,
            "MXFP4",
        ),
    ],
)
def test_a_formats_bytes_and_name(saved, model_with, settings, value_bytes, name):
    assert saved(settings) == pytest.approx(4 * (ATTENTION + MLP) * (2 - value_bytes), abs=1)
    step = decode(model_with(quantization_config=settings), gpu="b200")
    assert quantisation(step.deployment) == name
    timed = gemm(step, "down projection").weight_bytes / (256 * 512)
    assert timed == pytest.approx(value_bytes, rel=0.04 if "fp8" in name.lower() else 1e-5)


@pytest.mark.parametrize(
    ("spared", "values"),
    [
        (["lm_head", "mlp.gate", "model.layers.0.self_attn.q_norm"], 0),  # the router is not gate_proj
        (["model.layers.*.self_attn"], 4 * ATTENTION),
        (["model.layers.1.*", "model.layers.3.mlp*"], ATTENTION + 2 * MLP),
        (["model.layers.2"], ATTENTION + MLP),
        (["model.language_model.layers.0.self_attn*"], ATTENTION),
        (["re:.*layers\\.[01]\\.mlp\\.down_proj"], 2 * MLP / 3),
        (["vision_model.model.layers.0.self_attn.o_proj", "model.layers.4*"], 0),
    ],
)
def test_exclusions(saved, model_with, spared, values):
    settings = {"quant_method": "fp8", "modules_to_not_convert": spared}
    assert saved(settings) == 4 * (ATTENTION + MLP) - values
    assert memory(model_with(quantization_config=settings), gpu="h100").warnings == ()


def test_compressed_tensors_names_a_module_and_not_those_inside_it(saved):
    assert saved(compressed(FP8, ignore=["model.layers.0.mlp"])) == 4 * (ATTENTION + MLP)
    assert saved(compressed(FP8, targets=["re:.*mlp.*"])) == 4 * MLP


def test_experts_by_their_architectures_names(saved):
    spared = [f"model.layers.0.block_sparse_moe.experts.{n}.w{m}" for n in range(8) for m in (1, 2, 3)]
    assert saved(compressed(FP8, ignore=spared), model_type="mixtral") == 4 * ATTENTION + 3 * 8 * MLP


def test_fp8_with_experts_in_a_format_of_their_own(model_with):
    model = model_with(quantization_config={"quant_method": "fp8", "moe_quant_algo": "NVFP4"}, **MOE)
    assert quantisation(memory(model, gpu="h100").deployment) == "NVFP4 experts, fp8 attention"


def test_gptq_overrides_by_module(saved):
    dynamic = {"-:.*self_attn.*": {}, "+:.*layers\\.0\\..*": {"bits": 8}}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": -1, "dynamic": dynamic, "lm_head": True}
    assert saved(settings) == MLP + 1.5 * (3 * MLP + HEAD)


def test_mixed_precision_with_a_quantised_head(saved, model_with):
    names = [f"model.layers.{n}.self_attn.{m}_proj" for n in range(4) for m in "qkvo"]
    layers = {name: {"quant_algo": "FP8"} for name in names} | {"lm_head": {"quant_algo": "NVFP4"}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert saved(settings) == 4 * ATTENTION + HEAD * (2 - 9 / 16)
    step = decode(model_with(quantization_config=settings), gpu="h100")
    assert quantisation(step.deployment) == "fp8 attention, NVFP4 LM head, the rest bf16"
    assert gemm(step, "head").weight_bytes == HEAD * 9 / 16
    assert [gemm(step, f"{name} projection").dtype for name in ("QKV", "down")] == ["fp8", "bf16"]


def test_what_cannot_be_applied_draws_a_warning(model_with):
    def warning(*spared):
        [text] = memory(model_with(quantization_config=NVFP4 | {"ignore": list(spared)}), gpu="h100").warnings
        return text

    assert warning("model.layers.2.mixer.wq").endswith("unknown modules: model.layers.2.mixer.wq")
    assert warning("k_proj").endswith("the widest was counted: QKV projection")


def test_activations_are_the_checkpoints_where_the_gpu_has_the_type(model_with):
    w8a8, w4a4 = (model_with(quantization_config=one, **MOE) for one in (compressed(INT8, INT8), NVFP4))
    assert gemm(prefill(w8a8, gpu="a100"), "QKV projection").dtype == "int8"
    for name in ("QKV projection", "routed experts"):
        assert gemm(prefill(w4a4, gpu="b200"), name).dtype.startswith("fp4")
        assert gemm(prefill(w4a4, gpu="h100"), name).dtype == "bf16"
    assert any(
        "no fp4 tensor cores, so NVFP4 is weight-only" in note for note in prefill(w4a4, gpu="h100").notes
    )


@pytest.mark.parametrize("cache", [{"kv_cache_scheme": FP8}, {"kv_cache_quant_algo": "FP8"}])
def test_the_cache_has_the_checkpoints_type_unless_one_is_given(model_with, cache):
    model = model_with(quantization_config=NVFP4 | cache)
    sizes = [memory(model, gpu="h100", context=1, kv_dtype=dtype).kv_bytes for dtype in (None, "bf16")]
    assert sizes == [4 * 512, 4 * 512 * 2]


def test_a_given_type_stands_for_every_matrix(model_with):
    model = model_with(quantization_config=NVFP4 | {"ignore": ["*self_attn*"]}, **MOE)
    assert (model.weight_dtype, model.expert_dtype) == (None, "fp4")
    assert quantisation(memory(model, gpu="h100").deployment) == "NVFP4 experts, the rest bf16"
    plain = memory(model_with(**MOE), gpu="h100", weight_dtype="fp8").weight_bytes
    assert memory(model, gpu="h100", weight_dtype="fp8").weight_bytes == plain
    assert memory(replace(model, weight_dtype="fp8", expert_dtype=None), gpu="h100").weight_bytes == plain


@pytest.mark.parametrize("prefix", ["", "mine_"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_beside_the_config(tmp_path, small, prefix, encoding):
    settings = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": None}}
    (config := tmp_path / f"{prefix}config.json").write_text(json.dumps(small))
    (beside := tmp_path / f"{prefix}hf_quant_config.json").write_text(json.dumps(settings), encoding)
    assert (load_model(config).weight_dtype, load_model(config).kv_dtype) == ("fp8", "fp8")
    with pytest.raises(InputError, match="holds only the quantisation"):
        load_model(beside)
    for text, message in (("{", "is not valid JSON"), ("{}", "states no quantisation")):
        beside.write_text(text)
        with pytest.raises(InputError, match=rf"hf_quant_config\.json.*{message}"):
            load_model(config)


def test_a_config_that_may_have_lost_its_quantisation_draws_a_warning(tmp_path, small):
    (path := tmp_path / "mine-NVFP4.json").write_text(json.dumps(small))
    assert "is named NVFP4 but states no quantisation" in memory(path, gpu="h100").warnings[0]
    (tmp_path / "hf_quant_config.json").write_text("{}")
    assert "rename the config to config.json" in memory(path, gpu="h100").warnings[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_algo": "FP6"}, "'FP6' quantisation"),
        ({"quant_method": "awq", "bits": "many"}, "bits must be a whole number"),
        ({"quant_method": "fp8", "ignore": "lm_head"}, "ignore must be a list"),
        ({"quant_method": "compressed-tensors"}, "no config_groups"),
        (compressed(FP8, ignore=["re:("]), "pattern '.' is not valid"),
    ],
)
def test_bad_settings_are_refused(model_with, settings, message):
    with pytest.raises(InputError, match=message):
        model_with(quantization_config=settings)
