"""Rank each GPU's best set-up, and say why and how sure the ranking is."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilecast.hw_profiles import Gpu
from tilecast.model.llm.description import Model
from tilecast.model.resources import RESOURCES
from tilecast.model.result import Result
from tilecast.readable import digits, dollars, duration, size
from tilecast.serving.generation import Generation
from tilecast.serving.search import Targets


@dataclass(frozen=True)
class Choice:
    """One GPU's best set-up, or where none meets the targets, its nearest."""

    best: Generation
    meets_targets: bool
    limit: str  # what stops a larger batch, or what it misses
    candidates: tuple[Generation, ...] = field(repr=False)  # every set-up tried that fits
    break_even_price: float | None = None  # of this GPU, at which the winner changes

    @property
    def gpu(self) -> Gpu:
        return self.best.deployment.gpu

    @property
    def set_up(self) -> str:
        return f"{self.best.deployment.layout} at batch {self.best.batch:,}"

    @property
    def reason(self) -> str:
        if not self.meets_targets:
            return f"The nearest, {self.set_up}, misses {self.limit}."
        return (
            f"{self.set_up}, limited by {self.limit}. Prefill takes {self.best.prefill_share:.0%} of the "
            f"time, and decode is bound by {RESOURCES[self.best.decode.bound]}."
        )


@dataclass(frozen=True)
class Comparison(Result):
    """The GPUs, best first. Those that miss the targets come last, nearest first."""

    model: Model
    choices: tuple[Choice, ...]
    max_ttft_ms: float | None
    max_tpot_ms: float | None
    users: int | None

    def __repr__(self) -> str:
        return f"<Comparison for {self.model.name}: {self.verdict}>"

    @property
    def by_cost(self) -> bool:
        """Whether the ranking is by cost, as it is once every GPU has a price, or by throughput per GPU."""
        return _all_priced(self.choices)

    @property
    def winner(self) -> Choice | None:
        return self.choices[0] if self.choices[0].meets_targets else None

    @property
    def too_close(self) -> bool:
        """Whether the 80% ranges of the first two overlap."""
        if len(finalists := [choice.best for choice in self.choices if choice.meets_targets]) < 2:
            return False
        first, second = finalists[:2]
        return _merit(first, self.by_cost) / first.high < _merit(second, self.by_cost) / second.low

    @property
    def verdict(self) -> str:
        first, *others = self.choices
        best, name = first.best, first.gpu.label
        if not first.meets_targets:
            lacking = "meets the targets" if best.fits else "fits"
            return f"No set-up {lacking}. The nearest is {name}, {first.set_up}, which misses {first.limit}."
        figure = f"{digits(best.tokens_per_s_per_gpu)} tokens/s per GPU"
        if self.by_cost:
            figure = f"{dollars(best.cost_per_mtok or 0)} per million output tokens"
        lead = f"{figure}, with {first.set_up}."
        if not others:
            return f"{name} is best at {lead}"
        if not others[0].meets_targets:
            return f"Only {name} meets the targets: {lead}"
        ratio = _merit(best, self.by_cost) / _merit(others[0].best, self.by_cost)
        margin = f"{ratio:.2f}x {others[0].gpu.label}'s throughput per {'dollar' if self.by_cost else 'GPU'}"
        doubt = ", but their error ranges overlap, so it is too close to call" if self.too_close else ""
        return f"{name} {'leads' if self.too_close else 'wins'}: {lead} That is {margin}{doubt}."


def choose(runs: Sequence[Generation], targets: Targets, batch_is_fixed: bool) -> Choice:
    """The most throughput per GPU inside the targets. With `users`, idle places count against it."""
    candidates = tuple(run for run in runs if run.fits)
    if not (passing := [run for run in runs if targets.met_by(run)]):
        nearest = min(runs, key=targets.excess)
        missed = _missed(nearest, targets) if nearest.fits else _short(nearest)
        return Choice(nearest, False, missed, candidates)
    best = max(passing, key=lambda run: _delivered(run) * run.tokens_per_s_per_gpu)
    limit = "the batch given" if batch_is_fixed else _limit(best, runs, targets)
    return Choice(best, True, limit, candidates)


def rank(model: Model, choices: Sequence[Choice], targets: Targets) -> Comparison:
    by_cost = _all_priced(choices)
    passing = sorted((c for c in choices if c.meets_targets), key=lambda c: -_merit(c.best, by_cost))
    missing = [choice for choice in choices if not choice.meets_targets]
    missing.sort(key=lambda choice: (max(0, -choice.best.memory.free_bytes), targets.excess(choice.best)))
    if by_cost and len(passing) > 1:
        # The winner's rival is the runner-up, and everyone else's is the winner.
        rivals = [passing[1].best] + [passing[0].best] * (len(passing) - 1)
        passing = [
            replace(choice, break_even_price=choice.best.tokens_per_s_per_gpu / _merit(rival, by_cost))
            for choice, rival in zip(passing, rivals, strict=True)
        ]
    return Comparison(model, (*passing, *missing), *targets)


def _all_priced(choices: Sequence[Choice]) -> bool:
    return all(choice.best.price for choice in choices)


def _merit(run: Generation, by_cost: bool) -> float:
    return run.tokens_per_s_per_gpu / (run.price if by_cost and run.price else 1)


def _delivered(run: Generation) -> float:
    """The share of the replicas' places that the users fill."""
    return run.users * run.deployment.gpus / (run.batch * run.gpus_needed) if run.users else 1.0


def _limit(best: Generation, runs: Sequence[Generation], targets: Targets) -> str:
    larger = [run for run in runs if run.deployment is best.deployment and run.batch > best.batch]
    if not larger:
        if best.batch == best.memory.max_batch:
            return "memory"
        if best.batch == targets.users:
            return "the number of users"
        return f"a step's budget of {best.deployment.budget.max_seqs:,} sequences"
    if missing := [run for run in larger if not targets.met_by(run)]:
        return _missed(missing[0], targets, with_figure=False)
    if targets.users and larger[-1].batch == best.memory.max_batch:
        return "memory"
    return "the number of users" if targets.users else "its peak of throughput"


def _missed(run: Generation, targets: Targets, with_figure: bool = True) -> str:
    ttft_is_worse = targets._replace(max_tpot_ms=None).excess(run) == targets.excess(run)
    name, time_ms = ("TTFT", run.ttft_ms) if ttft_is_worse else ("TPOT", run.tpot_ms)
    return f"the {name} target" + (f", with {duration(1000 * time_ms)}" if with_figure else "")


def _short(run: Generation) -> str:
    return f"the memory that it needs, by {size(-run.memory.free_bytes)} per GPU"
