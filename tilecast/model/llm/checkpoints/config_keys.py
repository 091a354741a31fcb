"""Checked access to a Hugging Face config's keys, under whichever spelling its architecture uses."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tilecast.errors import InputError

MAX_DIMENSION = 2**31

_OTHER_SPELLINGS = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "kv_n_heads"),
    "head_dim": ("kv_channels",),
    "intermediate_size": ("ffn_dim", "ffn_hidden_size", "n_inner"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions", "seq_length", "max_seq_len"),
    "num_local_experts": ("num_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "moe_top_k"),
    "qkv_bias": ("add_qkv_bias", "use_qkv_bias"),
    "bias": ("use_bias", "enable_bias", "add_bias_linear"),
    "sliding_window_pattern": ("_sliding_window_pattern",),
}
_SPELLINGS = {other: key for key, others in _OTHER_SPELLINGS.items() for other in others}


@cache
def architectures() -> dict[str, dict[str, Any]]:
    return read_tables(Path(__file__).with_name("architectures.toml"))


def read_tables(path: Path) -> dict[str, dict[str, Any]]:
    """A TOML file's tables, each laid over the earlier one that it is `like`."""
    tables: dict[str, dict[str, Any]] = {}
    for name, table in tomllib.loads(path.read_text("utf-8")).items():
        tables[name] = tables.get(table.pop("like", ""), {}) | table
    return tables


class Keys:
    """The language model's keys, over those that its architecture implies. A null is as good as absent."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        text = _table(config, "text_config") or _table(config, "llm_config") or config
        self.model_type = _known_type(text if "model_type" in text else config)
        outer = {key: config[key] for key in ("quantization_config", "tie_word_embeddings") if key in config}
        nested = _table(text, "attn_config") | _table(text, "ffn_config")
        self._values: dict[str, Any] = {}
        for keys in (architectures()[self.model_type], outer, nested, text):
            others = {_SPELLINGS[key]: value for key, value in keys.items() if key in _SPELLINGS}
            self._values |= others | {key: value for key, value in keys.items() if key not in _SPELLINGS}

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def size(self, key: str, default: int | None = None) -> int:
        """A dimension. One without a default must be there, and only one that defaults to 0 may be 0."""
        if key not in self:
            if default is None:
                raise InputError(f"it has no {key}")
            return default
        return _whole(key, self._values[key], 0 if default == 0 else 1)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._typed(key, (bool, int), "true or false", default))

    def text(self, key: str) -> str:
        return str(self._typed(key, str, "text", ""))

    def items(self, key: str) -> list[Any]:
        return list(self._typed(key, list, "a list", []))

    def sizes(self, key: str) -> list[int]:
        return [_whole(key, value, 0) for value in self.items(key)]

    def table(self, key: str) -> dict[str, Any]:
        return _table(self._values, key)

    def _typed(self, key: str, kind: type | tuple[type, ...], wanted: str, default: Any) -> Any:
        if key not in self:
            return default
        if not isinstance(value := self._values[key], kind):
            raise InputError(f"{key} must be {wanted}, not {value!r:.40}")
        return value


def _whole(key: str, value: Any, least: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"\d{1,10}", value.strip()):
        value = int(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and least <= value <= MAX_DIMENSION and value == int(value)):
        raise InputError(f"{key} must be a whole number from {least} to {MAX_DIMENSION:,}, not {value!r:.40}")
    return int(value)


def _table(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := config.get(key) or {}, dict):
        raise InputError(f"{key} must be an object, not {table!r:.40}")
    return table


def _known_type(config: Mapping[str, Any]) -> str:
    """The entry of architectures.toml for the config's model_type, or failing that for its class's name."""
    classes = config.get("architectures")
    first_class = str(classes[0]) if isinstance(classes, list) and classes else ""
    stated = str(config.get("model_type") or first_class.removesuffix("ForCausalLM"))
    if not stated:
        raise InputError("it has no model_type, so it is not a model's config.json")
    for name in architectures():
        if _bare(name) == _bare(stated):
            return name
    named = f"{stated[:60]!r}" + (f" ({first_class[:60]!r})" if first_class else "")
    raise InputError(f"tilecast does not know the architecture {named}; docs/llm.md lists those that it does")


def _bare(model_type: str) -> str:
    return model_type.lower().removesuffix("_text").replace("_", "")
