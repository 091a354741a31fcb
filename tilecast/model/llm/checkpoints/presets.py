"""The built-in models."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from tilecast.model.llm import layers
from tilecast.model.llm.checkpoints.config_keys import read_tables
from tilecast.model.llm.checkpoints.modules import Assigner
from tilecast.model.llm.checkpoints.quantisation import read_quantisation
from tilecast.model.llm.description import Model, Vision, main_dtypes

_KINDS = {
    "grouped": layers.GroupedAttention,
    "latent": layers.LatentAttention,
    "compressed": layers.CompressedAttention,
    "linear": layers.LinearAttention,
    "mamba2": layers.Mamba2,
    "mlp": layers.Mlp,
    "moe": layers.Moe,
}


@cache
def presets() -> dict[str, dict[str, Any]]:
    return read_tables(Path(__file__).with_name("presets.toml"))


@cache
def preset(name: str) -> Model:
    table = dict(presets()[name])
    quantisation = read_quantisation(table.pop("quantisation", {}), table.pop("fp4_experts", False))
    assigner = Assigner(quantisation, "llama")
    for part in ("attention", "feed_forward"):
        table[part] = tuple(assigner.assign(_layer(**layer), 0, table["hidden"]) for layer in table[part])
    if "vision" in table:
        table["vision"] = Vision(**table["vision"])
    model = Model(name=name, **table)
    weight_dtype, expert_dtype = main_dtypes(model.kinds, model.hidden)
    return replace(model, weight_dtype=weight_dtype, expert_dtype=expert_dtype)


def _layer(kind: str, **dimensions: Any) -> layers.Layer:
    layer: layers.Layer = _KINDS[kind](**dimensions)
    return layer
