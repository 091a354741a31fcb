"""Rank each GPU's best set-up, and say why and how sure the ranking is."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import ceil_div
from tilecast.model.llm.description import Model
from tilecast.model.resources import RESOURCES
from tilecast.model.result import Result
from tilecast.readable import counted, digits, dollars, duration, size
from tilecast.serving.confidence import SURE, chance, spread_of, win_probabilities
from tilecast.serving.fleet.launch import launch_command
from tilecast.serving.fleet.sizing import Fleet
from tilecast.serving.fleet.trials import Trials
from tilecast.serving.generation import Generation
from tilecast.serving.search import Targets, best_of, smallest_fit
from tilecast.serving.simulation import Plan


@dataclass(frozen=True)
class Choice:
    """One GPU's best set-up, or where none meets the targets, its nearest."""

    best: Generation
    meets_targets: bool
    limit: str  # what stops a larger batch, or what it misses
    candidates: tuple[Generation, ...] = field(repr=False)  # every set-up tried that fits
    break_even_price: float | None = None  # of this GPU, at which the winner changes
    win_probability: float = 0.0
    fleet: Fleet | None = None  # for traffic

    @property
    def gpu(self) -> Gpu:
        return self.best.deployment.gpu

    @property
    def set_up(self) -> str:
        return (
            self.fleet.set_up if self.fleet else f"{self.best.deployment.layout} at batch {self.best.batch:,}"
        )

    @property
    def gpus_needed(self) -> int | None:
        """For the whole load, or of one replica if none was given. What does not fit has no figures."""
        return self.fleet.plan.gpus if self.fleet else self.best.gpus_needed if self.best.fits else None

    @property
    def cost_per_hour(self) -> float | None:
        return self.best.price and self.gpus_needed and self.best.price * self.gpus_needed

    @property
    def cost_per_mtok(self) -> float | None:
        if self.fleet and self.cost_per_request:
            return 1e6 * self.cost_per_request / self.best.output_len
        return self.best.cost_per_mtok if self.best.fits else None

    @property
    def cost_per_request(self) -> float | None:
        return self.cost_per_hour / (3600 * self.fleet.rate) if self.fleet and self.cost_per_hour else None

    @property
    def max_rate(self) -> float | None:
        return self.fleet.max_rate if self.fleet else None

    @property
    def launch_command(self) -> str | None:
        if self.fleet:
            return launch_command(self.fleet.plan, self.fleet.simulation.traffic.longest)
        run = self.best
        seqs, draft_len = (
            ceil_div(run.batch, run.deployment.attention_groups),
            run.speculation and run.speculation.draft_len,
        )
        chunk_size = max(run.chunk_size or run.input_len, seqs * (1 + (draft_len or 0)))
        plan = Plan(run.deployment, chunk_size, seqs, draft=run.requests.draft, draft_len=draft_len or 0)
        return launch_command(plan, run.requests.context) if run.fits else None

    @property
    def reason(self) -> str:
        holds = f"It holds up to {digits(self.max_rate)} requests/s" if self.max_rate else ""
        if not self.meets_targets:
            return f"The nearest, {self.set_up}, misses {self.limit}." + f" {holds}." * bool(holds)
        if self.fleet:
            breaks = f"{holds}, limited by {self.limit}." * bool(holds)
            return " ".join(filter(None, [f"{self.set_up}.", breaks, self.fleet.prefill_verdict]))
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
    max_itl_ms: float | None = None
    trials: Trials | None = None  # the traffic, if fleets were sized for some

    def __repr__(self) -> str:
        return f"<Comparison for {self.model.name}: {self.verdict}>"

    @property
    def by_cost(self) -> bool:
        """Whether the ranking is by cost, as it is once every GPU has a price."""
        return all(choice.best.price for choice in self.choices)

    @property
    def winner(self) -> Choice | None:
        return self.choices[0] if self.choices[0].meets_targets else None

    @property
    def too_close(self) -> bool:
        """Whether the winner's 80% range overlaps that of any rival."""
        return any(overlaps(self, choice) for choice in self.choices[1:])

    @property
    def verdict(self) -> str:
        first, *others = self.choices
        best, name = first.best, first.gpu.label
        if not first.meets_targets:
            lacking = "meets the targets" if best.fits else "fits"
            return f"No set-up {lacking}. The nearest is {name}, {first.set_up}, which misses {first.limit}."
        if is_sized(first):
            bill = f" for {dollars(first.cost_per_hour or 0)} per hour" * self.by_cost
            figure = counted(first.gpus_needed or 0, "GPU") + bill
        elif self.by_cost:
            figure = f"{dollars(first.cost_per_mtok or 0)} per million output tokens"
        else:
            figure = f"{digits(best.tokens_per_s_per_gpu)} tokens/s per GPU"
        lead = f"{figure}, with {first.set_up}."
        if not others:
            return f"{name} is best at {lead}"
        if not others[0].meets_targets:
            return f"Only {name} meets the targets: {lead}"
        rival, ratio = others[0].gpu.label, _merit(first, self.by_cost) / _merit(others[0], self.by_cost)
        if is_sized(first):
            margin = f"{rival} {'costs' if self.by_cost else 'needs'} {ratio:.2f}x as "
            margin += "much" if self.by_cost else "many"
        else:
            margin = f"That is {ratio:.2f}x {rival}'s throughput per {'dollar' if self.by_cost else 'GPU'}"
        odds = f"{name} is {chance(first.win_probability)} likely to be the best"
        if first.win_probability < SURE:
            return f"{name} leads: {lead} {margin}, but {odds}, so it is too close to call."
        return f"{name} wins: {lead} {margin}, and {odds}."


