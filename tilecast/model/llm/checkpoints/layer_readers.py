"""Read one layer's dimensions from the keys as that layer sees them."""

from dataclasses import replace
from typing import TypeVar

from tilecast.errors import InputError
from tilecast.model.llm.checkpoints.config_keys import Keys
from tilecast.model.llm.checkpoints.layer_plan import CHUNKED, FULL, LINEAR, SLIDING
from tilecast.model.llm.layers import (
    CompressedAttention,
    GroupedAttention,
    LatentAttention,
    Layer,
    LinearAttention,
    Mamba2,
    Mlp,
    Moe,
)

INDEXED_RATIO = 4  # DeepSeek V4's layers that pool this many tokens have an indexer
Indexed = TypeVar("Indexed", LatentAttention, CompressedAttention)


def read_attention(keys: Keys, kind: str) -> Layer:
    if "compress_ratio" in keys:
        return _compressed(keys)
    if kind == FULL:
        return _latent(keys) if "kv_lora_rank" in keys else _grouped(keys)
    if kind == LINEAR and keys.text("recurrence"):
        return _recurrent(keys)
    if "kv_lora_rank" not in keys:
        if kind == SLIDING:
            return replace(_grouped(keys), window=keys.size("sliding_window"))
        if kind == CHUNKED:
            return replace(_grouped(keys), chunk=keys.size("attention_chunk_size"))
        if kind == "cross_attention":
            return replace(_grouped(keys), cross=True, qk_norm=True)
    raise InputError(f"tilecast does not know the layer type {kind[:60]!r} in this architecture")


