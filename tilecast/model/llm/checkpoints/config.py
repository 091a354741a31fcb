"""Read a Hugging Face config into a model description."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tilecast.errors import InputError
from tilecast.model.llm.checkpoints.config_keys import Keys, ModelKeys
from tilecast.model.llm.checkpoints.layer_plan import plan_layers
from tilecast.model.llm.checkpoints.layer_readers import read_attention, read_feed_forward
from tilecast.model.llm.checkpoints.modules import Assigner
from tilecast.model.llm.checkpoints.quantisation import read_quantisation
from tilecast.model.llm.checkpoints.vision import read_vision, unsized_towers
from tilecast.model.llm.description import Caveat, Model, main_dtypes
from tilecast.model.llm.layers import Layer, Mlp, Moe

Kind = TypeVar("Kind", bound=Layer)


def read_config(
    config: Mapping[str, Any], name: str, source: str, quant_config: Mapping[str, Any] | None = None
) -> Model:
    """`quant_config` is the hf_quant_config.json beside it, which counts where the config states none."""
    keys = ModelKeys(config)
    hidden = keys.size("hidden_size")
    if keys.size("word_embed_proj_dim", hidden) != hidden:
        raise InputError("an embedding narrower than the layers (word_embed_proj_dim) is not modelled")
    settings = keys.table("quantization_config") or Keys(config).table("compression_config") or quant_config
    if quant_config is not None and not settings:
        raise InputError("the second file states no quantisation")
    quantisation = read_quantisation(settings or {}, fp4_experts=keys.text("expert_dtype") == "fp4")
    assigner = Assigner(quantisation, keys.text("modules"))
    mixers, mlps, layers = _read_layers(keys)
    attention = _grouped(assigner.assign(layer, index, hidden) for index, layer in mixers)
    feed_forward = _grouped(assigner.assign(layer, index, hidden) for index, layer in mlps)
    if not (attention and feed_forward):
        raise InputError("a model with no attention or no MLP at all is not modelled")
    weight_dtype, expert_dtype = main_dtypes((*attention, *feed_forward), hidden)
    max_context, tied = keys.size("max_position_embeddings", 0), keys.flag("tie_word_embeddings")
    one_norm = keys.flag("parallel_attn") and not keys.flag("new_decoder_architecture")
    layer_input_dim = keys.size("hidden_size_per_layer_input", 0)
    model = Model(
        name=name,
        source=source,
        model_type=keys.model_type,
        hidden=hidden,
        vocab=keys.size("vocab_size"),
        max_context=max_context,
        attention=attention,
        feed_forward=tuple(sorted(feed_forward, key=lambda kind: isinstance(kind, Moe))),
        depth=layers if len(mixers) < layers else 0,
        tied_head=tied,
        positions=max_context + keys.size("extra_positions", 0) if "extra_positions" in keys else 0,
        norms=1 if one_norm else keys.size("norms", 0) if "norms" in keys else 2,
        norm_bias=keys.flag("norm_bias"),
        streams=keys.size("hc_mult", 1),
        layer_input_dim=layer_input_dim,
        layer_input_vocab=layer_input_dim and keys.size("vocab_size_per_layer_input"),
        vision=read_vision(config, hidden),
        weight_dtype=weight_dtype,
        expert_dtype=expert_dtype,
        head_format=None if tied else assigner.head(),
        kv_dtype=quantisation.kv_dtype,
    )
    caveats = (
        Caveat("defaulted", keys.defaulted),
        Caveat("unread", keys.unread + quantisation.unread),
        Caveat("unmatched", assigner.unmatched()),
        Caveat("uneven", assigner.uneven),
        Caveat("unsized", unsized_towers(config, model.vision)),
    )
    return replace(model, caveats=tuple(caveat for caveat in caveats if caveat.names))


def _read_layers(keys: ModelKeys) -> tuple[list[tuple[int, Layer]], list[tuple[int, Mlp | Moe]], int]:
    """The attentions and the MLPs, each with its layer's number, and the count of layers."""
    plans = plan_layers(keys)
    own = {plan: keys.over(json.loads(plan.changes)) for plan in dict.fromkeys(plans)}
    mixers = {plan: read_attention(own[plan], plan.attention) for plan in own if plan.attention}
    mlps = {plan: read_feed_forward(own[plan], plan.feed_forward) for plan in own if plan.feed_forward}
    return (
        [(index, mixers[plan]) for index, plan in enumerate(plans) if plan in mixers],
        [(index, mlps[plan]) for index, plan in enumerate(plans) if plan in mlps],
        len(plans),
    )


def _grouped(layers: Iterable[Kind]) -> tuple[Kind, ...]:
    """Layers that are alike, in their dimensions and their formats, are one kind."""
    return tuple(replace(layer, layers=count) for layer, count in Counter(layers).items())
