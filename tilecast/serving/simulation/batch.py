"""A request on its way through a server, and a batch of them that decode together."""

import heapq
import math
from dataclasses import dataclass

from tilecast.serving.simulation.traffic import Request


@dataclass(eq=False, slots=True)
class Served:
    """Times are in seconds from the first arrival."""

    number: int
    request: Request
    arrival_s: float
    steps: int  # decode steps still to come, counted from when it joined its batch
    context: int  # its tokens at that time: the prompt, and any that it has generated
    replica: int = 0
    computed: int = 0  # of those, the ones in the cache
    cached_tokens: int = 0  # of its prompt, found in the prefix cache
    preemptions: int = 0
    decodes: bool = False  # it has joined a batch, so `steps` covers all its tokens to come
    own_bytes: float = 0.0
    ready_s: float = 0.0  # when it reached a scheduler, or the last step with a chunk of its prompt ended
    first_s: float = 0.0
    last_s: float = 0.0
    queue_s: float = 0.0  # of its TTFT, as the next two are. The rest is the host's
    gpu_s: float = 0.0
    transfer_s: float = 0.0

    @property
    def ttft_ms(self) -> float:
        return 1e3 * (self.first_s - self.arrival_s)

    @property
    def latency_s(self) -> float:
        return self.last_s - self.arrival_s

    @property
    def tpot_ms(self) -> float | None:
        later_tokens = self.request.output_len - 1
        return 1e3 * (self.last_s - self.first_s) / later_tokens if later_tokens else None

    @property
    def end_context(self) -> int:
        """Its last token is never fed back."""
        return self.request.input_len + self.request.output_len - 1


class Batch:
    """Decodes that step together. It keeps only sums, so a step takes the same time whatever their number."""

    def __init__(self) -> None:
        self.members: dict[Served, tuple[int, float, float]] = {}  # the step that it joined, and its growths
        self.joined: list[Served] = []  # since its last step
        self.byte_growth = 0.0  # in each step
        self.free_s = self.token_s = 0.0  # when its last step left the GPU, and when it reached the clients
        self._step = 0
        self._ends: list[tuple[int, int, Served]] = []
        # Sums of each member's context and its growth in a step, and of their squares and product.
        self._tokens = self._growth = self._tokens2 = self._growth2 = self._product = 0.0

    def add(self, one: Served, end_bytes: float) -> None:
        growth = (one.end_context + 1 - one.context) / one.steps
        self.members[one] = self._step, growth, (byte_growth := (end_bytes - one.own_bytes) / one.steps)
        self._count(1, one.context, growth, byte_growth)
        self.joined.append(one)
        heapq.heappush(self._ends, (self._step + one.steps, one.number, one))

    def remove(self, one: Served) -> None:
        """Bring its own figures up to date."""
        joined, growth, byte_growth = self.members.pop(one)
        steps = self._step - joined
        self._count(-1, one.context + steps * growth, growth, byte_growth)
        one.steps, one.context = one.steps - steps, one.context + round(steps * growth)
        one.own_bytes += steps * byte_growth
        if one.steps:
            self._ends = [end for end in self._ends if end[2] is not one]
            heapq.heapify(self._ends)
            self.joined = [other for other in self.joined if other is not one]

    @property
    def context(self) -> float:
        """The mean."""
        return self._tokens / len(self.members)

    @property
    def spread(self) -> float:
        """The contexts' standard deviation over their mean."""
        return math.sqrt(max(0.0, self._tokens2 * len(self.members) / self._tokens**2 - 1))

    @property
    def steps_to_an_end(self) -> int:
        return self._ends[0][0] - self._step

    def advance(self, steps: int) -> list[Served]:
        """Returns those that have had their last step."""
        self._step += steps
        self._tokens += steps * self._growth
        self._tokens2 += steps * (2 * self._product + steps * self._growth2)
        self._product += steps * self._growth2
        ended = []
        while self._ends and self._ends[0][0] <= self._step:
            ended.append(heapq.heappop(self._ends)[2])
            self.remove(ended[-1])
        return ended

    def _count(self, sign: int, tokens: float, growth: float, byte_growth: float) -> None:
        self._tokens += sign * tokens
        self._growth += sign * growth
        self._tokens2 += sign * tokens**2
        self._growth2 += sign * growth**2
        self._product += sign * tokens * growth
        self.byte_growth += sign * byte_growth
