"""A request on its way through a server, and a batch of them that decode together."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from tilecast.model.llm.operations import Part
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

    def __init__(self, window: int) -> None:
        self.members: dict[
            Served, tuple[int, float, float, bool]
        ] = {}  # step joined, growths, past the window
        self.joined: list[Served] = []  # since its last step
        self.byte_growth = 0.0  # in each step
        self.free_s = self.token_s = 0.0  # when its last step left the GPU, and when it reached the clients
        self._window, self._step = window, 0
        self._ends: list[tuple[int, int, Served]] = []
        self._sums = [0, 0.0, 0.0], [0, 0.0, 0.0]  # sequences, tokens and growth: within the window, and past

    def add(self, one: Served, end_bytes: float) -> None:
        token_growth = (one.end_context + 1 - one.context) / one.steps
        byte_growth = (end_bytes - one.own_bytes) / one.steps
        past = 0 < self._window < (one.context + one.end_context) / 2
        self.members[one] = self._step, token_growth, byte_growth, past
        self._count(past, 1, one.context, token_growth, byte_growth)
        self.joined.append(one)
        heapq.heappush(self._ends, (self._step + one.steps, one.number, one))

    def remove(self, one: Served) -> None:
        """Bring its own figures up to date."""
        joined, token_growth, byte_growth, past = self.members.pop(one)
        steps = self._step - joined
        self._count(past, -1, -one.context - steps * token_growth, -token_growth, -byte_growth)
        one.steps, one.context = one.steps - steps, one.context + round(steps * token_growth)
        one.own_bytes += steps * byte_growth
        if one.steps:
            self._ends = [end for end in self._ends if end[2] is not one]
            heapq.heapify(self._ends)
            self.joined = [other for other in self.joined if other is not one]

    def parts(self, q_len: int) -> list[Part]:
        return [
            Part("decode", int(count), q_len, round(tokens / count) + q_len - 1)
            for count, tokens, _ in self._sums
            if count
        ]

    @property
    def steps_to_an_end(self) -> int:
        return self._ends[0][0] - self._step

    def advance(self, steps: int) -> list[Served]:
        """Returns those that have had their last step."""
        self._step += steps
        for sums in self._sums:
            sums[1] += steps * sums[2]
        return [*self._ended()]

    def _ended(self) -> Iterator[Served]:
        while self._ends and self._ends[0][0] <= self._step:
            self.remove(one := heapq.heappop(self._ends)[2])
            yield one

    def _count(self, past: bool, count: int, tokens: float, token_growth: float, byte_growth: float) -> None:
        sums = self._sums[past]
        sums[:] = sums[0] + count, sums[1] + tokens, sums[2] + token_growth
        self.byte_growth += byte_growth
