"""The fewest GPUs of one kind that serve the traffic inside the targets, and the rate at which they stop."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tilecast.grouping import grouped
from tilecast.model.llm.deployment import Deployment
from tilecast.readable import counted, duration
from tilecast.serving.fleet.screen import Lengths, Screen, Sketch
from tilecast.serving.fleet.trials import Trials
from tilecast.serving.simulation import Plan, Simulation
from tilecast.serving.simulation.plan import MAX_REPLICAS

MAX_RUNS = 12  # to find a first plan, with separate prefill and without; none is begun after so many
MAX_LOSSES = 4  # among its rivals of one kind
MAX_GROWTH = 4  # a plan is given up at this many times the workers that the closed form asks for
HOPELESS = 1.5  # nor is one simulated that it puts this far past a target with no load
MAX_LOAD = 1.25  # nor a rival for which it asks this many times the workers that would win
DOUBT = 1.3  # in a layout's load, for each time that it has lost
ELASTICITY = 0.7  # a first guess: the load on a worker goes as its tail latency to this power
TOLERANCE = 0.03  # of a large count of workers
RATE_STEP, MAX_RATE_STEPS = 1.04, 255
LOADS = (0.25, 0.5, 0.75, 1.0, 1.1, 1.25)  # of `max_rate`, on a curve


@dataclass(frozen=True)
class Fleet:
    """One GPU's plan for the traffic, or where none meets the targets, its nearest."""

    simulation: Simulation = field(repr=False)
    rate: float
    max_rate: float | None  # the highest that meets the targets; None if none does, or if all do
    meets_targets: bool
    limit: str  # what breaks first
    tried_both: bool  # with separate prefill and without
    trials: Trials = field(repr=False, compare=False)
    life_s: float = field(repr=False)

    @property
    def plan(self) -> Plan:
        return self.simulation.plan

    @property
    def set_up(self) -> str:
        plan = self.plan
        if plan.prefill:
            decoders = _workers(plan.replicas, "decode worker", plan.deployment)
            return f"{decoders} and {_workers(plan.prefill_replicas, 'prefill worker', plan.prefill)}"
        return f"{_workers(plan.replicas, 'replica', plan.deployment)}, chunk size {plan.chunk_size:,}"

    @property
    def prefill_verdict(self) -> str:
        if not self.tried_both or not self.meets_targets or self.plan.gpus == 1:
            return ""
        if self.plan.prefill:
            return "Separate prefill pays: no plan on as few GPUs was found without it."
        return "Separate prefill does not pay: no plan on fewer GPUs was found with it."

    def curve(self) -> dict[float, Simulation]:
        """By rate, from a light load to past the one at which it breaks."""
        top = self.max_rate or self.rate
        rates = {self.rate, *(load * top for load in LOADS if abs(load * top / self.rate - 1) > 0.03)}
        return {rate: self.trials.steady(self.plan, self.life_s, rate) for rate in sorted(rates)}


def _workers(count: int, noun: str, layout: Deployment) -> str:
    return f"{counted(count, noun)} of {counted(layout.gpus, 'GPU')}" + f" ({layout.layout})" * (
        layout.gpus > 1
    )


def size_fleet(
    base: Plan, layouts: Sequence[Deployment], trials: Trials, given: Mapping[str, Any]
) -> Fleet | None:
    """None if no layout holds the longest request. `given` may fix the workers."""
    lengths = Lengths.of(trials.traffic, trials.percentile)
    screen = Screen(
        base, lengths, trials.busiest.rate or trials.rate, trials.targets, trials.percentile, given
    )
    # These differ from their neighbours only in a dense MLP's split, and would crowd the few that are run.
    layouts = [one for one in layouts if not (one.dp_attention and one.tp < one.ep)] or layouts
    if not (sketches := screen.sketches(layouts)):
        return None
    free = [name for name in ("replicas", "prefill_replicas") if not given.get(name)]
    kinds = grouped(sketches, _is_split)  # the more promising first
    if found := next(filter(None, (_first(kind, free, trials) for kind in kinds.values())), None):
        rivals = grouped(screen.sketches(layouts, found.plan.gpus), _is_split)
        leaders = [found]
        for split, losses in (_is_split(found), MAX_LOSSES), (not _is_split(found), MAX_LOSSES - 1):
            leaders += _challengers(leaders[-1], rivals.get(split, []), free, trials, losses)
        best = _best_confirmed(leaders, free, trials)
    else:
        likeliest = (kind[0] for kind in kinds.values())
        best = min(likeliest, key=lambda one: trials.excess(trials.steady(one.plan, one.life_s, trials.rate)))
    meets = not trials.failure(best.plan, best.life_s, trials.rate)
    max_rate, broken = _breaking_point(best, meets, free, trials)
    return Fleet(
        trials.full(best.plan, best.life_s, trials.rate),
        trials.rate,
        max_rate,
        meets,
        _limit(broken, trials, with_figure=not meets),
        len(kinds) > 1,
        trials,
        best.life_s,
    )


