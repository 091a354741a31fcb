"""What the fullest GPU of a deployment holds, and whether it fits."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

from tilecast.errors import MAX_SIZE
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import ceil_div
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.layers import Mlp, Moe
from tilecast.model.result import Result


@dataclass(frozen=True)
class Memory(Result):
    """The fullest GPU's memory, with `batch` sequences of `context` tokens on the replica.

    Capacity is the reserve, the weights, the activations, the sequences' fixed state and the cache's space.
    """

    deployment: Deployment
    batch: int
    context: int
    draft: "Memory | None" = None  # a draft model's weights and cache, which are counted in

    @property
    def parameters(self) -> int:
        """Of the whole model."""
        return self.deployment.model.parameters

    @property
    def capacity_bytes(self) -> int:
        return self.deployment.gpu.hbm_capacity

    @property
    def reserve_bytes(self) -> int:
        """What `memory_fraction` leaves to the driver, CUDA graphs and fragmentation."""
        return round(self.capacity_bytes * (1 - self.deployment.memory_fraction))

    @cached_property
    def weight_bytes(self) -> int:
        draft_bytes = self.draft.weight_bytes if self.draft else 0
        return self.deployment.weight_bytes or _weight_bytes(self.deployment) + draft_bytes

    @cached_property
    def activation_bytes(self) -> int:
        """The widest MLP's inputs and outputs, for the largest step."""
        deployment, model = self.deployment, self.deployment.model
        widest = max(_inner_values(kind, deployment) for kind in model.feed_forward)
        values = deployment.budget.chunk_size * ((1 + model.streams) * model.hidden + widest)
        return round(values * ELEMENT_BYTES[deployment.wide_dtype])

    @property
    def state_bytes(self) -> int:
        """What the sequences hold whatever their length: recurrent, convolution and pooling state."""
        return self._sequences * self._sequence_state_bytes

    @property
    def kv_bytes(self) -> int:
        """Live bytes, with no rounding to pages."""
        return self._sequences * self._sequence_kv_bytes(self.context)

    @property
    def kv_space_bytes(self) -> int:
        return max(0, self._room_bytes - self.state_bytes)

    @property
    def kv_bytes_per_token(self) -> float:
        """The mean over a sequence of this length, which a window lowers."""
        return self._sequence_kv_bytes(self.context) / self.context

    @property
    def token_capacity(self) -> int:
        """Tokens that the cache's space holds, in sequences of this length."""
        return self.kv_space_bytes * self.context // max(1, self._sequence_kv_bytes(self.context))

    @property
    def free_bytes(self) -> int:
        """Below zero, the shortfall."""
        return self._room_bytes - self.state_bytes - self.kv_bytes

    @property
    def fits(self) -> bool:
        return self.free_bytes >= 0

    @property
    def max_batch(self) -> int:
        """The most sequences of this length that the replica holds."""
        sequence_bytes = self._sequence_kv_bytes(self.context) + self._sequence_state_bytes
        return max(0, self._room_bytes) // sequence_bytes * self.deployment.attention_groups

    @cached_property
    def max_context(self) -> int:
        """The longest that this batch's sequences can be. Where memory sets no limit, the model's own."""
        space = (self._room_bytes - self.state_bytes) // self._sequences
        longest = bisect_left(range(1, MAX_SIZE + 1), True, key=lambda n: self._sequence_kv_bytes(n) > space)
        return longest if longest < MAX_SIZE else max(self.context, self.deployment.model.max_context)

    @cached_property
    def fixes(self) -> tuple[str, ...]:
        """Single changes that would each make it fit, cheapest first. Argument names are in backticks."""
        from tilecast.explain.fitting import fixes

        return tuple(fixes(self))

    @property
    def _sequences(self) -> int:
        return ceil_div(self.batch, self.deployment.attention_groups)

    @property
    def _room_bytes(self) -> int:
        return self.capacity_bytes - self.reserve_bytes - self.weight_bytes - self.activation_bytes

    @cached_property
    def _sequence_state_bytes(self) -> int:
        deployment = self.deployment
        whole = sum(
            kind.layers * kind.state_bytes(deployment.attention_tp) for kind in deployment.model.attention
        )
        return round(whole * deployment.stage_share)

    def _sequence_kv_bytes(self, context: int) -> int:
        deployment = self.deployment
        values = sum(
            kind.layers * rows.values * rows.held(context)
            for kind in deployment.model.attention
            for rows in kind.cache(deployment.attention_tp)
        )
        draft_bytes = self.draft._sequence_kv_bytes(context) if self.draft else 0
        return round(values * ELEMENT_BYTES[deployment.kv_dtype] * deployment.stage_share) + draft_bytes

    def fits_on(self, deployment: Deployment) -> bool:
        """A measured weight size is scaled as our own count is."""
        if measured := self.deployment.weight_bytes:
            scaled = measured * _weight_bytes(deployment) / _weight_bytes(self.deployment)
            deployment = replace(deployment, weight_bytes=round(scaled))
        return replace(self, deployment=deployment).fits


def _weight_bytes(deployment: Deployment) -> int:
    model = deployment.model
    wide, narrow = ELEMENT_BYTES[deployment.wide_dtype], ELEMENT_BYTES[deployment.weight_dtype]
    layer_bytes = model.vectors * wide
    for kind in (*model.attention, *model.feed_forward):
        tp = deployment.tp if isinstance(kind, Mlp) else deployment.attention_tp
        for matrix in kind.matrices(model.hidden, tp).values():
            layer_bytes += kind.layers * matrix.values * (narrow if matrix.quantised else wide)
    if moe := model.moe:
        experts = moe.layers * ceil_div(moe.experts, deployment.ep)
        values = experts * moe.expert_values(model.hidden, deployment.expert_tp)
        layer_bytes += values * ELEMENT_BYTES[deployment.expert_dtype]
    tables = 1 if model.tied_head or deployment.pp > 1 else 2  # the embedding and the head
    table_bytes = ceil_div(model.vocab, deployment.tp) * model.hidden * wide
    return round(layer_bytes * deployment.stage_share + tables * table_bytes)


def _inner_values(kind: Mlp | Moe, deployment: Deployment) -> float:
    """What a token has in flight inside an MLP, before and after its activation."""
    if isinstance(kind, Mlp):
        return (2 + kind.gated) * kind.width / deployment.tp
    return kind.topk * (3 * kind.width / deployment.expert_tp + deployment.model.hidden) / deployment.ep
