"""Speculative decoding: a cheap draft proposes tokens, and one step of the model verifies them all."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from tilecast.model.llm.host import Host
from tilecast.model.llm.step import Step
from tilecast.model.resources import Bound

LONGEST_DRAFT = 16  # that the search for the best length tries
RATE_STEPS = 1000


def tokens_per_step(acceptance: float, draft_len: int) -> float:
    """The accepted drafts and the model's own token, if each draft is accepted independently."""
    return draft_len + 1.0 if acceptance == 1 else (1 - acceptance ** (draft_len + 1)) / (1 - acceptance)


@dataclass(frozen=True)
class Speculation:
    """One round of drafting and verifying at the mean context, beside a plain decode step."""

    draft: str
    draft_len: int
    acceptance: float
    draft_token_ms: float  # to draft one token of every sequence
    overhead_ms: float  # the caller's own, paid once a round or a plain step
    _verify: Callable[[int], Step] = field(repr=False, compare=False)  # by the number of drafted tokens
    _hosts: tuple[Host, Host] = field(repr=False, compare=False)  # of a plain step, and of a round

    @property
    def tokens_per_step(self) -> float:
        return tokens_per_step(self.acceptance, self.draft_len)

    @property
    def draft_ms(self) -> float:
        """What drafting adds to a round, with any wait for the host."""
        return max(0.0, self._round_ms(self.draft_len) - self.verify_ms)

    @property
    def verify_ms(self) -> float:
        return self._step_ms(self.draft_len)

    @property
    def verify_bound(self) -> Bound:
        return self._verify(self.draft_len).bound

    @property
    def plain_ms(self) -> float:
        return self._step_ms(0)

    @property
    def speedup(self) -> float:
        return self._speedup(self.acceptance, self.draft_len)

    @cached_property
    def best_draft_len(self) -> int:
        return max(range(1, LONGEST_DRAFT + 1), key=lambda length: self._speedup(self.acceptance, length))

    @cached_property
    def break_even_acceptance(self) -> float | None:
        """The least acceptance at which this draft length pays. None if it never does."""
        rates = [step / RATE_STEPS for step in range(RATE_STEPS + 1)]
        first = bisect_left(rates, 1.0, key=lambda rate: self._speedup(rate, self.draft_len))
        return rates[first] if first < len(rates) else None

    def _step_ms(self, draft_len: int) -> float:
        return self._hosts[0].paced_us(self._verify(draft_len)) / 1000 + self.overhead_ms

    def _round_ms(self, draft_len: int) -> float:
        drafting_us = 1000 * draft_len * self.draft_token_ms
        return (
            self._hosts[1].paced_us(self._verify(draft_len), draft_len, drafting_us) / 1000 + self.overhead_ms
        )

    def _speedup(self, acceptance: float, draft_len: int) -> float:
        return tokens_per_step(acceptance, draft_len) * self.plain_ms / self._round_ms(draft_len)