def _is_split(sketch: Sketch) -> bool:
    return bool(sketch.plan.prefill)


def _is_snug(plan: Plan, free: Sequence[str]) -> bool:
    """Whether it has so many workers, in a number that was searched, that one hardly counts."""
    return TOLERANCE * sum(getattr(plan, name) for name in free) > 1


def _first(sketches: Sequence[Sketch], free: Sequence[str], trials: Trials) -> Sketch | None:
    """Of the likeliest plans, of which each layout may have two, the first that brief runs can size."""
    pairs = grouped(sketches, lambda one: one.plan.deployment).values()
    last_run = trials.count + MAX_RUNS
    for one in sorted((one for its in pairs for one in its[:2]), key=lambda one: one.promise):
        if trials.count >= last_run or one.excess > HOPELESS:
            break
        if plan := _fewest(one.plan, free, partial(trials.passes_briefly, one.life_s), _growth(trials)):
            return one._replace(plan=plan)
    return None


def _challengers(
    best: Sketch, rivals: Sequence[Sketch], free: Sequence[str], trials: Trials, most_losses: int
) -> Iterator[Sketch]:
    """The rivals that take the lead in turn. Each gets the most workers with which it would."""
    waiting = [one for one in rivals if one.excess <= HOPELESS and one._replace(plan=best.plan) != best]
    losses = Counter[tuple[int, ...]]()
    while losses.total() < most_losses:
        wins_ties = best.plan.prefill and not any(map(_is_split, rivals))  # by being simpler
        gpus = best.plan.gpus if wins_ties else math.floor((1 - TOLERANCE) * best.plan.gpus)
        fitted = {
            place: rival
            for place, one in enumerate(waiting)
            if (rival := one.within(gpus, free)) and rival.load <= MAX_LOAD
        }
        if not fitted:
            break
        place, rival = min(
            fitted.items(),
            key=lambda item: (item[1].excess, item[1].load * DOUBT ** losses[_shape(item[1].plan)]),
        )
        del waiting[place]
        if plan := _fewest(rival.plan, free, partial(trials.passes_briefly, rival.life_s), 1):
            yield (best := rival._replace(plan=plan))
        else:
            losses[_shape(rival.plan)] += 1


def _best_confirmed(leaders: list[Sketch], free: Sequence[str], trials: Trials) -> Sketch:
    """The last leader won only a brief run. If it must then grow, or fails, an earlier one may be better."""

    def gpus(one: Sketch) -> float:
        return math.inf if trials.failure(one.plan, one.life_s, trials.rate) else one.plan.gpus

    best = _confirmed(leaders.pop(), free, trials)
    while leaders and leaders[-1].plan.gpus < gpus(best):
        best = min(best, _confirmed(leaders.pop(), free, trials), key=gpus)
    return best


def _confirmed(best: Sketch, free: Sequence[str], trials: Trials) -> Sketch:
    """With the fewest workers that pass full runs. The second test is the dearer, so it starts close."""
    plan, life_s = best.plan, best.life_s
    if trials.is_long_trace:  # its first miss sets the next try
        miss = max([1, *trials.ratios(trials.steady(plan, life_s, trials.rate)).values()])
        counts: dict[str, Any] = {
            name: min(MAX_REPLICAS, round(getattr(plan, name) * min(2, miss**ELASTICITY))) for name in free
        }
        if miss > 1 and trials.passes(life_s, grown := replace(plan, **counts)):
            plan = grown

    def never_fails(plan: Plan) -> bool:
        return not trials.failure(plan, life_s, trials.rate)

    tests: list[Callable[[Plan], bool]] = [partial(trials.passes, life_s), never_fails]
    for passes in tests:
        if not (_is_snug(plan, free) and "trace" not in trials.given and passes(plan)):
            plan = _fewest(plan, free, passes, _growth(trials)) or plan
    return best._replace(plan=plan)


