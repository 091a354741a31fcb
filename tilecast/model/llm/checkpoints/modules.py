"""Give each matrix the format that a checkpoint's rules give the modules that it is made of."""

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tilecast.errors import InputError
from tilecast.model.llm.checkpoints.config_keys import read_tables
from tilecast.model.llm.checkpoints.quantisation import Quantisation
from tilecast.model.llm.formats import Format
from tilecast.model.llm.layers import (
    EXPERTS,
    CompressedAttention,
    GroupedAttention,
    LatentAttention,
    Layer,
    LinearAttention,
    Moe,
)

Kind = TypeVar("Kind", bound=Layer)

# Where a multimodal checkpoint keeps its language model: before transformers 4.52, and since.
_WRAPPED = ("language_model.model.layers", "model.language_model.layers")
_HEADS = ("lm_head", "language_model.lm_head")
# Modules that are never counted as quantised, so that a rule which names them changes nothing.
_UNQUANTISED = re.compile(
    r"norm|(^|\W)ln_|embed|wte|wpe|head|rout|gate(?![_a-z])|bias|conv1d|mtp|nextn|eh_proj|indexer|compressor|hc_"
    r"|vis|vit|image|audio|projector|mlp1|merger|resampler|adapter|in_proj_(a|b|ba)\b|[fg]_[ab]_proj|\.b_proj"
    r"|A_log|\.D$|dt_|per_layer|output_layer|^output|\*output\.|_bmm|rotary|sinks|scal|shared_expert_gate",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"(?<=\.)\d+")


@cache
def _styles() -> dict[str, dict[str, Any]]:
    return read_tables(Path(__file__).with_name("modules.toml"))


class _Patterns:
    def __init__(self, patterns: tuple[str, ...], whole_names: bool) -> None:
        self._whole_names = whole_names
        self._names = {pattern.strip(".") for pattern in patterns}
        wildcards = [pattern for pattern in patterns if "*" in pattern and not pattern.startswith("re:")]
        either = "|".join(
            fnmatch.translate(pattern + inside) for pattern in wildcards for inside in ("", ".*")
        )
        expressions = [pattern[3:] for pattern in patterns if pattern.startswith("re:")] + [either] * bool(
            either
        )
        try:
            self._expressions = list(map(re.compile, expressions))
        except re.error as error:
            raise InputError(
                f"the quantisation's pattern {error.pattern!r:.60} is not valid: {error}"
            ) from None

    def name(self, module: str) -> bool:
        if module in self._names or any(expression.match(module) for expression in self._expressions):
            return True
        return not self._whole_names and not self._names.isdisjoint(_runs(module))


def _runs(module: str) -> Iterator[str]:
    """Every run of whole words, so that "mlp.gate" names the router and not "mlp.gate_proj"."""
    words = module.split(".")
    return (".".join(words[start:end]) for end in range(len(words), 0, -1) for start in range(end))


