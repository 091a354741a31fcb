"""The one description of a language model, whether it came from a preset or from a config.json."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from tilecast.model.llm.formats import PLAIN, Format
from tilecast.model.llm.layers import (
    EXPERTS,
    CompressedAttention,
    GroupedAttention,
    LatentAttention,
    Layer,
    LinearAttention,
    Mamba2,
    Mlp,
    Moe,
)


class Vision(NamedTuple):
    """A vision tower, which an engine loads beside the language model."""

    layers: int
    hidden: int
    parameters: int  # with its projector


class Caveat(NamedTuple):
    """Something in a checkpoint's files that was assumed or not understood, with the names concerned."""

    kind: Literal["defaulted", "unread", "unmatched", "uneven", "unsized", "unfetched", "unpaired"]
    names: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Model:
    """A decoder. Most layers are one kind of `attention` and then one kind of `feed_forward`."""

    name: str
    source: str = ""
    model_type: str = ""  # its entry in architectures.toml
    hidden: int
    vocab: int
    max_context: int = 0  # 0 where the model states none
    attention: tuple[Layer, ...]
    feed_forward: tuple[Mlp | Moe, ...]
    depth: int = 0  # its layers, where some have no attention
    tied_head: bool = False
    positions: int = 0  # rows of a learned position table, which takes RoPE's place
    norms: int = 2  # in a layer that has both parts
    norm_bias: bool = False
    streams: int = 1  # copies of the residual stream that hyper-connections mix
    layer_input_dim: int = 0  # of the embedding that each layer has to itself
    layer_input_vocab: int = 0
    vision: Vision | None = None
    weight_dtype: str | None = None  # of most of the layers' matrices, where the checkpoint quantises them
    expert_dtype: str | None = None  # of most of the routed experts, where that differs
    head_format: Format | None = None
    kv_dtype: str | None = None  # where the checkpoint states one
    caveats: tuple[Caveat, ...] = field(default=(), compare=False)

    def __hash__(self) -> int:
        return hash((self.name, self.hidden))

    def __repr__(self) -> str:
        return f"<Model: {self.name}, {self.parameters:,} parameters, {self.layers} layers, {self.summary}>"

    @property
    def kinds(self) -> tuple[Layer, ...]:
        return (*self.attention, *self.feed_forward)

    @cached_property
    def layers(self) -> int:
        return self.depth or sum(kind.layers for kind in self.attention)

    @cached_property
    def sublayers(self) -> int:
        """Attentions and MLPs, each of which adds to the residual stream."""
        return sum(kind.layers for kind in self.kinds)

    @cached_property
    def mixtures(self) -> tuple[Moe, ...]:
        return tuple(kind for kind in self.feed_forward if isinstance(kind, Moe))

    @property
    def moe(self) -> Moe | None:
        """The commonest kind of expert layer."""
        return max(self.mixtures, key=lambda kind: kind.layers, default=None)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(kind, LinearAttention) for kind in self.attention)

    def splits(self, tp: int) -> bool:
        """Whether `tp` GPUs can share its heads."""
        return all(kind.splits(tp) for kind in self.attention)

    def stored(self, kind: Layer, matrix: str) -> Format | None:
        """The checkpoint's format for one of a layer's matrices, if it is quantised."""
        if self._has_formats:
            return dict(kind.formats).get(matrix)
        dtype = (matrix == EXPERTS and self.expert_dtype) or self.weight_dtype
        return PLAIN[dtype] if dtype else None

    @cached_property
    def _has_formats(self) -> bool:
        """False where the two types were given by hand, and so stand for every matrix."""
        return main_dtypes(self.kinds, self.hidden) == (self.weight_dtype, self.expert_dtype)

    @property
    def vectors(self) -> int:
        """The parameters outside the layers' matrices, the embeddings and the head."""
        norms = (self.sublayers * self.norms // 2 + 1) * self.hidden * (1 + self.norm_bias)
        inner = sum(kind.layers * kind.vectors(self.hidden) for kind in self.kinds)
        mixing = 2 * self.layers * (self.streams + 2) * self.streams**2 * self.hidden
        layer_inputs = 3 * self.layers * self.layer_input_dim * self.hidden  # two projections and a gate
        return (
            norms + inner + layer_inputs + self.positions * self.hidden + (mixing if self.streams > 1 else 0)
        )

    @property
    def layer_embeddings(self) -> int:
        return self.layers * self.layer_input_vocab * self.layer_input_dim

    @cached_property
    def parameters(self) -> int:
        """A tied head counts once. Vision towers and multi-token-prediction layers are left out."""
        matrices = sum(
            kind.layers * matrix.values
            for kind in self.kinds
            for matrix in kind.matrices(self.hidden, 1).values()
        )
        experts = sum(moe.layers * moe.experts * moe.expert_values(self.hidden) for moe in self.mixtures)
        tables = (2 - self.tied_head) * self.vocab * self.hidden + self.layer_embeddings
        return matrices + experts + self.vectors + tables

    @property
    def active_parameters(self) -> int:
        """Those that one token meets: all but the experts that it is not routed to."""
        return self.parameters - sum(
            moe.layers * (moe.experts - moe.topk) * moe.expert_values(self.hidden) for moe in self.mixtures
        )

    @property
    def summary(self) -> str:
        """Its architecture in a few words, such as "GQA 32/8, MoE 2 of 8"."""
        words = dict.fromkeys(word for kind in self.attention for word in _words(kind) if word)
        return ", ".join([*words, *([f"MoE {moe.topk} of {moe.experts}"] if (moe := self.moe) else [])])


def main_dtypes(kinds: Iterable[Layer], hidden: int) -> tuple[str | None, str | None]:
    """The type that holds most of the layers' matrices, and that of the routed experts where it differs."""
    dense, routed = Counter[str | None](), Counter[str | None]()
    for kind in kinds:
        dtypes = {name: stored.dtype for name, stored in kind.formats}
        for name, values in kind.values(hidden).items():
            (routed if name == EXPERTS else dense)[dtypes.get(name)] += kind.layers * values
    weights = max(dense, key=dense.__getitem__, default=None)
    experts = max(routed, key=routed.__getitem__, default=weights)
    return weights, None if experts == weights else experts or "bf16"


def _words(kind: Layer) -> tuple[str, ...]:
    match kind:
        case GroupedAttention(q_heads=q_heads, kv_heads=kv_heads, window=window, chunk=chunk):
            heads = f"MHA {q_heads}" if q_heads == kv_heads else f"GQA {q_heads}/{kv_heads}"
            return heads, f"window {window}" if window else f"chunks of {chunk}" if chunk else ""
        case LatentAttention():
            return "MLA", "sparse" if kind.index_topk else ""
        case CompressedAttention():
            return ("compressed",)
        case Mamba2():
            return ("Mamba-2",)
        case LinearAttention():
            return ("linear",)
    return ()
