"""A worker's paged cache: what requests hold, and the idle blocks that a later prompt may find again."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from functools import cache

from tilecast.model.launch import round_up
from tilecast.model.llm.footprint import Memory
from tilecast.serving.simulation.traffic import Request


class Pages:
    """In bytes of one GPU."""

    def __init__(self, memory: Memory, capacity: int, page_size: int) -> None:
        """`memory` is that of the longest request."""
        self.capacity = capacity
        self.held = 0.0
        self._page_size, self._sequence_bytes = page_size, cache(memory.sequence_bytes)
        self._token_bytes = memory.kv_bytes_per_token
        self._reuses = not memory.deployment.model.is_recurrent  # a state cannot be cut at a prefix
        self._tokens: dict[Hashable, int] = {}  # of every block that is cached
        self._users = Counter[Hashable]()
        self._idle: OrderedDict[Hashable, None] = OrderedDict()  # the least recently used first
        self._idle_tokens = 0
        self._shared_tokens = 0  # of the blocks that several requests hold
        self._reread_tokens = 0  # the same, once for each holder after the first
        gpu, model = memory.deployment.gpu, memory.deployment.model
        self._l2_tokens = gpu.l2_capacity * model.layers / (self._token_bytes or 1)  # of one layer

    @property
    def free(self) -> float:
        return self.capacity - self.held

    def l2_tokens(self, batches: int) -> float:
        """Of the keys that one of so many batches reads, those that L2 still holds from another request."""
        if not self._shared_tokens:
            return 0.0
        again = (self._reread_tokens + self._shared_tokens) / batches - self._shared_tokens
        return max(0.0, again) * min(1.0, self._l2_tokens / self._shared_tokens)

    def own_bytes(self, request: Request, context: int) -> float:
        """What a request holds at this length, beside the blocks that it may share."""
        shared = sum([tokens for _, tokens in self._blocks(request)])
        return self._sequence_bytes(round_up(context, self._page_size)) - shared * self._token_bytes

    def admit(self, key: Hashable, request: Request, context: int, room: float) -> int | None:
        """Hold a request's blocks, and return how many tokens were cached. None if they exceed `room`."""
        blocks, own = self._blocks(request), self.own_bytes(request, context)
        new = sum([max(0, n - self._tokens[name]) if name in self._users else n for name, n in blocks])
        if own + new * self._token_bytes > room:
            return None
        self._evict()
        found, whole = 0, True
        for name, tokens in blocks:
            cached = self._tokens.get(name, 0)
            self._count_sharing(name, -1)
            found, whole = found + whole * min(cached, tokens), whole and cached >= tokens
            self._tokens[name] = max(cached, tokens) if name in self._users else max(self._wake(name), tokens)
            self.held += self._token_bytes * (self._tokens[name] - cached * (name in self._users))
            self._users[name] += 1
            self._count_sharing(name, 1)
        found += whole * self._wake(key)  # what is left of its own blocks, if it was preempted
        self.held += own
        self._evict()
        return min(found, context - 1) // self._page_size * self._page_size  # the last token gives the logits

    def release(self, key: Hashable, request: Request, own_bytes: float, context: int) -> None:
        """Its blocks stay cached until their room is needed, and the last of them go first."""
        blocks = self._blocks(request)
        self._evict()
        self.held -= own_bytes
        if self._reuses:
            self._rest(key, max(0, context - sum([tokens for _, tokens in blocks])))
        for name, _ in reversed(blocks):
            self._count_sharing(name, -1)
            self._users[name] -= 1
            self._count_sharing(name, 1)
            if not self._users[name]:
                del self._users[name]
                self.held -= self._token_bytes * self._tokens[name]
                self._rest(name, self._tokens[name])

    def _count_sharing(self, name: Hashable, sign: int) -> None:
        if (users := self._users[name]) > 1:
            self._shared_tokens += sign * self._tokens[name]
            self._reread_tokens += sign * self._tokens[name] * (users - 1)

    def _evict(self) -> None:
        """Drop the idle blocks whose room the running requests have since taken."""
        excess = self._idle_tokens - int(max(0, self.free) / (self._token_bytes or 1))
        while excess > 0:
            name = next(iter(self._idle))
            lost = min(excess, self._tokens[name])
            excess, self._idle_tokens = excess - lost, self._idle_tokens - lost
            self._tokens[name] -= lost
            if not self._tokens[name]:
                self._wake(name)

    def _blocks(self, request: Request) -> list[tuple[Hashable, int]]:
        blocks, left = [], request.input_len
        for name, tokens in request.prefix if self._reuses else ():
            blocks.append((name, min(tokens, left)))
            left -= min(tokens, left)
        return blocks

    def _rest(self, name: Hashable, tokens: int) -> None:
        self._tokens[name], self._idle[name] = tokens, None
        self._idle_tokens += tokens

    def _wake(self, name: Hashable) -> int:
        """Take a block off the idle list, and return its tokens."""
        self._idle.pop(name, None)
        tokens = self._tokens.pop(name, 0)
        self._idle_tokens -= tokens
        return tokens
