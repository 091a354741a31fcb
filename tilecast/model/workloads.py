"""The maths to be done. A workload knows nothing of libraries.

Each has useful `flops`, the `min_bytes` that any kernel must move, and the `kind` under which its
accuracy is kept.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

from tilecast.errors import InputError, require_choice, require_sizes
from tilecast.hw_profiles import Engine, Gpu
from tilecast.model.block_mask import BlockMask
from tilecast.model.dtypes import ELEMENT_BYTES, base_dtype, output_bytes, sized
from tilecast.model.routing import busiest_share, parse_routing, row_tiles
from tilecast.model.sparsity import Sparsity, visible

COLLECTIVES = ("allreduce", "allgather", "reducescatter", "alltoall", "send")
NETWORK_GBPS = 400.0
PHASES = ("prefill", "decode", "backward")
FLEX_LEAST_QUERIES = 128  # with fewer, FlexAttention runs its decoding kernel
BACKWARD_FLOPS = 2.5  # five products against the forward pass's two


class Workload(Protocol):
    @property
    def flops(self) -> float: ...
    @property
    def min_bytes(self) -> float: ...
    @property
    def dtype(self) -> str: ...
    @property
    def kind(self) -> str: ...


class Sequences(NamedTuple):
    """The sequences of a batch that each add `q_len` tokens, and then hold `kv_len`."""

    batch: int
    q_len: int
    kv_len: int


@dataclass(frozen=True)
class Attention:
    """One attention call. Masks align to the last key, and `kv_len` includes the new tokens."""

    sequences: tuple[Sequences, ...]
    q_heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    phase: str = "decode"
    causal: bool = False
    window: int = 0  # keys that a query sees, its own included; 0 is none
    dtype: str = "bf16"
    kv_dtype: str = "bf16"
    latent: bool = False  # MLA: V is a slice of K's row, so the cache holds K alone
    block_mask: BlockMask | None = None  # hides more than `causal` and `window` do, alike in every head
    shared_prefix: int = 0  # of each sequence's keys, the first ones, which the batch holds once
    sinks: bool = False  # a learned logit joins each softmax, which some kernels cannot do

    batch: int = field(init=False, repr=False)
    tokens: int = field(init=False, repr=False)  # new ones, of all sequences
    q_len: int = field(init=False, repr=False)  # the most of any sequence
    kv_len: int = field(init=False, repr=False)  # the same
    kv_bytes: float = field(init=False, repr=False)  # the keys and values that some query sees

    def __post_init__(self) -> None:
        require_sizes(
            q_heads=self.q_heads, kv_heads=self.kv_heads, head_dim=self.head_dim, v_head_dim=self.v_head_dim
        )
        require_sizes(0, window=self.window)
        require_choice("phase", self.phase, PHASES)
        if self.q_heads % self.kv_heads:
            raise InputError(f"`q_heads` ({self.q_heads}) must be a multiple of `kv_heads` ({self.kv_heads})")
        if self.block_mask or self.shared_prefix:
            self._require_compatible()
        count = tokens = most_tokens = longest = keys = 0
        for run in self.sequences:
            batch, q_len, kv_len = run
            require_sizes(batch=batch, kv_len=kv_len, q_len=q_len)
            if q_len > kv_len and self.masked:
                raise InputError(
                    f"with a mask, `q_len` ({q_len}) cannot exceed `kv_len` ({kv_len}), "
                    "which includes the new tokens"
                )
            count, tokens, keys = count + batch, tokens + batch * q_len, keys + batch * self.keys_seen(run)
            most_tokens, longest = max(most_tokens, q_len), max(longest, kv_len)
        kv_bytes = (keys - (count - 1) * self.shared_prefix) * self.kv_heads * self.key_bytes
        vars(self).update(batch=count, tokens=tokens, q_len=most_tokens, kv_len=longest, kv_bytes=kv_bytes)

    def _require_compatible(self) -> None:
        if self.block_mask and len(self.sequences) > 1:
            raise InputError("one `block_mask` needs sequences of one length; give `q_len` and `kv_len`")
        if not self.shared_prefix:
            return
        if self.block_mask or self.window or self.phase == "backward":
            raise InputError(
                "`shared_prefix` cannot go with a `block_mask`, a `window` or a backward `phase`"
            )
        if self.shared_prefix > (cached := min(run.kv_len - run.q_len for run in self.sequences)):
            raise InputError(
                f"`shared_prefix` ({self.shared_prefix}) cannot exceed the {max(0, cached)} keys before the "
                "new tokens; `kv_len` counts the prefix, each sequence's own keys and its new tokens"
            )

    @property
    def sparsity(self) -> Sparsity | None:
        _, q_len, kv_len = self.sequences[0]
        return Sparsity(self.block_mask, q_len, kv_len, self.causal, self.window) if self.block_mask else None

    @property
    def group(self) -> int:
        """Query heads that share a KV head."""
        return self.q_heads // self.kv_heads

    @property
    def masked(self) -> bool:
        """Whether a query is blind to later keys. A window implies it."""
        return self.causal or self.window > 0

    @property
    def kind(self) -> str:
        narrow = "" if ELEMENT_BYTES[self.kv_dtype] == 2 else f"{self.kv_dtype} "
        windowed = "windowed " if 0 < self.window < self.kv_len else ""
        shared = "shared-prefix " if self.shared_prefix else ""
        if self.block_mask:
            shared = "short " * (self.q_len < FLEX_LEAST_QUERIES) + "block-masked "
        return narrow + windowed + shared + ("uneven " if len(self.sequences) > 1 else "") + self.phase

    @property
    def flops(self) -> float:
        scores = sum(batch * self._scores(q_len, kv_len) for batch, q_len, kv_len in self.sequences)
        forward = 2.0 * self.q_heads * scores * (self.head_dim + self.v_head_dim)
        return forward * BACKWARD_FLOPS if self.phase == "backward" else forward

    @property
    def key_bytes(self) -> float:
        """One token's K and V in one head."""
        return ELEMENT_BYTES[self.kv_dtype] * (self.head_dim + (0 if self.latent else self.v_head_dim))

    @property
    def q_bytes(self) -> float:
        return self.tokens * self.q_heads * self.head_dim * ELEMENT_BYTES[self.dtype]

    @property
    def out_bytes(self) -> float:
        return self.tokens * self.q_heads * self.v_head_dim * output_bytes(self.dtype)

    @property
    def min_bytes(self) -> float:
        forward = self.q_bytes + self.kv_bytes + self.out_bytes
        return 2 * forward if self.phase == "backward" else forward  # each tensor and its gradient

    def keys_seen(self, run: Sequences) -> int:
        if self.block_mask and (sparsity := self.sparsity):
            return visible(sparsity)[1]
        return min(run.kv_len, self.window + run.q_len - 1) if self.window else run.kv_len

    def query_tiles(self, block_m: int, pack: int = 1) -> int:
        """The tiles of `block_m` rows that the batch fills in one head, or in `pack` heads side by side."""
        return sum([batch * -(-q_len * pack // block_m) for batch, q_len, _ in self.sequences])

    def _scores(self, q_len: int, kv_len: int) -> int:
        """Unmasked scores in one head of one sequence."""
        if sparsity := self.sparsity:
            return visible(sparsity)[0]
        if not self.masked:
            return q_len * kv_len
        reach = min(self.window or kv_len, kv_len)
        first = kv_len - q_len + 1  # keys before and at the first query
        short = max(0, reach - first)  # queries that see fewer than `reach` keys
        return q_len * reach - short * (short + 1) // 2


class Gemm(NamedTuple):
    """`batch` products of an m x k activation and an n x k weight."""

    m: int
    n: int
    k: int
    dtype: str = "bf16"
    weight_dtype: str = "bf16"
    batch: int = 1
    scales: str | None = None  # None is the weights' usual ones

    @property
    def kind(self) -> str:
        return _product_kind(self.dtype, self.weight_dtype, self.scales)

    @property
    def sized_dtypes(self) -> tuple[str, str]:
        return sized(self.dtype, self.weight_dtype, self.scales)

    @property
    def flops(self) -> float:
        return 2.0 * self.batch * self.m * self.n * self.k

    @property
    def input_bytes(self) -> float:
        return self.batch * self.m * self.k * ELEMENT_BYTES[self.sized_dtypes[0]]

    @property
    def weight_bytes(self) -> float:
        return self.batch * self.n * self.k * ELEMENT_BYTES[self.sized_dtypes[1]]

    @property
    def out_bytes(self) -> float:
        return self.batch * self.m * self.n * output_bytes(self.dtype)

    @property
    def min_bytes(self) -> float:
        return self.input_bytes + self.weight_bytes + self.out_bytes


def _product_kind(dtype: str, weight_dtype: str, scales: str | None) -> str:
    """Such as "16-bit", "fp8", "block-scaled fp8" or "int4 weights"."""
    dtype, weight_dtype = base_dtype(dtype), base_dtype(weight_dtype)
    if ELEMENT_BYTES[dtype] == ELEMENT_BYTES[weight_dtype] == 2:
        return "16-bit"
    name = (
        f"{scales}-scaled fp8" if weight_dtype == "fp8" and scales in ("channel", "block") else weight_dtype
    )
    return name if dtype == weight_dtype else f"{name} weights"


class Elementwise(NamedTuple):
    """One pass over `rows` tokens: a norm, RoPE, an activation, a cast."""

    name: str
    rows: int
    read_bytes: float
    write_bytes: float
    flops: float = 0.0
    exps: float = 0.0
    reduces: bool = False  # each row is summed before it is written, as in a norm

    @property
    def dtype(self) -> str:
        return "fp32"

    @property
    def kind(self) -> str:
        return "elementwise"

    @property
    def min_bytes(self) -> float:
        return self.read_bytes + self.write_bytes


@dataclass(frozen=True)
class Experts:
    """The routed experts of one layer, on the busiest of `ep` GPUs that each hold a share of them.

    `tokens` counts those of all `ep` GPUs, and `inter` is the width of an expert that this GPU holds.
    """

    tokens: int
    hidden: int
    inter: int
    experts: int
    topk: int
    routing: str = "uniform"
    dtype: str = "bf16"
    weight_dtype: str = "bf16"
    ep: int = 1
    scales: str | None = None

    def __post_init__(self) -> None:
        require_sizes(tokens=self.tokens, hidden=self.hidden, inter=self.inter)
        require_sizes(experts=self.experts, topk=self.topk, ep=self.ep)
        object.__setattr__(self, "routing", parse_routing(self.routing))
        for name, count in (("topk", self.topk), ("ep", self.ep)):
            if count > self.experts:
                raise InputError(f"`{name}` ({count}) cannot exceed `experts` ({self.experts})")

    @property
    def kind(self) -> str:
        return _product_kind(self.dtype, self.weight_dtype, self.scales)

    @property
    def sized_dtypes(self) -> tuple[str, str]:
        return sized(self.dtype, self.weight_dtype, self.scales)

    @cached_property
    def rows(self) -> float:
        """Pairs of a token and one of this GPU's experts."""
        return busiest_share(self.routing, self.tokens * self.topk, self.ep)

    @cached_property
    def touched(self) -> float:
        """This GPU's experts that get a token, and so have their weights read."""
        return busiest_share(self.routing, self._all_tiles(self.tokens), self.ep, self.experts / self.ep)

    def row_tiles(self, block_m: int) -> float:
        """Tiles of rows, once each expert's are padded to a multiple of `block_m`."""
        return max(
            self.touched * self._all_tiles(block_m) / self._all_tiles(self.tokens), self.rows / block_m
        )

    def _all_tiles(self, block_m: int) -> float:
        return row_tiles(self.routing, self.tokens, self.experts, self.topk, block_m)

    @property
    def flops(self) -> float:
        return 2.0 * self.rows * 3 * self.hidden * self.inter  # gate, up and down

    @property
    def weight_bytes(self) -> float:
        return self.touched * 3 * self.hidden * self.inter * ELEMENT_BYTES[self.sized_dtypes[1]]

    @property
    def min_bytes(self) -> float:
        token_bytes = self.hidden * (ELEMENT_BYTES[self.dtype] + output_bytes(self.dtype))
        return self.weight_bytes + min(self.tokens, self.rows) * token_bytes


@dataclass(frozen=True)
class Collective:
    """An exchange among GPUs, a node at a time. `bytes` is the whole buffer, as nccl-tests counts it."""

    op: str
    gpus: int
    bytes: float
    network: float = NETWORK_GBPS  # each GPU's link between nodes
    fanout: int = 1  # copies of each token in an all-to-all, where a node can pass them on

    dtype = "fp32"
    flops = 0.0

    def __post_init__(self) -> None:
        require_choice("op", self.op, COLLECTIVES)
        require_sizes(2, gpus=self.gpus)

    @property
    def kind(self) -> str:
        return self.op

    @property
    def min_bytes(self) -> float:
        return self.bytes

    @property
    def passes(self) -> int:
        """An all-reduce is a reduce-scatter and then an all-gather."""
        return 2 if self.op == "allreduce" else 1

    @property
    def sent_bytes(self) -> float:
        """What each GPU sends: at each pass, all of the buffer but its own share."""
        return self.bytes if self.op == "send" else self.passes * self.bytes * (1 - 1 / self.gpus)

    @property
    def switched_bytes(self) -> float:
        """The same, if the switch sums an all-reduce: its buffer, and then its share of the sum."""
        return self.bytes * (1 + 1 / self.gpus)

    @property
    def network_bandwidth(self) -> float:
        return self.network * 1e9 / 8

    def nodes(self, gpu: Gpu) -> int:
        return -(-self.gpus // gpu.node_gpus)

    def shortest_routes(self, gpu: Gpu) -> tuple[float, float]:
        """The fewest bytes that each GPU can send within its node, and to other nodes."""
        nodes, local = self.nodes(gpu), replace(self, gpus=min(self.gpus, gpu.node_gpus))
        in_switch = self.op == "allreduce" and gpu.sums_in_switch(local.gpus)
        within = local.switched_bytes if in_switch else local.sent_bytes
        if nodes == 1:
            return within, 0.0
        if self.op == "send":
            return 0.0, self.bytes
        if self.op == "alltoall":
            reached = (nodes - 1) * (1 - (1 - 1 / nodes) ** self.fanout)  # other nodes that want a token
            return within / (nodes if self.fanout == 1 else 1), self.bytes * reached / self.fanout
        # A node's GPUs each take one share of the buffer over the network.
        return within, self.passes * self.bytes * (1 - 1 / nodes) * nodes / self.gpus


@dataclass(frozen=True)
class HostWork:
    """What an engine's host does while the GPU waits: scheduling, sampling and launching. It is no kernel."""

    engine: Engine
    cost: str  # a field of HostCosts

    dtype = "fp32"
    flops = 0.0
    min_bytes = 0.0

    @property
    def kind(self) -> str:
        return self.engine.name
