"""Which kinds each of a config's layers has, in the many ways that configs say so."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tilecast.errors import InputError
from tilecast.model.launch import round_up
from tilecast.model.llm.checkpoints.config_keys import Keys, ModelKeys, whole

MAX_LAYERS = 100_000
FULL, SLIDING, CHUNKED, LINEAR = (
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "linear_attention",
)
_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
_SYNONYMS = {"attention": FULL, "deepseek_sparse_attention": FULL, "indexed_attention": FULL}
_MAY_BE_LISTS = ("num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "n_shared_experts")


class LayerPlan(NamedTuple):
    attention: str  # empty where the layer has none
    feed_forward: str  # "mlp", "moe" or empty
    changes: str  # the keys that differ in this layer, as JSON so that like layers are equal


def plan_layers(keys: ModelKeys) -> list[LayerPlan]:
    layers = _count(keys)
    synonyms = _SYNONYMS | ({"mamba": LINEAR} if keys.text("recurrence") == "mamba2" else {})
    attention = [synonyms.get(kind, kind) for kind in _attention_types(keys, layers)]
    if keys.flag("one_part_per_layer"):
        feed_forward = [kind if kind in ("mlp", "moe") else "" for kind in attention]
        attention = ["" if part else kind for kind, part in zip(attention, feed_forward, strict=True)]
    else:
        feed_forward = ["moe" if sparse else "mlp" for sparse in _has_experts(keys, layers)]
    changes = _changes(keys, attention)
    for index, block in enumerate(keys.per_layer("block_configs", layers) if "block_configs" in keys else ()):
        parts = Keys({"block_configs": block}).part("block_configs")
        attention[index] = _searched_attention(keys, parts.part("attention"), changes[index])
        feed_forward[index] = _searched_mlp(keys, parts.part("ffn"), changes[index])
    return list(map(LayerPlan, attention, feed_forward, map(json.dumps, changes)))


def _count(keys: ModelKeys) -> int:
    if keys.flag("one_part_per_layer"):  # the pattern's length wins over num_hidden_layers
        keys.size("num_hidden_layers", 0)
        layers = len(keys.items("layer_types") or keys.text("hybrid_override_pattern"))
        if not layers:
            raise InputError("it has no hybrid_override_pattern")
    else:
        layers = keys.size("num_hidden_layers")
    if layers > MAX_LAYERS:
        raise InputError(f"num_hidden_layers must be at most {MAX_LAYERS:,}")
    return layers


def _attention_types(keys: ModelKeys, layers: int) -> list[str]:
    def marked(key: str, yes: str, no: str) -> list[str]:
        return [yes if mark else no for mark in keys.per_layer(key, layers)]

    def where(holds: Callable[[int], object], yes: str, no: str) -> list[str]:
        return [yes if holds(index) else no for index in range(layers)]

    def every(period: int, others: str, last: str = FULL) -> list[str]:
        return where(lambda index: (index + 1) % period, others, last)

    if "layer_types" in keys:
        return list(map(str, keys.per_layer("layer_types", layers)))
    if keys.flag("one_part_per_layer"):
        return [_LETTERS.get(letter, letter) for letter in keys.text("hybrid_override_pattern")]
    if "hybrid_layer_pattern" in keys:
        return marked("hybrid_layer_pattern", SLIDING, FULL)
    if "attn_type_list" in keys:
        return marked("attn_type_list", FULL, LINEAR)
    if listed := set(keys.part("linear_attn_config").sizes("full_attn_layers")):  # which counts from 1
        return where(lambda index: index + 1 in listed, FULL, LINEAR)
    if keys.text("recurrence") == "mamba2":
        return where(set(keys.sizes("attn_layer_indices")).__contains__, FULL, LINEAR)
    if "full_attention_interval" in keys:
        return every(keys.size("full_attention_interval"), LINEAR)
    if keys.text("recurrence"):
        raise InputError("it has no layer_types, to say which of its layers are linear")
    if "cross_attention_layers" in keys:
        return where(set(keys.sizes("cross_attention_layers")).__contains__, "cross_attention", FULL)
    sliding = keys.flag("use_sliding_window", True) and keys.size("sliding_window", 0)
    if "no_rope_layer_interval" in keys:
        chunked = CHUNKED if "attention_chunk_size" in keys else FULL
        rotary, plain = (FULL, SLIDING) if sliding else (chunked, FULL)
        if keys.items("no_rope_layers"):  # despite its name, 1 marks a layer with RoPE
            return marked("no_rope_layers", rotary, plain)
        return every(keys.size("no_rope_layer_interval"), rotary, plain)
    if not sliding:
        return [FULL] * layers
    if (
        keys.holds("sliding_window_pattern", str)
        and (letters := keys.text("sliding_window_pattern")).isalpha()
    ):
        return where(lambda index: letters[index % len(letters)] == "L", SLIDING, FULL)
    if keys.flag("windows_come_first"):
        last = keys.size("max_window_layers", 0)
        return where(lambda index: index % 2 == 0 and index < last, SLIDING, FULL)
    if "sliding_window_pattern" in keys:
        return every(keys.size("sliding_window_pattern"), SLIDING)
    first = keys.size("max_window_layers", 0)
    return where(lambda index: index >= first, SLIDING, FULL)


def _has_experts(keys: ModelKeys, layers: int) -> list[bool]:
    some = keys.holds("num_local_experts", list) or keys.size("num_local_experts", 0)
    if not (some and keys.flag("enable_moe_block", True)):
        return [False] * layers
    if "moe_layers" in keys:
        listed = set(keys.sizes("moe_layers"))
        return [index in listed for index in range(layers)]
    if "mlp_layer_types" in keys:
        return [kind != "dense" for kind in keys.per_layer("mlp_layer_types", layers)]
    if keys.holds("moe_layer_freq", list):
        return list(map(bool, keys.per_layer("moe_layer_freq", layers)))
    step, frequency = keys.size("decoder_sparse_step", 1), keys.size("moe_layer_freq", 1)
    first, end = keys.size("first_k_dense_replace", 0), keys.number("moe_layer_end_index", -1)
    last = layers if end < 0 else end
    dense = set(keys.sizes("mlp_only_layers"))
    return [
        first <= index <= last and (index + 1) % step == 0 and index % frequency == 0 and index not in dense
        for index in range(layers)
    ]


def _changes(keys: ModelKeys, attention: list[str]) -> list[dict[str, Any]]:
    """Each layer's own keys: by its kind of attention, from lists, and from per_layer_config."""
    layers = len(attention)
    by_kind = {FULL: _global_keys(keys), SLIDING: _window_keys(keys)}
    changes = [dict(by_kind.get(kind, {})) for kind in attention]
    for key in _MAY_BE_LISTS:
        for own, value in zip(
            changes, keys.per_layer(key, layers) if keys.holds(key, list) else (), strict=False
        ):
            own[key] = value
    overrides = keys.part("per_layer_config")
    for name in keys.table("per_layer_config"):
        if (index := whole("a layer of per_layer_config", name, 0)) < layers:
            changes[index] |= overrides.table(name)
    for own in changes[max(1, layers - keys.size("num_kv_shared_layers", 0)) :]:
        own["reuses_cache"] = True
    for own, shared in zip(changes, _shares_indexer(keys, layers), strict=False):
        own["shares_indexer"] = shared
    for own, ratio in zip(changes, _pooling(keys, attention), strict=False):
        own["compress_ratio"] = ratio
    return changes


