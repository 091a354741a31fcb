"""The one description of a language model, whether it came from a preset or from a config.json."""

from dataclasses import dataclass
from functools import cached_property

from tilecast.model.llm.layers import (
    CompressedAttention,
    GroupedAttention,
    LatentAttention,
    Layer,
    LinearAttention,
    Mlp,
    Moe,
)


@dataclass(frozen=True, kw_only=True)
class Model:
    """A decoder. Each of its layers is one kind of `attention` and then one kind of `feed_forward`."""

    name: str
    source: str = ""
    hidden: int
    vocab: int
    max_context: int = 0  # 0 where the model states none
    attention: tuple[Layer, ...]
    feed_forward: tuple[Mlp | Moe, ...]
    tied_head: bool = False
    positions: int = 0  # rows of a learned position table, which takes RoPE's place
    norms: int = 2  # in each layer
    norm_bias: bool = False
    streams: int = 1  # copies of the residual stream that hyper-connections mix
    weight_dtype: str | None = None  # of the layers' matrices, where the checkpoint is quantised
    expert_dtype: str | None = None  # of the routed experts, where that differs

    def __repr__(self) -> str:
        return f"<Model: {self.name}, {self.parameters:,} parameters, {self.layers} layers, {self.summary}>"

    @property
    def layers(self) -> int:
        return sum(kind.layers for kind in self.attention)

    @property
    def moe(self) -> Moe | None:
        return next((kind for kind in self.feed_forward if isinstance(kind, Moe)), None)

    def splits(self, tp: int) -> bool:
        """Whether `tp` GPUs can share its heads."""
        return all(kind.splits(tp) for kind in self.attention)

    @property
    def vectors(self) -> int:
        """The parameters outside the layers' matrices, the embedding and the head."""
        norms = (self.layers * self.norms + 1) * self.hidden * (1 + self.norm_bias)
        inner = sum(kind.layers * kind.vectors(self.hidden) for kind in (*self.attention, *self.feed_forward))
        mixing = 2 * self.layers * (self.streams + 2) * self.streams**2 * self.hidden
        return norms + inner + self.positions * self.hidden + (mixing if self.streams > 1 else 0)

    @cached_property
    def parameters(self) -> int:
        """A tied head counts once. Vision towers and multi-token-prediction layers are left out."""
        matrices = sum(
            kind.layers * matrix.values
            for kind in (*self.attention, *self.feed_forward)
            for matrix in kind.matrices(self.hidden, 1).values()
        )
        experts = moe.layers * moe.experts * moe.expert_values(self.hidden) if (moe := self.moe) else 0
        return matrices + experts + self.vectors + (2 - self.tied_head) * self.vocab * self.hidden

    @property
    def active_parameters(self) -> int:
        """Those that one token meets: all but the experts that it is not routed to."""
        if not (moe := self.moe):
            return self.parameters
        return self.parameters - moe.layers * (moe.experts - moe.topk) * moe.expert_values(self.hidden)

    @property
    def summary(self) -> str:
        """Its architecture in a few words, such as "GQA 32/8, MoE 2 of 8"."""
        words = dict.fromkeys(word for kind in self.attention for word in _words(kind) if word)
        return ", ".join([*words, *([f"MoE {moe.topk} of {moe.experts}"] if (moe := self.moe) else [])])


def _words(kind: Layer) -> tuple[str, ...]:
    match kind:
        case GroupedAttention(q_heads=q_heads, kv_heads=kv_heads, window=window, chunk=chunk):
            heads = f"MHA {q_heads}" if q_heads == kv_heads else f"GQA {q_heads}/{kv_heads}"
            return heads, f"window {window}" if window else f"chunks of {chunk}" if chunk else ""
        case LatentAttention():
            return "MLA", "sparse" if kind.index_topk else ""
        case CompressedAttention():
            return ("compressed",)
        case LinearAttention():
            return ("linear",)
    return ()