def targets_of(comparison: Comparison) -> Targets:
    return Targets(*(getattr(comparison, name) for name in Targets._fields))


def is_sized(choice: Choice) -> bool:
    """Whether the load is fixed, so that the bill ranks the GPUs."""
    return bool(choice.best.users or choice.fleet)


def worth(choice: Choice) -> float:
    """What one GPU gives: its share of a fixed load, or else its throughput."""
    return 1 / (choice.gpus_needed or 1) if is_sized(choice) else choice.best.tokens_per_s_per_gpu


def headroom(choice: Choice) -> float:
    """Which settles a tie."""
    return choice.max_rate or choice.best.tokens_per_s_per_gpu


def overlaps(comparison: Comparison, rival: Choice) -> bool:
    """Whether its 80% range reaches the winner's."""
    first, by_cost = comparison.choices[0], comparison.by_cost
    worst = _merit(first, by_cost) / first.best.high
    return rival.meets_targets and worst < _merit(rival, by_cost) / rival.best.low


def choose(runs: Sequence[Generation], targets: Targets, batch_is_fixed: bool) -> Choice:
    candidates = tuple(run for run in runs if run.fits)
    if not (best := best_of(runs, targets)):
        nearest = min(runs, key=targets.excess)
        missed = _missed(nearest, targets) if nearest.fits else _short(nearest)
        return Choice(nearest, False, missed, candidates)
    limit = "the batch given" if batch_is_fixed else _limit(best, runs, targets)
    return Choice(best, True, limit, candidates)


def rank(model: Model, choices: Sequence[Choice], targets: Targets) -> Comparison:
    by_cost = all(choice.best.price for choice in choices)
    passing = [choice for choice in choices if choice.meets_targets]
    passing.sort(key=lambda choice: (-_merit(choice, by_cost), -headroom(choice)))
    missing = [choice for choice in choices if not choice.meets_targets]
    missing.sort(key=lambda choice: (max(0, -choice.best.memory.free_bytes), _excess(choice, targets)))
    merits = [_merit(choice, by_cost) for choice in passing]
    for place, odds in enumerate(win_probabilities(merits, [spread_of(one.gpu) for one in passing])):
        # The winner's rival is the runner-up, and everyone else's is the winner.
        price = worth(passing[place]) / merits[place == 0] if by_cost and len(passing) > 1 else None
        passing[place] = replace(passing[place], break_even_price=price, win_probability=odds)
    return Comparison(model, (*passing, *missing), **targets._asdict())


def _excess(choice: Choice, targets: Targets) -> float:
    return (
        choice.fleet.trials.excess(choice.fleet.simulation) if choice.fleet else targets.excess(choice.best)
    )


def _merit(choice: Choice, by_cost: bool) -> float:
    return worth(choice) / (choice.best.price if by_cost and choice.best.price else 1)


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
    name, ratio = max(targets.ratios(run).items(), key=lambda item: item[1])
    return f"the {name} target" + f", with {duration(1000 * ratio * targets.limits_ms[name])}" * with_figure


def _short(run: Generation) -> str:
    layout = smallest_fit(run)
    remedy = f"; it would fit on {counted(layout.gpus, 'GPU')}, as {layout.layout}" if layout else ""
    return f"the memory that it needs, by {size(-run.memory.free_bytes)} per GPU{remedy}"
