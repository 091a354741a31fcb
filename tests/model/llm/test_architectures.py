"""The newer kinds of layer, each on a small config with its count worked by hand."""

import pytest

from tilecast import decode, memory, prefill

TABLES = 2 * 1024 * 256 + 256  # with the last norm
ATTENTION = 256 * (512 + 2 * 256) + 512 * 256
MLP = 3 * 256 * 512
NEMOTRON_H = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*-EM",
    **{"mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 16, "conv_kernel": 4},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "moe_latent_size": 64},
    "moe_shared_expert_intermediate_size": 128,
}


def counts(step):
    names = {op.name for op in step.operations}
    return {name: sum(op.count for op in step.operations if op.name == name) for name in names}


def token_bytes(model, context=1):
    return memory(model, gpu="h100", context=context).kv_bytes


def test_a_mamba_hybrid_has_one_part_in_each_layer(model_with):
    model = model_with(**NEMOTRON_H)
    channels = 512 + 2 * 2 * 16  # x, B and C
    mamba = 256 * (channels + 512 + 8) + 512 * 256 + channels * 5 + 3 * 8 + 512
    experts = 8 * 256 + 2 * 64 * 256 + 8 * 2 * 64 * 96 + 2 * 256 * 128  # router, latent, routed, shared
    assert model.layers == 5
    assert model.parameters == 2 * mamba + ATTENTION + 2 * 256 * 512 + experts + 5 * 256 + TABLES
    assert token_bytes(model) == 2 * 2 * 128 * 2
    assert memory(model, gpu="h100").state_bytes == 2 * (4 * 8 * 64 * 16 + 2 * 4 * channels)
    calls = counts(decode(model, gpu="h100", tp=2))
    assert (calls["add and norm"], calls["all-reduce"], calls["recurrent state update"]) == (5, 5, 2)
    assert "chunked scan" in counts(prefill(model, gpu="h100"))


def test_experts_with_no_gate_read_two_matrices(model_with):
    [routed] = (op for op in decode(model_with(**NEMOTRON_H), gpu="h100").operations if op.group == "experts")
    assert routed.estimate.workload.weight_bytes == pytest.approx(2 * 2 * 64 * 96 * 2)


def test_granite_4_has_an_mlp_after_each_mamba_layer(model_with):
    layers = {"layer_types": ["mamba"] * 3 + ["attention"], "num_local_experts": 0}
    model = model_with(model_type="granitemoehybrid", mamba_n_heads=8, shared_intermediate_size=64, **layers)
    assert [(kind.layers, kind.width) for kind in model.feed_forward] == [(4, 64)]
    assert (model.attention[0].value_dim, model.summary) == (2 * 256 // 8, "Mamba-2, GQA 4/2")


def test_gemma_4_has_its_own_heads_in_global_layers(model_with):
    gemma = {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        **{"sliding_window": 10, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
    }
    model = model_with(**gemma, global_head_dim=256, num_global_key_value_heads=1)
    wide = 256 * (4 * 256 + 256) + 4 * 256 * 256  # K is also V
    norms = 4 * 4 * 256 + 2 * 2 * (128 + 256)
    assert model.parameters == 2 * (ATTENTION + wide) + 4 * MLP + norms + TABLES - 1024 * 256
    assert token_bytes(model, 100) == 2 * 2 * (10 * 2 * 2 * 128 + 100 * 2 * 256)
    own = {"head_dim": 256, "num_key_value_heads": 1}
    assert model_with(**gemma, per_layer_config={"1": own, "3": own}) == model
    sharing = model_with(**gemma, per_layer_config={"1": own, "3": own}, num_kv_shared_layers=2)
    assert token_bytes(sharing, 100) == token_bytes(model, 100) / 2


def test_layers_that_differ_one_by_one(model_with):
    blocks = [
        {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 3.0}},
        {"attention": {"no_op": True}, "ffn": {"ffn_mult": 1.0}},  # 2/3 of 256, rounded up to 256
        {"attention": {"n_heads_in_group": 4}, "ffn": {"no_op": True}},
        {"attention": {"no_op": True}, "ffn": {"no_op": True}},
    ]
    model = model_with(model_type="nemotron-nas", block_configs=blocks)
    assert model.parameters == 2 * ATTENTION - 2 * 128 * 256 + MLP + MLP // 2 + 4 * 256 + TABLES
    assert (model.layers, token_bytes(model)) == (4, (2 + 1) * 2 * 128 * 2)


@pytest.mark.parametrize(
    "sharing",
    [
        {"indexer_types": ["full", "shared", "full", "shared"]},
        {"index_topk_pattern": "FSFS"},
        {"index_topk_freq": 2, "index_skip_topk_offset": 1},
    ],
)
def test_layers_that_share_an_indexer_have_none_but_stay_sparse(model_with, sharing):
    model = model_with(model_type="glm_moe_dsa", **sharing)
    assert token_bytes(model) == 2 * (4 * 576 + 2 * 128)
    calls = counts(decode(model, gpu="h100", context=8192))
    assert (calls["indexer scores"], calls["sparse latent attention"]) == (2, 4)


def test_window_layers_with_their_own_heads_and_a_narrower_v(model_with):
    own = {"swa_num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "sliding_window": 10}
    model = model_with(model_type="mimo_v2_flash", hybrid_layer_pattern=[0, 1, 1, 1], **own)
    assert token_bytes(model, 100) == 2 * (192 + 128) * (100 * 2 + 3 * 10 * 4)


def test_a_vision_tower_takes_an_engines_cache_space_and_is_no_weight(small, model_with):
    tower = {"depth": 2, "hidden_size": 128, "intermediate_size": 256}
    text = small | {"model_type": "qwen2"}
    seeing, blind = model_with(text_config=text, vision_config=tower), model_with(**text)
    with_it, without = (memory(model, gpu="h100", engine="vllm") for model in (seeing, blind))
    assert with_it.weight_bytes == without.weight_bytes
    assert without.kv_space_bytes - with_it.kv_space_bytes == 2 * (2 * 128 * (512 + 512) + 128 * (128 + 256))
    assert memory(seeing, gpu="h100").kv_space_bytes == memory(blind, gpu="h100").kv_space_bytes
    unknown = model_with(text_config=small, vision_config={"name": "mine"})
    assert "vision_config could not be sized" in memory(unknown, gpu="h100", engine="vllm").warnings[0]
