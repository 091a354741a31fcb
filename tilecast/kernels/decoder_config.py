"""What running a model needs beyond its dimensions: the norm's epsilon and RoPE's frequencies."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilecast.errors import InputError
from tilecast.files import read_text
from tilecast.model.llm import Model, load_model
from tilecast.model.llm.checkpoints.config import read_config
from tilecast.model.llm.checkpoints.config_keys import read_tables
from tilecast.model.llm.checkpoints.hub import fetch
from tilecast.model.llm.checkpoints.load import CONFIG
from tilecast.model.llm.checkpoints.presets import presets
from tilecast.model.llm.own_decoder import MODEL_TYPES, cannot_run, own_layer

DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4}  # transformers' own, for all of them


class DecoderConfig(NamedTuple):
    model: Model
    eps: float
    frequencies: NDArray[np.float64]  # radians per position, for each pair of a head's columns


def decoder_config(given: Any) -> DecoderConfig:
    """From whatever `load_model` takes, or from a transformers config or its dict."""
    config = given.to_dict() if hasattr(given, "to_dict") else given
    if isinstance(config, Mapping):
        model = read_config(config, "this config", "")
    elif isinstance(given, str | Model) or hasattr(given, "__fspath__"):
        model, config = load_model(given), None
    else:
        raise InputError(f"`model` must be a name, a path or a config, not a {type(given).__name__}")
    attention, _ = own_layer(model)
    stated = _config_of(model) if config is None else config
    keys = DEFAULTS | {key: value for key, value in stated.items() if value is not None}
    if (model_type := keys.get("model_type")) not in MODEL_TYPES:
        raise cannot_run(model.name, f"the model_type {model_type!r:.60}")
    if keys.get("hidden_act", "silu") not in ("silu", "swish"):
        raise cannot_run(model.name, f"the activation {keys['hidden_act']!r:.60}")
    rope = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    if not isinstance(rope, Mapping):
        raise InputError(f"the config's RoPE settings must be an object, not {rope!r:.40}")
    return DecoderConfig(
        model, _number(keys, "rms_norm_eps"), _frequencies(model, {**keys, **rope}, attention.head_dim)
    )


def _config_of(model: Model) -> Mapping[str, Any]:
    """A `Model` made by hand, which has no source, is taken for a plain Llama."""
    if not model.source:
        return {"model_type": "llama"}
    if not (names := {name for name, table in presets().items() if table["source"] == model.source}):
        path, (repository, _, revision) = Path(model.source), model.source.partition("@")
        found = path if path.exists() else fetch(repository, revision or None, CONFIG)
        return dict(json.loads(read_text(found or path)))
    for keys in read_tables(Path(__file__).with_name("decoder_presets.toml")).values():
        if names & set(keys["presets"]):
            return keys | {"model_type": "llama"}
    raise InputError(f"the preset {model.name} does not state its RoPE settings; give its config.json")


def _frequencies(model: Model, rope: Mapping[str, Any], head_dim: int) -> NDArray[np.float64]:
    plain = _number(rope, "rope_theta") ** (-np.arange(0.0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if rope.get("partial_rotary_factor", 1) != 1:
        raise cannot_run(model.name, "RoPE on only part of a head")
    if kind == "default":
        return plain
    if kind == "linear":
        return plain / _number(rope, "factor")
    if kind != "llama3":
        raise cannot_run(model.name, f"the RoPE scaling {kind!r:.60}")
    # Pairs that turn few times over the original context slow by the whole factor, and fast ones not at all.
    turns = plain * _number(rope, "original_max_position_embeddings") / (2 * math.pi)
    bounds = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
    return np.asarray(plain * np.interp(turns, bounds, (1 / _number(rope, "factor"), 1)))


def _number(keys: Mapping[str, Any], key: str) -> float:
    if not (isinstance(value := keys.get(key), int | float) and 0 < value < math.inf):
        raise InputError(f"the config's {key} must be a number above 0, not {value!r:.40}")
    return float(value)
