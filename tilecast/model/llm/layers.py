"""The kinds of layer that models are built from: their dimensions, weights and caches.

Each states what one GPU holds of one layer when `tp` GPUs share it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilecast.model.launch import ceil_div


class Matrix(NamedTuple):
    """`batch` weights of n x k."""

    n: int
    k: int
    batch: int = 1
    quantised: bool = True  # stored in the model's weight type; else always in 16 bits

    @property
    def values(self) -> int:
        return self.batch * self.n * self.k


class Rows(NamedTuple):
    """Part of a cache: a row of `values` for every `ratio` tokens, of the last `window` tokens or of all."""

    values: int
    ratio: int = 1
    window: int = 0

    def held(self, context: int) -> int:
        return min(context, self.window or context) // self.ratio


@dataclass(frozen=True, kw_only=True)
class Layer:
    layers: int  # of this kind, in the model

    def matrices(self, hidden: int, tp: int) -> dict[str, Matrix]:
        """By the name of the operation that multiplies by each."""
        raise NotImplementedError

    def vectors(self, hidden: int) -> int:
        """The parameters outside the matrices: biases, inner norms and the like."""
        return 0

    def cache(self, tp: int) -> tuple[Rows, ...]:
        return ()

    def state_bytes(self, tp: int) -> int:
        """What a sequence holds however long it is."""
        return 0

    def splits(self, tp: int) -> bool:
        """Whether `tp` GPUs can share its heads."""
        return True


@dataclass(frozen=True, kw_only=True)
class GroupedAttention(Layer):
    """MHA, GQA or MQA, over all keys, a sliding `window` or the query's own `chunk`."""

    q_heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    chunk: int = 0
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    gated: bool = False  # a second query-sized projection gates the output
    sinks: bool = False

    def heads(self, tp: int) -> tuple[int, int]:
        """One GPU's query and KV heads. KV heads are replicated once `tp` passes their count."""
        return self.q_heads // tp, max(1, self.kv_heads // tp)

    def matrices(self, hidden: int, tp: int) -> dict[str, Matrix]:
        q_heads, kv_heads = self.heads(tp)
        return {
            "QKV projection": Matrix((q_heads * (1 + self.gated) + 2 * kv_heads) * self.head_dim, hidden),
            "output projection": Matrix(hidden, q_heads * self.head_dim),
        }

    def vectors(self, hidden: int) -> int:
        biases = self.qkv_bias * (self.q_heads + 2 * self.kv_heads) * self.head_dim + self.out_bias * hidden
        return biases + self.qk_norm * 2 * self.head_dim + self.sinks * self.q_heads

    def cache(self, tp: int) -> tuple[Rows, ...]:
        return (Rows(2 * self.heads(tp)[1] * self.head_dim, window=self.window or self.chunk),)

    def splits(self, tp: int) -> bool:
        return self.q_heads % tp == 0 and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0)


@dataclass(frozen=True, kw_only=True)
class IndexedAttention(Layer):
    """Attention whose one cached row serves every head, so each GPU holds it whole.

    With `index_topk`, an indexer scores every row, and a query attends only to the best.
    """

    q_heads: int
    q_rank: int = 0  # of the query's low-rank projection; 0 is none
    index_heads: int = 0
    index_dim: int = 0
    index_topk: int = 0

    def _indexer(self, hidden: int, key_values: int) -> dict[str, Matrix]:
        if not self.index_topk:
            return {}
        return {
            "indexer query projection": Matrix(self.index_heads * self.index_dim, self.q_rank or hidden),
            "indexer key projection": Matrix(key_values + self.index_heads, hidden),
        }

    def splits(self, tp: int) -> bool:
        return self.q_heads % tp == 0


