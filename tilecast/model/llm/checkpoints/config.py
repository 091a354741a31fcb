"""Read a Hugging Face config into a model description."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilecast.errors import InputError
from tilecast.model.llm.checkpoints.config_keys import Keys
from tilecast.model.llm.description import Model
from tilecast.model.llm.layers import (
    CompressedAttention,
    GroupedAttention,
    LatentAttention,
    Layer,
    LinearAttention,
    Mlp,
    Moe,
)

MAX_LAYERS = 100_000
# DeepSeek V4's layer types, and the tokens that each pools into a row.
POOLING = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
INDEXED_RATIO = 4
# In a list of modules left unquantised: attention or its projections, and not just its norms or biases.
WHOLE_ATTENTION = re.compile(r"self_attn(\.?\*|\.[qo]_proj)?'")


def read_config(config: Mapping[str, Any], name: str, source: str) -> Model:
    keys = Keys(config)
    hidden, layers = keys.size("hidden_size"), keys.size("num_hidden_layers")
    if layers > MAX_LAYERS:
        raise InputError(f"num_hidden_layers must be at most {MAX_LAYERS:,}")
    if keys.size("word_embed_proj_dim", hidden) != hidden:
        raise InputError("an embedding narrower than the layers (word_embed_proj_dim) is not modelled")
    max_context = keys.size("max_position_embeddings", 0)
    one_norm = keys.flag("parallel_attn") and not keys.flag("new_decoder_architecture")
    weight_dtype, expert_dtype = _quantisation(keys)
    return Model(
        name=name,
        source=source,
        hidden=hidden,
        vocab=keys.size("vocab_size"),
        max_context=max_context,
        attention=_attention(keys, layers),
        feed_forward=_feed_forward(keys, layers),
        tied_head=keys.flag("tie_word_embeddings"),
        positions=max_context + keys.size("extra_positions", 0) if "extra_positions" in keys else 0,
        norms=1 if one_norm else keys.size("norms", 0) if "norms" in keys else 2,
        norm_bias=keys.flag("norm_bias"),
        streams=keys.size("hc_mult", 1),
        weight_dtype=weight_dtype,
        expert_dtype=expert_dtype,
    )


def _attention(keys: Keys, layers: int) -> tuple[Layer, ...]:
    if keys.model_type == "deepseek_v4":
        return _compressed(keys, layers)
    if "kv_lora_rank" in keys:
        return (_latent(keys, layers),)
    return tuple(_of_type(keys, kind, count) for kind, count in Counter(_layer_types(keys, layers)).items())


def _layer_types(keys: Keys, layers: int) -> list[str]:
    """Each layer's kind of attention, as listed or as the architecture's pattern implies."""
    if "layer_types" in keys:
        return _one_a_layer("layer_types", list(map(str, keys.items("layer_types"))), layers)

    def every(period: int, otherwise: str) -> list[str]:
        return [otherwise if (index + 1) % period else "full_attention" for index in range(layers)]

    if "full_attention_interval" in keys:
        return every(keys.size("full_attention_interval"), "linear_attention")
    if "attention_chunk_size" in keys:
        if rotary := keys.items("no_rope_layers"):  # despite its name, 1 marks a layer with RoPE
            kinds = ["chunked_attention" if local else "full_attention" for local in rotary]
            return _one_a_layer("no_rope_layers", kinds, layers)
        return every(keys.size("no_rope_layer_interval", 4), "chunked_attention")
    if not (keys.flag("use_sliding_window", True) and keys.size("sliding_window", 0)):
        return ["full_attention"] * layers
    if "sliding_window_pattern" in keys:
        return every(keys.size("sliding_window_pattern"), "sliding_attention")
    full = min(layers, keys.size("max_window_layers", 0))
    return ["full_attention"] * full + ["sliding_attention"] * (layers - full)


def _one_a_layer(key: str, values: list[Any], layers: int) -> list[Any]:
    """Entries past the last layer describe multi-token prediction."""
    if len(values) < layers:
        raise InputError(f"{key} has {len(values)} entries for {layers} layers")
    return values[:layers]


def _of_type(keys: Keys, layer_type: str, layers: int) -> Layer:
    match layer_type:
        case "full_attention":
            return _grouped(keys, layers)
        case "sliding_attention":
            return replace(_grouped(keys, layers), window=keys.size("sliding_window"))
        case "chunked_attention":
            return replace(_grouped(keys, layers), chunk=keys.size("attention_chunk_size"))
        case "linear_attention":
            return LinearAttention(
                layers=layers,
                key_heads=keys.size("linear_num_key_heads"),
                value_heads=keys.size("linear_num_value_heads"),
                key_dim=keys.size("linear_key_head_dim"),
                value_dim=keys.size("linear_value_head_dim"),
                conv_width=keys.size("linear_conv_kernel_dim"),
            )
    raise InputError(f"tilecast does not know the layer type {layer_type[:60]!r}")


def _grouped(keys: Keys, layers: int) -> GroupedAttention:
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
    bias = keys.flag("attention_bias", keys.flag("bias"))
    return GroupedAttention(
        layers=layers,
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_dim=keys.size("head_dim", hidden // q_heads),
        qkv_bias=keys.flag("qkv_bias", bias),
        out_bias=keys.flag("out_bias", bias),
        qk_norm=keys.flag("qk_norm"),
        gated=keys.flag("attn_output_gate"),
        sinks=keys.flag("sinks"),
    )


def _latent(keys: Keys, layers: int) -> LatentAttention:
    return LatentAttention(
        layers=layers,
        q_heads=keys.size("num_attention_heads"),
        q_rank=keys.size("q_lora_rank", 0),
        latent_dim=keys.size("kv_lora_rank"),
        rope_dim=keys.size("qk_rope_head_dim"),
        nope_dim=keys.size("qk_nope_head_dim"),
        v_head_dim=keys.size("v_head_dim"),
        **(_indexer(keys) if "index_topk" in keys else {}),
    )


def _compressed(keys: Keys, layers: int) -> tuple[CompressedAttention, ...]:
    listed = [POOLING[kind] for kind in map(str, keys.items("layer_types")) if kind in POOLING]
    ratios = _one_a_layer("compress_ratios", keys.sizes("compress_ratios") or listed, layers)
    q_heads, groups = keys.size("num_attention_heads"), keys.size("o_groups")
    if q_heads % groups:
        raise InputError(f"its {q_heads} attention heads are not a multiple of its {groups} o_groups")
    return tuple(
        CompressedAttention(
            layers=count,
            q_heads=q_heads,
            q_rank=keys.size("q_lora_rank"),
            head_dim=keys.size("head_dim"),
            window=keys.size("sliding_window"),
            ratio=ratio,
            out_groups=groups,
            out_rank=keys.size("o_lora_rank"),
            **(_indexer(keys) if ratio == INDEXED_RATIO else {}),
        )
        for ratio, count in Counter(ratios).items()
    )


def _indexer(keys: Keys) -> dict[str, int]:
    return {
        "index_heads": keys.size("index_n_heads"),
        "index_dim": keys.size("index_head_dim"),
        "index_topk": keys.size("index_topk"),
    }


def _feed_forward(keys: Keys, layers: int) -> tuple[Mlp | Moe, ...]:
    sparse = _moe_layers(keys, layers) if keys.size("num_local_experts", 0) else 0
    kinds: list[Mlp | Moe] = [_moe(keys, sparse)] if sparse else []
    if sparse < layers:
        gated = keys.flag("gated_mlp", True)
        width = keys.size("intermediate_size", None if gated else 4 * keys.size("hidden_size"))
        width = keys.size("intermediate_size_mlp", width)
        bias = keys.flag("mlp_bias", keys.flag("bias"))
        kinds.insert(0, Mlp(layers=layers - sparse, width=width, gated=gated, bias=bias))
    return tuple(kinds)


def _moe_layers(keys: Keys, layers: int) -> int:
    if "moe_layers" in keys:
        return len({index for index in keys.sizes("moe_layers") if index < layers})
    if "mlp_layer_types" in keys:
        return layers - _one_a_layer("mlp_layer_types", keys.items("mlp_layer_types"), layers).count("dense")
    step = keys.size("decoder_sparse_step", keys.size("interleave_moe_layer_step", 1))
    frequency, dense = keys.size("moe_layer_freq", 1), set(keys.sizes("mlp_only_layers"))
    return sum(
        (index + 1) % step == 0 and index % frequency == 0 and index not in dense
        for index in range(keys.size("first_k_dense_replace", 0), layers)
    )


def _moe(keys: Keys, layers: int) -> Moe:
    experts, topk = keys.size("num_local_experts"), keys.size("num_experts_per_tok")
    if topk > experts:
        raise InputError(f"num_experts_per_tok ({topk}) exceeds its {experts} experts")
    width = keys.size("moe_intermediate_size" if "moe_intermediate_size" in keys else "intermediate_size")
    shared = keys.size("shared_expert_intermediate_size", 0) or keys.size("n_shared_experts", 0) * width
    bias = keys.flag("expert_bias")
    return Moe(layers=layers, experts=experts, topk=topk, width=width, shared_width=shared, bias=bias)


def _quantisation(keys: Keys) -> tuple[str | None, str | None]:
    """The type of the layers' matrices, and that of the routed experts where it differs."""
    if not (settings := keys.table("quantization_config")):
        return None, None
    dtype = _stored_type(settings)
    spared = str(settings.get("modules_to_not_convert") or settings.get("ignore"))
    if "num_local_experts" in keys and (keys.model_type == "gpt_oss" or WHOLE_ATTENTION.search(spared)):
        return None, dtype
    return dtype, "fp4" if keys.text("expert_dtype") == "fp4" else None


def _stored_type(settings: Mapping[str, Any]) -> str:
    method = str(settings.get("quant_method")).lower()
    match method, settings:
        case "fp8" | "fbgemm_fp8", _:
            return "fp8"
        case ("mxfp4", _) | ("modelopt", {"quant_algo": "NVFP4"}):
            return "fp4"
        case "modelopt", {"quant_algo": "FP8"}:
            return "fp8"
        case "awq" | "gptq", _ if (bits := settings.get("bits", 4)) in (4, 8):
            return f"int{bits:.0f}"
        case "bitsandbytes", _:
            return "int4" if settings.get("load_in_4bit") else "int8"
        case "compressed-tensors", {"config_groups": {**groups}}:
            match list(groups.values()):
                case [{"weights": {"num_bits": 4 | 8 as bits, "type": "int" | "float" as kind}}, *_]:
                    return f"{'int' if kind == 'int' else 'fp'}{bits:.0f}"
    raise InputError(
        f"tilecast does not know this {method[:40]!r} quantisation; "
        "remove quantization_config and give the nearest `weight_dtype`"
    )