class Assigner:
    """Applies one checkpoint's rules, and keeps what it could not apply."""

    def __init__(self, quantisation: Quantisation, style: str) -> None:
        self._quantisation = quantisation
        if (style := style or "llama") not in _styles():
            raise InputError(f"tilecast does not know the module names {style[:40]!r}")
        self._style = _styles()[style]
        whole_names = quantisation.names == "whole"
        self._rules = [(_Patterns(rule.patterns, whole_names), rule.format) for rule in quantisation.rules]
        self._roots = (*self._style["roots"], *_WRAPPED)
        self._seen: set[str] = set()  # modules, within their layers
        self._layers = 0
        self.uneven: tuple[str, ...] = ()  # matrices whose modules differ in format

    def assign(self, layer: Kind, index: int, hidden: int) -> Kind:
        quantisation = self._quantisation
        if not (quantisation.default or quantisation.experts or self._rules):
            return layer
        self._layers = max(self._layers, index + 1)
        formats = []
        for matrix in layer.values(hidden):
            default = (matrix == EXPERTS and quantisation.experts) or quantisation.default
            found = {self._format(index, module, default) for module in self._modules(layer, matrix)}
            if len(found) > 1 and matrix not in self.uneven:
                self.uneven += (matrix,)
            if None not in found:
                formats.append((matrix, max(filter(None, found), key=lambda stored: stored.element_bytes)))
        return replace(layer, formats=tuple(formats))

    def head(self) -> Format | None:
        """The head is quantised only by a rule that names it."""
        return next((stored for patterns, stored in self._rules if any(map(patterns.name, _HEADS))), None)

    def unmatched(self) -> tuple[str, ...]:
        """Patterns that name no matrix, and do not seem to name anything else."""
        examples = {
            pattern if pattern.startswith("re:") else _NUMBER.sub("0", pattern): pattern
            for rule in self._quantisation.rules
            for pattern in rule.patterns
            if not (_UNQUANTISED.search(pattern) or self._is_past_the_end(pattern))
        }
        first = [f"{root}.0.{module}" for root in self._roots for module in self._seen]

        def matches(pattern: str) -> bool:
            names = _Patterns((pattern,), whole_names=False).name
            later = (
                name.replace(".0.", f".{index}.", 1) for index in range(1, self._layers) for name in first
            )
            return any(map(names, first)) or (pattern.startswith("re:") and any(map(names, later)))

        return tuple(example for pattern, example in examples.items() if not matches(pattern))

    def _is_past_the_end(self, pattern: str) -> bool:
        """Whether it names a layer for multi-token prediction."""
        number = re.search(r"layers\\?\.(\d{1,9})", pattern)
        return bool(number and int(number[1]) >= self._layers)

    def _format(self, index: int, spellings: list[str], default: Format | None) -> Format | None:
        self._seen.update(spellings)
        names = [f"{root}.{index}.{module}" for root in self._roots for module in spellings]
        return next((stored for patterns, stored in self._rules if any(map(patterns.name, names))), default)

    def _modules(self, layer: Layer, matrix: str) -> list[list[str]]:
        """The checkpoint's modules that an engine fuses into this matrix, each with its spellings."""
        style = self._style
        if matrix == EXPERTS:
            assert isinstance(layer, Moe)
            leaves = style.get("expert_up", style["up"])[-1 - layer.gated :] + style.get(
                "expert_down", style["down"]
            )
            return [
                [
                    f"{parent}{inner}.{name}"
                    for parent in style["experts"].split("|")
                    for inner in (f".{expert}", "")
                    for name in leaf.split("|")
                ]
                + style["experts"].split("|")
                for expert in (0, layer.experts - 1)
                for leaf in leaves
            ]
        parent, role = _role(layer, matrix)
        leaves = style.get(f"shared_{role}", style[role]) if parent == "shared" else style[role]
        if role == "up" and "gate" not in matrix:
            leaves = leaves[-1:]
        elif role == "qkv" and isinstance(layer, GroupedAttention):
            leaves = leaves[: 1 if layer.reuses_cache else 2 if layer.k_is_v else 3]
        elif role == "latents" and isinstance(layer, LatentAttention) and not layer.q_rank:
            leaves = leaves[-1:]
        return [
            [f"{outer}.{name}" for outer in style[parent].split("|") for name in leaf.split("|")]
            for leaf in leaves
        ]


def _role(layer: Layer, matrix: str) -> tuple[str, str]:
    """The keys of modules.toml that hold the matrix's parent and its own modules."""
    if isinstance(layer, LinearAttention):
        return "recurrent", "recurrent_out" if "output" in matrix else "recurrent_in"
    if isinstance(layer, GroupedAttention):
        return "cross" if layer.cross else "attention", "output" if "output" in matrix else "qkv"
    if isinstance(layer, LatentAttention | CompressedAttention):
        return "attention", _LATENT_ROLES[matrix]
    if "the experts" in matrix:
        return "mlp", "to_experts" if " to " in matrix else "from_experts"
    return "shared" if "shared" in matrix else "mlp", "down" if "down" in matrix else "up"


_LATENT_ROLES = {
    "down projection to latents": "latents",
    "query projection": "query",
    "indexer query projection": "indexer_query",
    "indexer key projection": "indexer_key",
    "KV expansion": "expansion",
    "grouped output projection": "grouped_output",
    "output projection": "output",
}
