"""The kinds of layer that models are built from: their dimensions, weights and caches.

Each states what one GPU holds of one layer when `tp` GPUs share it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilecast.model.launch import ceil_div
from tilecast.model.llm.formats import Format

EXPERTS = "routed experts"  # their name among a layer's formats


class Matrix(NamedTuple):
    """`batch` weights of n x k."""

    n: int
    k: int
    batch: int = 1
    quantised: bool = True  # may be stored in a narrow format; else always in 16 bits

    @property
    def values(self) -> int:
        return self.batch * self.n * self.k


class Rows(NamedTuple):
    """Part of a cache: a row of `values` for every `ratio` tokens, of the last `window` tokens or of all."""

    values: int
    ratio: int = 1
    window: int = 0
    indexer: bool = False  # an indexer's keys
    packed_fp8_bytes: int = (
        0  # of a row as the sparse kernels store it, with its scales and 16-bit rotary part
    )

    def held(self, context: int) -> int:
        return min(context, self.window or context) // self.ratio


@dataclass(frozen=True, kw_only=True)
class Layer:
    layers: int  # of this kind, in the model
    formats: tuple[tuple[str, Format], ...] = ()  # of the matrices that the checkpoint quantises, by name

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

    def values(self, hidden: int) -> dict[str, int]:
        """The size of each matrix that may be quantised."""
        return {name: matrix.values for name, matrix in self.matrices(hidden, 1).items() if matrix.quantised}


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
    v_head_dim: int = 0  # where it differs from `head_dim`
    k_is_v: bool = False  # one projection gives both, though both are cached
    reuses_cache: bool = False  # reads an earlier layer's K and V, and projects none
    cross: bool = False  # attends to an image, and not to the tokens

    @property
    def v_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def _projected_dim(self) -> int:
        """Of one KV head's K and V."""
        return 0 if self.reuses_cache else self.head_dim + (0 if self.k_is_v else self.v_dim)

    def heads(self, tp: int) -> tuple[int, int]:
        """One GPU's query and KV heads. KV heads are replicated once `tp` passes their count."""
        return self.q_heads // tp, max(1, self.kv_heads // tp)

    def matrices(self, hidden: int, tp: int) -> dict[str, Matrix]:
        q_heads, kv_heads = self.heads(tp)
        queries = q_heads * (self.head_dim + self.gated * self.v_dim)
        return {
            "QKV projection": Matrix(queries + kv_heads * self._projected_dim, hidden),
            "output projection": Matrix(hidden, q_heads * self.v_dim),
        }

    def vectors(self, hidden: int) -> int:
        projected = self.q_heads * self.head_dim + self.kv_heads * self._projected_dim
        biases = self.qkv_bias * projected + self.out_bias * hidden
        return biases + self.qk_norm * 2 * self.head_dim + self.sinks * self.q_heads

    def cache(self, tp: int) -> tuple[Rows, ...]:
        if self.reuses_cache or self.cross:
            return ()
        return (Rows(self.heads(tp)[1] * (self.head_dim + self.v_dim), window=self.window or self.chunk),)

    def splits(self, tp: int) -> bool:
        return self.q_heads % tp == 0 and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0)


@dataclass(frozen=True, kw_only=True)
class IndexedAttention(Layer):
    """Attention whose one cached row serves every head, so each GPU holds it whole.

    With `index_topk`, an indexer scores every row, and a query attends only to the best. A layer with no
    `index_heads` has no indexer, and takes an earlier layer's choice.
    """

    q_heads: int
    q_rank: int = 0  # of the query's low-rank projection; 0 is none
    index_heads: int = 0
    index_dim: int = 0
    index_topk: int = 0

    def _indexer(self, hidden: int, key_values: int) -> dict[str, Matrix]:
        if not self.index_heads:
            return {}
        return {
            "indexer query projection": Matrix(self.index_heads * self.index_dim, self.q_rank or hidden),
            "indexer key projection": Matrix(key_values + self.index_heads, hidden),
        }

    def _index_keys(self, ratio: int = 1) -> tuple[Rows, ...]:
        packed = self.index_dim + 4 * ceil_div(self.index_dim, 128)
        return (Rows(self.index_dim, ratio, indexer=True, packed_fp8_bytes=packed),) if self.index_dim else ()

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
        packed = self.latent_dim + 4 * ceil_div(self.latent_dim, 128) + 2 * self.rope_dim
        latents = Rows(self.latent_dim + self.rope_dim, packed_fp8_bytes=packed if self.index_topk else 0)
        return (latents, *self._index_keys())


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(IndexedAttention):
    """DeepSeek V4's: one vector is both K and V, kept for a `window` and pooled over every `ratio` tokens."""

    head_dim: int
    window: int
    ratio: int = 0  # 0 keeps the window alone
    out_groups: int
    out_rank: int
    rope_dim: int = 64  # of `head_dim`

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
        packed = self.head_dim + self.rope_dim + ceil_div(self.head_dim, 64)
        recent = Rows(self.head_dim, window=self.window, packed_fp8_bytes=packed)
        pools = Rows(self.head_dim, self.ratio, packed_fp8_bytes=packed)
        return (recent, pools, *self._index_keys(self.ratio)) if self.ratio else (recent,)

    def state_bytes(self, tp: int) -> int:
        """The fp32 values and gates of tokens whose pool is still open."""
        open_tokens = self.ratio * (2 if self.index_topk else 1)
        return 4 * open_tokens * (self.pooled_values + 4 * self.index_dim)

    def splits(self, tp: int) -> bool:
        return super().splits(tp) and self.out_groups % tp == 0


