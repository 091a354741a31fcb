"""What the fullest GPU of a deployment holds, and whether it fits."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

from tilecast.errors import MAX_SIZE
from tilecast.model.launch import ceil_div
from tilecast.model.llm import weights, working_memory
from tilecast.model.llm.cache import Cache, cache_of
from tilecast.model.llm.deployment import Deployment
from tilecast.model.result import Result


@dataclass(frozen=True)
class Memory(Result):
    """The fullest GPU's memory, with `batch` sequences of `context` tokens on the replica.

    Capacity is the reserve, the weights, the activations, the sequences' fixed state and the cache's space.
    An engine adds a vision tower, its CUDA graphs and its overhead.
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
        """With an engine, what it can see."""
        gpu = self.deployment.gpu
        return max(1, gpu.hbm_capacity - self.deployment.memory_rules.driver_bytes * gpu.has("cuda"))

    @property
    def reserve_bytes(self) -> int:
        """What `memory_fraction` leaves unused."""
        held = self._held_bytes if self.deployment.memory_rules.fraction_of_free else 0
        return round(max(0, self.capacity_bytes - held) * (1 - self.deployment.memory_fraction))

    @cached_property
    def weight_bytes(self) -> int:
        draft_bytes = self.draft.weight_bytes if self.draft else 0
        return (self.deployment.weight_bytes or weights.weight_bytes(self.deployment)) + draft_bytes

    @property
    def vision_bytes(self) -> int:
        """The tower that an engine loads, unless a measured size of the weights already has it."""
        return 0 if self.deployment.weight_bytes else weights.vision_bytes(self.deployment)

    @cached_property
    def overhead_bytes(self) -> int:
        """An engine's memory outside torch, and the tables and padding that it loads with the weights."""
        loaded = 0 if self.deployment.weight_bytes else weights.loaded_bytes(self.deployment)
        return loaded + working_memory.outside_torch_bytes(self.deployment)

    @property
    def graph_bytes(self) -> int:
        return working_memory.graph_bytes(self.deployment)

    @cached_property
    def activation_bytes(self) -> int:
        """The peak of the largest step, or 0 for an engine that leaves it to the reserve."""
        if self.deployment.memory_rules.reserve:
            return 0
        return working_memory.activation_bytes(self.deployment) + self._cache.workspace_bytes(self.context)

    @property
    def state_bytes(self) -> int:
        """What the sequences hold whatever their length: recurrent, convolution and pooling state."""
        return self._state_pool_bytes or self._sequences * self._cache.state_bytes

    @property
    def kv_bytes(self) -> int:
        """With no rounding to pages."""
        return self._sequences * self._sequence_kv_bytes(self.context) + self._cache.step_bytes(self.context)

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
        space = max(0, self.kv_space_bytes - self._cache.step_bytes(self.context))
        return space * self.context // max(1, self._sequence_kv_bytes(self.context))

    @property
    def free_bytes(self) -> int:
        """Below zero, the shortfall: of the cache's space, or of a pool that holds only state."""
        return self._free_bytes(self.context)

    @property
    def fits(self) -> bool:
        return self.free_bytes >= 0

    @property
    def max_batch(self) -> int:
        """The most sequences of this length that the replica holds."""
        room, pool = self._room_bytes - self._cache.step_bytes(self.context), self._state_pool_bytes
        most = max(0, room - pool) // max(
            1, self._sequence_kv_bytes(self.context) + (0 if pool else self._cache.state_bytes)
        )
        return (min(most, pool // self._slot_bytes) if pool else most) * self.deployment.attention_groups

    @cached_property
    def max_context(self) -> int:
        """The longest that this batch's sequences can be. Where memory sets no limit, the model's own."""
        longest = bisect_left(range(1, MAX_SIZE + 1), True, key=lambda context: self._free_bytes(context) < 0)
        return longest if longest < MAX_SIZE else max(self.context, self.deployment.model.max_context)

    @cached_property
    def fixes(self) -> tuple[str, ...]:
        """Single changes that would each make it fit, cheapest first. Argument names are in backticks."""
        from tilecast.explain.fitting import fixes

        return tuple(fixes(self))

    @property
    def pool_bytes(self) -> int:
        """What the sequences of a running server share: the cache's space, and their state's."""
        return self._room_bytes - self._state_pool_bytes - self._cache.step_bytes(self.context)

    def sequence_bytes(self, context: int) -> int:
        """What one sequence takes of that."""
        return self._sequence_kv_bytes(context) + (0 if self._state_pool_bytes else self._cache.state_bytes)

    def fits_on(self, deployment: Deployment) -> bool:
        """A measured weight size is scaled as our own count is."""
        if measured := self.deployment.weight_bytes:
            scaled = measured * weights.weight_bytes(deployment) / weights.weight_bytes(self.deployment)
            deployment = replace(deployment, weight_bytes=round(scaled))
        return replace(self, deployment=deployment).fits

    @cached_property
    def _sequences(self) -> int:
        return ceil_div(self.batch, self.deployment.attention_groups)

    @cached_property
    def _room_bytes(self) -> int:
        return self.capacity_bytes - self.reserve_bytes - self._held_bytes

    @cached_property
    def _held_bytes(self) -> int:
        engine_bytes = self.vision_bytes + self.overhead_bytes + self.graph_bytes
        return self.weight_bytes + self.activation_bytes + engine_bytes

    @cached_property
    def _cache(self) -> Cache:
        return cache_of(self.deployment)

    def _sequence_kv_bytes(self, context: int) -> int:
        return self._cache.sequence_bytes(context) + (
            self.draft._sequence_kv_bytes(context) if self.draft else 0
        )

    def _free_bytes(self, context: int) -> int:
        """With these sequences at any length."""
        cache, sequences, pool = self._cache, self._sequences, self._state_pool_bytes
        room = self._room_bytes + cache.workspace_bytes(self.context) - cache.workspace_bytes(context)
        free = (
            room - self.state_bytes - sequences * self._sequence_kv_bytes(context) - cache.step_bytes(context)
        )
        short = sequences * self._slot_bytes - pool if pool else 0
        return min(free, -short) if short > 0 else free

    @cached_property
    def _state_pool_bytes(self) -> int:
        """Where the engine gives recurrent state a fixed share of the room."""
        ratio = self.deployment.memory_rules.state_pool * self.deployment.model.is_recurrent
        return round(max(0, self._room_bytes) * ratio / (1 + ratio))

    @property
    def _slot_bytes(self) -> int:
        return max(1, self.deployment.memory_rules.state_slots * self._cache.state_bytes)