def _breaking_point(
    best: Sketch, meets: bool, free: Sequence[str], trials: Trials
) -> tuple[float | None, Simulation | None]:
    """The highest rate that passes, and a run that fails: just past that, or else at the rate asked for."""
    plan, life_s = best.plan, best.life_s
    step = RATE_STEP**2 if trials.is_long_trace else RATE_STEP

    def rate(steps: int) -> float:
        return trials.rate / step**steps

    guess = slowest = 0
    if meets:
        # A lone replica may be nearly idle. More would not be there unless needed, so their slack is less.
        spare = 0.8 * plan.gpus / best.gpus if plan.replicas == 1 or "replicas" not in free else 1
        slack = max(0.7, trials.excess(trials.steady(plan, life_s, trials.rate))) ** -ELASTICITY
        guess = -1 if _is_snug(plan, free) else -max(1, round(math.log(max(spare, slack), step)))
    elif best.excess <= 1 and "replicas" not in free:
        slowest = round(math.log(4 * MAX_GROWTH, step))
    steps = _least(lambda at: trials.passes(life_s, plan, rate(at)), guess, -MAX_RATE_STEPS, slowest, 2)
    if steps is not None:
        steps = _least(lambda at: not trials.failure(plan, life_s, rate(at)), steps, steps, slowest, 1)
    broken = trials.failure(plan, life_s, rate(steps - 1 if meets and steps is not None else 0))
    return rate(steps) if broken and steps is not None else None, broken


def _shape(plan: Plan) -> tuple[int, ...]:
    """Of the workers that prefill, which the closed form judges worst. Plans of one shape fare alike."""
    layout = plan.prefill or plan.deployment
    return layout.attention_tp, layout.stage_gpus, layout.pp


def _growth(trials: Trials) -> int:
    """The closed form does not see a trace's bursts."""
    return MAX_GROWTH**3 if "trace" in trials.given else MAX_GROWTH


def _fewest(plan: Plan, free: Sequence[str], passes: Callable[[Plan], bool], growth: int) -> Plan | None:
    """The plan with the fewest of each `free` kind of worker that passes, up to `growth` times its own."""
    names = [name for name in free if getattr(plan, name)]
    if not names:
        return plan if passes(plan) else None
    guess = {name: getattr(plan, name) for name in names}

    def having(counts: Mapping[str, Any]) -> Plan:
        return replace(plan, **counts)

    # Both kinds grow together until it passes. Then each gives up what it can spare.
    lead = max(guess.values())

    def scaled(count: int) -> Plan:
        return having({name: max(1, round(count * guess[name] / lead)) for name in names})

    most = min(MAX_REPLICAS, growth * lead)
    if not (count := _least(lambda count: passes(scaled(count)), lead, 1, most)):
        return None
    plan = scaled(count)
    for name in names if len(names) > 1 else ():
        own = getattr(plan, name)
        plan = having({name: _least(lambda count: passes(having({name: count})), own, 1, own)})  # noqa: B023
    return plan


def _least(
    passes: Callable[[int], bool], start: int, lowest: int, highest: int, stride: int = 0
) -> int | None:
    """The least that passes, by strides that double from `start` and then by bisection."""
    low, high, at = lowest - 1, highest + 1, start  # one that fails, and one that passes
    stride = stride or max(1, int(TOLERANCE * start / (1 + TOLERANCE)))  # so that one miss settles it
    while high - low > max(1, TOLERANCE * low):
        low, high = (low, at) if passes(at) else (at, high)
        if low < lowest:
            at = max(lowest, high - stride)
        else:
            at = min(highest, low + stride) if high > highest else (low + high) // 2
        stride *= 2
    return high if high <= highest else None


def _limit(broken: Simulation | None, trials: Trials, with_figure: bool) -> str:
    if not broken:
        return "no rate that was tried"
    name, ratio = max(trials.ratios(broken).items(), key=lambda item: item[1], default=("", 0))
    if ratio <= 1 or (with_figure and not broken.sustained):
        return "the rate, since requests pile up" if with_figure else "its throughput"
    figure = f", with {duration(1000 * broken.percentile(name.lower(), trials.percentile))}"
    return f"the p{trials.percentile:g} {name} target" + figure * with_figure