@dataclass(frozen=True, kw_only=True)
class LinearAttention(Layer):
    """A short convolution, then a recurrent matrix per head in place of a cache.

    This is Gated DeltaNet. With no convolution it is lightning attention, and with a `gate_rank` Kimi's KDA.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    gate_rank: int = 0  # of the decay's and the output gate's projections, where they are factored
    fp32_state: bool = False  # the checkpoint asks for it, whatever the engine's default

    def conv_channels(self, tp: int) -> int:
        return 2 * max(1, self.key_heads // tp) * self.key_dim + self.value_heads // tp * self.value_dim

    @property
    def _scalars(self) -> int:
        """What a token gives each head beside its vectors: the decay and the write strength."""
        return 1 if self.gate_rank else 2 if self.conv_width else 0

    def matrices(self, hidden: int, tp: int) -> dict[str, Matrix]:
        heads = self.value_heads // tp
        gates = heads * self._scalars + (2 * self.gate_rank or heads * self.value_dim)
        factored = Matrix(heads * (self.key_dim + self.value_dim), self.gate_rank, quantised=False)
        return {
            "QKV projection": Matrix(self.conv_channels(tp) + gates, hidden),
            **({"gate projection": factored} if self.gate_rank else {}),
            "output projection": Matrix(hidden, heads * self.value_dim),
        }

    def vectors(self, hidden: int) -> int:
        return self.conv_channels(1) * self.conv_width + 2 * self.value_heads + self.value_dim

    def state_values(self, tp: int) -> int:
        return self.value_heads // tp * self.key_dim * self.value_dim

    def state_bytes(self, tp: int) -> int:
        return 4 * self.state_values(tp) + 2 * self.conv_channels(tp) * self.conv_width

    def splits(self, tp: int) -> bool:
        return self.key_heads % tp == 0 and self.value_heads % tp == 0


@dataclass(frozen=True, kw_only=True)
class Mamba2(LinearAttention):
    """Linear attention with a decay and no delta rule. Its groups are `key_heads`; d_state is `key_dim`."""

    @property
    def _scalars(self) -> int:
        return 1

    def vectors(self, hidden: int) -> int:
        return self.conv_channels(1) * (self.conv_width + 1) + self.value_heads * (3 + self.value_dim)

    def splits(self, tp: int) -> bool:
        return self.value_heads % tp == 0 and (self.key_heads % tp == 0 or self.key_heads == 1)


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
    """`topk` of `experts` MLPs for each token, beside a shared one that every token takes.

    The routed experts are split their own way, so they are counted apart from the matrices.
    """

    experts: int
    topk: int
    width: int
    shared_width: int = 0
    bias: bool = False
    gated: bool = True
    latent_dim: int = 0  # where tokens are projected down before the routed experts, and up again after

    def expert_values(self, hidden: int, tp: int = 1) -> int:
        return (2 + self.gated) * (self.latent_dim or hidden) * ceil_div(self.width, tp)

    def values(self, hidden: int) -> dict[str, int]:
        return super().values(hidden) | {EXPERTS: self.experts * self.expert_values(hidden)}

    def matrices(self, hidden: int, tp: int) -> dict[str, Matrix]:
        matrices = {"router": Matrix(self.experts, hidden, quantised=False)}
        if self.latent_dim:
            matrices["projection to the experts"] = Matrix(self.latent_dim, hidden)
            matrices["projection from the experts"] = Matrix(hidden, self.latent_dim)
        if self.shared_width:
            shared = Mlp(layers=self.layers, width=self.shared_width, gated=self.gated).matrices(hidden, tp)
            matrices |= {f"shared {name}": matrix for name, matrix in shared.items()}
        return matrices

    def vectors(self, hidden: int) -> int:
        return self.bias * self.experts * (2 * self.width + hidden + 1)