@dataclass(frozen=True, kw_only=True)
class LatentAttention(IndexedAttention):
    """DeepSeek's MLA: the cache holds a latent and one rotary key, from which K and V are expanded."""

    latent_dim: int
    rope_dim: int
    nope_dim: int
    v_head_dim: int

    def matrices(self, hidden: int, tp: int) -> dict[str, Matrix]:
        heads = self.q_heads // tp
        return {
            "down projection to latents": Matrix(self.q_rank + self.latent_dim + self.rope_dim, hidden),
            "query projection": Matrix(heads * (self.nope_dim + self.rope_dim), self.q_rank or hidden),
            **self._indexer(hidden, self.index_dim),
            "KV expansion": Matrix(heads * (self.nope_dim + self.v_head_dim), self.latent_dim),
            "output projection": Matrix(hidden, heads * self.v_head_dim),
        }

    def vectors(self, hidden: int) -> int:
        return self.q_rank + self.latent_dim + 2 * self.index_dim

    def cache(self, tp: int) -> tuple[Rows, ...]:
        return (Rows(self.latent_dim + self.rope_dim + self.index_dim),)


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(IndexedAttention):
    """DeepSeek V4's: one vector is both K and V, kept for a `window` and pooled over every `ratio` tokens."""

    head_dim: int
    window: int
    ratio: int = 0  # 0 keeps the window alone
    out_groups: int
    out_rank: int

    @property
    def pooled_values(self) -> int:
        """A token's values and gates for the pooling, twice over where indexed pools overlap."""
        return 2 * self.head_dim * (2 if self.index_topk else 1) if self.ratio else 0

    def matrices(self, hidden: int, tp: int) -> dict[str, Matrix]:
        groups = self.out_groups // tp
        group_values = self.q_heads // self.out_groups * self.head_dim
        return {
            "down projection to latents": Matrix(self.q_rank + self.head_dim, hidden),
            "query projection": Matrix(self.q_heads // tp * self.head_dim, self.q_rank or hidden),
            **({"pooling projection": Matrix(self.pooled_values, hidden, 1, False)} if self.ratio else {}),
            **self._indexer(hidden, 4 * self.index_dim),
            "grouped output projection": Matrix(self.out_rank, group_values, groups),
            "output projection": Matrix(hidden, groups * self.out_rank),
        }

    def vectors(self, hidden: int) -> int:
        return self.q_rank + self.head_dim + self.q_heads + self.ratio * self.pooled_values // 2

    def cache(self, tp: int) -> tuple[Rows, ...]:
        recent = Rows(self.head_dim, window=self.window)
        return (recent, Rows(self.head_dim + self.index_dim, self.ratio)) if self.ratio else (recent,)

    def state_bytes(self, tp: int) -> int:
        """The fp32 values and gates of tokens whose pool is still open."""
        open_tokens = self.ratio * (2 if self.index_topk else 1)
        return 4 * open_tokens * (self.pooled_values + 4 * self.index_dim)

    def splits(self, tp: int) -> bool:
        return super().splits(tp) and self.out_groups % tp == 0


@dataclass(frozen=True, kw_only=True)
class LinearAttention(Layer):
    """Gated DeltaNet: a short convolution, then a recurrent matrix a head in place of a cache."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def conv_channels(self, tp: int) -> int:
        return (2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim) // tp

    def matrices(self, hidden: int, tp: int) -> dict[str, Matrix]:
        heads = self.value_heads // tp
        gates = heads * (self.value_dim + 2)  # the output's gate, the decay and the write strength
        return {
            "QKV projection": Matrix(self.conv_channels(tp) + gates, hidden),
            "output projection": Matrix(hidden, heads * self.value_dim),
        }

    def vectors(self, hidden: int) -> int:
        return self.conv_channels(1) * self.conv_width + 2 * self.value_heads + self.value_dim

    def state_bytes(self, tp: int) -> int:
        recurrent = 4 * self.value_heads // tp * self.key_dim * self.value_dim
        return recurrent + 2 * self.conv_channels(tp) * self.conv_width

    def splits(self, tp: int) -> bool:
        return self.key_heads % tp == 0 and self.value_heads % tp == 0


@dataclass(frozen=True, kw_only=True)
class Mlp(Layer):
    width: int
    gated: bool = True  # three matrices, or else two
    bias: bool = False

    def matrices(self, hidden: int, tp: int) -> dict[str, Matrix]:
        width = ceil_div(self.width, tp)
        return {
            "gate and up projection" if self.gated else "up projection": Matrix(
                (1 + self.gated) * width, hidden
            ),
            "down projection": Matrix(hidden, width),
        }

    def vectors(self, hidden: int) -> int:
        return self.bias * ((1 + self.gated) * self.width + hidden)


@dataclass(frozen=True, kw_only=True)
class Moe(Layer):
    """`topk` of `experts` gated MLPs for each token, beside a shared one that every token takes.

    The routed experts are split their own way, so they are counted apart from the matrices.
    """

    experts: int
    topk: int
    width: int
    shared_width: int = 0
    bias: bool = False

    def expert_values(self, hidden: int, tp: int = 1) -> int:
        return 3 * hidden * ceil_div(self.width, tp)

    def matrices(self, hidden: int, tp: int) -> dict[str, Matrix]:
        router = {"router": Matrix(self.experts, hidden, quantised=False)}
        if not self.shared_width:
            return router
        shared = Mlp(layers=self.layers, width=self.shared_width).matrices(hidden, tp)
        return router | {f"shared {name}": matrix for name, matrix in shared.items()}

    def vectors(self, hidden: int) -> int:
        return self.bias * self.experts * (2 * self.width + hidden + 1)
