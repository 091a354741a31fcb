"""Checked access to a Hugging Face config's keys, under whichever spelling its architecture uses."""

import re
import tomllib
from collections.abc import Mapping
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any, Self

from tilecast.errors import InputError

MAX_DIMENSION = 2**31

_OTHER_SPELLINGS = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "kv_n_heads"),
    "head_dim": ("kv_channels", "attention_head_dim"),
    "intermediate_size": ("ffn_dim", "ffn_hidden_size", "n_inner"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions", "seq_length", "max_seq_len"),
    "num_local_experts": ("num_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "experts_per_token",
        "num_experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
    "moe_intermediate_size": ("expert_intermediate_size",),
    "n_shared_experts": ("num_shared_experts", "num_shared_expert", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": ("moe_shared_expert_intermediate_size", "shared_intermediate_size"),
    "first_k_dense_replace": ("moe_layer_start_index", "moe_layer_num_skipped"),
    "decoder_sparse_step": ("interleave_moe_layer_step", "moe_layer_interval"),
    "qkv_bias": ("add_qkv_bias", "use_qkv_bias"),
    "out_bias": ("attention_out_bias",),
    "bias": ("use_bias", "enable_bias", "add_bias_linear"),
    "sliding_window_pattern": ("_sliding_window_pattern",),
    "no_rope_layer_interval": ("nope_layer_interval",),
    "layer_types": ("layers_block_type",),
    "mamba_n_heads": ("mamba_num_heads",),
    "mamba_d_head": ("mamba_head_dim",),
    "mamba_d_state": ("ssm_state_size",),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_n_groups": ("n_groups",),
    "mamba_ssm_dtype": ("mamba_ssm_cache_dtype",),
}
SPELLINGS = {other: key for key, others in _OTHER_SPELLINGS.items() for other in others}

# A key looks structural if one of its words is in the first list and none is in the second.
_STRUCTURAL = re.compile(
    r"(^|_)(layers?|heads?|experts?|moe|mlp|ffn|dims?|rank|lora|window|kv|attn|attention|mamba|ssm|conv|indexer"
    r"|index|pattern|shared?|intermediate|hidden|blocks?|sparse|sparsity|latent|cla|mla|quant\w*)(_|$)"
)
_HARMLESS = re.compile(
    r"(^|_)(ids?|tokens?|eps|epsilon|\w*drop\w*|bias|\w*norm|act|activation|loss|coef|alpha|beta|scal\w+|multiplier"
    r"|factor|theta|rope|rotary|\w*softcap\w*|softmax|temperature|implementation|flash|dtype|fp32|output|mtp|nextn"
    r"|ignore|vision|vit|mm|image|audio|bidirectional|kernels?|overlap|mode|hash|jitter)(_|$)"
)
# Keys that repeat what others say, or whose feature another key turns off.
_REDUNDANT = {
    *(
        "intermediate_size",
        "intermediate_size_mlp",
        "moe_intermediate_size",
        "num_key_value_heads",
        "head_dim",
    ),
    *("qk_head_dim", "sliding_window", "sliding_window_size", "sliding_window_pattern", "max_window_layers"),
    *("use_sliding_window", "full_attention_interval", "attention_chunk_size", "no_rope_layers"),
    *("first_k_dense_replace", "moe_layer_freq", "decoder_sparse_step", "mlp_layer_types", "attn_type_list"),
    *(
        "num_local_experts",
        "num_experts_per_tok",
        "n_shared_experts",
        "shared_expert_intermediate_size",
        "use_mixed_mlp_moe",
    ),
    *("index_topk_freq", "index_skip_topk_offset", "index_topk_pattern", "hybrid_override_pattern"),
    *("mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_d_conv", "mamba_n_groups"),
    *("mamba_expand", "mamba_chunk_size", "time_step_rank", "block_size", "vocab_size_per_layer_input"),
    *(
        "attn_config",
        "ffn_config",
        "linear_attn_config",
        "using_split_qkv_in_self_attention",
        "parallel_attn",
    ),
    *("moe_normalize_expert_weights", "moe_renormalize", "num_expert_group", "moe_capacity", "moe_gate"),
    *(
        "attn_layer_indices",
        "hybrid_layer_pattern",
        "moe_layer_end_index",
        "dim_model_base",
        "moe_use_aux_free",
    ),
}
# Keys that change the layers in a way that is not modelled.
_UNSUPPORTED = ("use_cla", "add_cross_attention", "is_encoder_decoder", "residual_mlp")


@cache
def architectures() -> dict[str, dict[str, Any]]:
    return read_tables(Path(__file__).with_name("architectures.toml"))


@cache
def class_defaults() -> dict[str, dict[str, Any]]:
    return read_tables(Path(__file__).with_name("class_defaults.toml"))


def read_tables(path: Path) -> dict[str, dict[str, Any]]:
    """A TOML file's tables, each laid over the earlier one that it is `like`."""
    tables: dict[str, dict[str, Any]] = {}
    for name, table in tomllib.loads(path.read_text("utf-8")).items():
        tables[name] = tables.get(table.pop("like", ""), {}) | table
    return tables


class Keys:
    """A JSON object's values, checked as they are read. A null is as good as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        self._read.add(key)
        return self._values.get(key) is not None

    def size(self, key: str, default: int | None = None) -> int:
        """A dimension. One without a default must be there, and only one that defaults to 0 may be 0."""
        if key not in self:
            if default is None:
                raise InputError(f"it has no {key}")
            return default
        return whole(key, self._values[key], 0 if default == 0 else 1)

    def number(self, key: str, default: float = 0) -> float:
        if not abs(value := self._typed(key, (int, float), "a number", default)) <= MAX_DIMENSION:
            raise InputError(f"{key} is out of range: {value!r:.40}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._typed(key, (bool, int), "true or false", default))

    def text(self, key: str) -> str:
        return str(self._typed(key, str, "text", ""))

    def items(self, key: str) -> list[Any]:
        return list(self._typed(key, list, "a list", []))

    def sizes(self, key: str) -> list[int]:
        return [whole(key, value, 0) for value in self.items(key)]

    def per_layer(self, key: str, layers: int) -> list[Any]:
        """A list, or text with a letter per layer. Entries past the last are for multi-token prediction."""
        values = list(self._typed(key, (list, str), "a list", []))
        if len(values) < layers:
            raise InputError(f"{key} has {len(values)} entries for {layers} layers")
        return values[:layers]

    def holds(self, key: str, kind: type) -> bool:
        return isinstance(self._values.get(key), kind)

    def table(self, key: str) -> dict[str, Any]:
        return dict(self._typed(key, dict, "an object", {}))

    def part(self, key: str) -> "Keys":
        return Keys(self.table(key))

    def parts(self, key: str) -> dict[str, "Keys"]:
        """An object of objects."""
        outer = self.part(key)
        return {name: outer.part(name) for name in outer._values}

    def _typed(self, key: str, kind: type | tuple[type, ...], wanted: str, default: Any) -> Any:
        if key not in self:
            return default
        if not isinstance(value := self._values[key], kind):
            raise InputError(f"{key} must be {wanted}, not {value!r:.40}")
        return value


class ModelKeys(Keys):
    """The language model's keys, over what its architecture implies, over its class's defaults."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        outer = Keys(config)
        inner = next(filter(None, map(outer.table, ("text_config", "llm_config", "language_config"))), config)
        self.model_type = _known_type(inner if "model_type" in inner else config)
        inherited = {
            key: config[key] for key in ("quantization_config", "tie_word_embeddings") if key in config
        }
        text = Keys(inner)
        nested = text.table("attn_config") | text.table("ffn_config")
        own = {key: value for key, value in inner.items() if value is not None or key not in inherited}
        implied = architectures()[self.model_type]
        defaults = _respelled(class_defaults().get(implied.get("class", self.model_type), {}))
        self._defaults = {key: value for key, value in defaults.items() if key not in implied}
        self._stated = _respelled(inherited) | _respelled(nested) | _respelled(own)
        self._as_written = {SPELLINGS.get(key, key): key for key in (*nested, *own)}
        super().__init__(self._defaults | _respelled(implied) | self._stated)
        if key := next(filter(self._stated.get, _UNSUPPORTED), None):
            raise InputError(f"{key} is not modelled")

    def over(self, changes: Mapping[str, Any]) -> Self:
        """The keys as one layer sees them."""
        layer, changes = copy(self), _respelled(changes)
        layer._values = self._values | changes
        self._stated.update({key: value for key, value in changes.items() if not self._stated.get(key)})
        return layer

    @property
    def defaulted(self) -> tuple[str, ...]:
        """The dimensions that were taken from the class."""
        taken = (key for key in self._defaults if key in self._read and key not in self._stated)
        return tuple(f"{key} {self._values[key]}" for key in taken if type(self._values[key]) is int)

    @property
    def unread(self) -> tuple[str, ...]:
        """The keys that look structural and were not read."""
        left = (key for key, value in self._stated.items() if value and key not in self._read | _REDUNDANT)
        names = (self._as_written.get(key, key) for key in left)
        return tuple(name for name in names if _STRUCTURAL.search(name) and not _HARMLESS.search(name))


def _respelled(keys: Mapping[str, Any]) -> dict[str, Any]:
    others = {SPELLINGS[key]: value for key, value in keys.items() if key in SPELLINGS and value is not None}
    ours = {key: value for key, value in keys.items() if key not in SPELLINGS}
    return others | {key: value for key, value in ours.items() if value is not None or key not in others}


def whole(key: str, value: Any, least: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"\d{1,10}", value.strip()):
        value = int(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and least <= value <= MAX_DIMENSION and value == int(value)):
        raise InputError(f"{key} must be a whole number from {least} to {MAX_DIMENSION:,}, not {value!r:.40}")
    return int(value)


def _known_type(config: Mapping[str, Any]) -> str:
    """The entry of architectures.toml for the config's model_type, or failing that for its class's name."""
    classes = config.get("architectures")
    first_class = str(classes[0]) if isinstance(classes, list) and classes else ""
    names = [
        str(name) for name in (config.get("model_type"), first_class.removesuffix("ForCausalLM")) if name
    ]
    if not names:
        raise InputError("it has no model_type, so it is not a model's config.json")
    known = {_bare(name): name for name in architectures()}
    if found := next(filter(None, (known.get(_bare(name)) for name in names)), None):
        return found
    named = f"{names[0][:60]!r}" + (f" ({first_class[:60]!r})" if first_class else "")
    raise InputError(
        f"tilecast does not know the architecture {named}; docs/memory.md lists those that it does"
    )


def _bare(model_type: str) -> str:
    return re.sub(r"_text(_model)?$|[_-]", "", model_type.lower())