def _grouped(keys: Keys) -> GroupedAttention:
    hidden, q_heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    if keys.flag("multi_query_attention"):
        kv_heads = keys.size("multi_query_group_num")
    elif keys.flag("multi_query") and not keys.flag("new_decoder_architecture"):
        kv_heads = 1
    else:
        kv_heads = keys.size("num_key_value_heads", q_heads)
    if q_heads % kv_heads:
        raise InputError(f"its {q_heads} attention heads are not a multiple of its {kv_heads} KV heads")
    if "head_dim" not in keys and hidden % q_heads:
        raise InputError(f"it has no head_dim, and {q_heads} heads do not divide a hidden_size of {hidden}")
    bias, head_dim = keys.flag("attention_bias", keys.flag("bias")), keys.size("head_dim", hidden // q_heads)
    v_head_dim = keys.size("v_head_dim", head_dim)
    return GroupedAttention(
        layers=1,
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        qkv_bias=keys.flag("qkv_bias", bias),
        out_bias=keys.flag("out_bias", bias),
        qk_norm=keys.flag("qk_norm", keys.flag("use_qk_norm")),
        gated=keys.flag("attn_output_gate"),
        sinks=keys.flag("sinks"),
        v_head_dim=0 if v_head_dim == head_dim else v_head_dim,
        k_is_v=keys.flag("k_is_v"),
        reuses_cache=keys.flag("reuses_cache"),
    )


def _latent(keys: Keys) -> LatentAttention:
    q_heads = keys.size("num_attention_heads")
    layer = LatentAttention(
        layers=1,
        q_heads=q_heads,
        q_rank=keys.size("q_lora_rank", 0),
        latent_dim=keys.size("kv_lora_rank"),
        rope_dim=keys.size("qk_rope_head_dim"),
        nope_dim=keys.size("qk_nope_head_dim"),
        v_head_dim=keys.size("v_head_dim", keys.size("hidden_size") // q_heads or None),
    )
    if keys.flag("shares_indexer"):
        return replace(layer, index_topk=keys.size("index_topk"))
    return _indexed(keys, layer) if "index_topk" in keys else layer


def _compressed(keys: Keys) -> CompressedAttention:
    q_heads, groups = keys.size("num_attention_heads"), keys.size("o_groups")
    if q_heads % groups:
        raise InputError(f"its {q_heads} attention heads are not a multiple of its {groups} o_groups")
    layer = CompressedAttention(
        layers=1,
        q_heads=q_heads,
        q_rank=keys.size("q_lora_rank"),
        head_dim=keys.size("head_dim"),
        window=keys.size("sliding_window"),
        ratio=keys.size("compress_ratio", 0),
        out_groups=groups,
        out_rank=keys.size("o_lora_rank"),
        rope_dim=keys.size("qk_rope_head_dim", 64),
    )
    return _indexed(keys, layer) if layer.ratio == INDEXED_RATIO else layer


def _indexed(keys: Keys, layer: Indexed) -> Indexed:
    heads, dim, topk = keys.size("index_n_heads"), keys.size("index_head_dim"), keys.size("index_topk")
    return replace(layer, index_heads=heads, index_dim=dim, index_topk=topk)


def _recurrent(keys: Keys) -> LinearAttention:
    kind, rank = LinearAttention, 0
    match keys.text("recurrence"):
        case "mamba2":
            kind, value_heads = Mamba2, keys.size("mamba_n_heads")
            key_heads, key_dim, conv = map(keys.size, ("mamba_n_groups", "mamba_d_state", "mamba_d_conv"))
            if keys.holds("mamba_d_head", str) and keys.text("mamba_d_head") == "auto":
                value_dim = max(1, keys.size("mamba_expand") * keys.size("hidden_size") // value_heads)
            else:
                value_dim = keys.size("mamba_d_head")
        case "lightning":
            plain, conv = _grouped(keys), 0
            key_heads = value_heads = plain.q_heads
            key_dim = value_dim = plain.head_dim
        case "kda":
            own = keys.part("linear_attn_config")
            key_heads = value_heads = own.size("num_heads", keys.size("linear_num_heads"))
            key_dim = value_dim = rank = own.size("head_dim", keys.size("linear_head_dim"))
            conv = own.size("short_conv_kernel_size", keys.size("linear_conv_kernel_dim"))
        case _:
            key_heads, value_heads = keys.size("linear_num_key_heads"), keys.size("linear_num_value_heads")
            key_dim, value_dim = keys.size("linear_key_head_dim"), keys.size("linear_value_head_dim")
            conv = keys.size("linear_conv_kernel_dim")
    if value_heads % key_heads:
        raise InputError(f"its {value_heads} recurrent heads are not a multiple of its {key_heads} groups")
    return kind(
        layers=1,
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        conv_width=conv,
        gate_rank=rank,
        fp32_state=keys.text("mamba_ssm_dtype") == "float32",
    )


def read_feed_forward(keys: Keys, kind: str) -> Mlp | Moe:
    return _moe(keys) if kind == "moe" else _mlp(keys)


def _mlp(keys: Keys) -> Mlp:
    gated = keys.flag("gated_mlp", True)
    key = keys.text("dense_width_key") or "intermediate_size"
    width = keys.size(key, None if gated else 4 * keys.size("hidden_size"))
    doubled = keys.flag("use_double_wide_mlp") and keys.flag("reuses_cache")
    return Mlp(
        layers=1, width=width * (1 + doubled), gated=gated, bias=keys.flag("mlp_bias", keys.flag("bias"))
    )


def _moe(keys: Keys) -> Moe:
    experts, topk = keys.size("num_local_experts"), keys.size("num_experts_per_tok")
    if topk > experts:
        raise InputError(f"num_experts_per_tok ({topk}) exceeds its {experts} experts")
    width = keys.size("moe_intermediate_size" if "moe_intermediate_size" in keys else "intermediate_size")
    if keys.flag("mlp_beside_experts"):
        shared = _mlp(keys).width
    else:
        count = keys.size("n_shared_experts", 0)
        shared = keys.size("shared_expert_intermediate_size", 0) * max(1, count) or count * width
    return Moe(
        layers=1,
        experts=experts,
        topk=topk,
        width=width,
        shared_width=shared,
        bias=keys.flag("expert_bias"),
        gated=keys.flag("gated_mlp", True),
        latent_dim=keys.size("moe_latent_size", 0),
    )