def _global_keys(keys: ModelKeys) -> Mapping[str, Any]:
    own: dict[str, Any] = {"k_is_v": keys.flag("attention_k_eq_v")}
    if "global_head_dim" in keys:
        own["head_dim"] = keys.size("global_head_dim")
    if "num_global_key_value_heads" in keys and own["k_is_v"]:
        own["num_key_value_heads"] = keys.size("num_global_key_value_heads")
    return {"k_is_v": own["k_is_v"]} if "per_layer_config" in keys else own


def _window_keys(keys: ModelKeys) -> Mapping[str, Any]:
    names = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
    own = {name: keys.size(f"swa_{name}") for name in names if f"swa_{name}" in keys}
    if "window_kv_head_ratio" in keys and "num_key_value_heads" not in own:
        own["num_key_value_heads"] = keys.size("window_kv_head_ratio") * keys.size("num_key_value_heads")
    return own | ({"sinks": True} if keys.flag("add_swa_attention_sink_bias") else {})


def _shares_indexer(keys: ModelKeys, layers: int) -> list[bool]:
    if not ("kv_lora_rank" in keys and "index_topk" in keys):
        return []
    for key in ("indexer_types", "index_topk_pattern"):
        if key in keys:
            return [kind in ("shared", "S") for kind in keys.per_layer(key, layers)]
    period, offset = keys.size("index_topk_freq", 1), int(keys.number("index_skip_topk_offset", 2))
    return [max(index - offset + 1, 0) % period != 0 for index in range(layers)]


def _pooling(keys: ModelKeys, attention: list[str]) -> list[Any]:
    """The tokens that each of DeepSeek V4's layers pools into a row."""
    if not (rates := keys.table("compress_rates")):
        return []
    if "compress_ratios" in keys or "layer_types" not in keys:
        return keys.per_layer("compress_ratios", len(attention))
    return [0 if kind == SLIDING else rates.get(kind) for kind in attention]


def _searched_attention(keys: ModelKeys, block: Keys, changes: dict[str, Any]) -> str:
    """One of DeciLM's layers, whose sizes an architecture search chose."""
    if _is_skipped(block):
        return ""
    if "num_key_value_heads" in block:
        changes["num_key_value_heads"] = block.size("num_key_value_heads")
    else:
        changes["num_key_value_heads"] = keys.size("num_attention_heads") // block.size("n_heads_in_group")
    changes["sliding_window"] = block.size("window_length", 0)
    return SLIDING if changes["sliding_window"] else FULL


def _searched_mlp(keys: ModelKeys, block: Keys, changes: dict[str, Any]) -> str:
    if _is_skipped(block):
        return ""
    width = round_up(int(2 * block.number("ffn_mult") * keys.size("hidden_size") / 3), 256)
    changes["intermediate_size"] = block.size("intermediate_size", width or None)
    return "mlp"


def _is_skipped(block: Keys) -> bool:
    if block.flag("replace_with_linear") or "moe" in block or "mamba" in block:
        raise InputError("block_configs with replace_with_linear, moe or mamba are not modelled")
    return block.flag("no_op")
