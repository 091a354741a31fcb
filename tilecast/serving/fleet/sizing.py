"""The fewest GPUs of one kind that serve the traffic inside the targets, and the rate at which they stop."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tilecast.grouping import grouped
from tilecast.model.launch import ceil_div
from tilecast.model.llm.deployment import Deployment
from tilecast.readable import counted, duration
from tilecast.serving.fleet.screen import Lengths, Screen, Sketch
from tilecast.serving.fleet.trials import Trials
from tilecast.serving.simulation import Plan, Simulation
from tilecast.serving.simulation.plan import MAX_REPLICAS

MAX_PLANS, MAX_RUNS = 8, 6  # with separate prefill and without; no plan is begun after so many runs
MAX_GROWTH = 4  # a plan is given up at this many times the workers that the closed form asks for
HOPELESS = 1.5  # nor is one simulated for which it asks this many times the best fleet's GPUs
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
            decoders, prefillers = (
                counted(plan.replicas, "decode worker"),
                counted(plan.prefill_replicas, "prefill worker"),
            )
            return f"{decoders} at {plan.deployment.layout} and {prefillers} at {plan.prefill.layout}"
        return (
            f"{counted(plan.replicas, 'replica')} at {plan.deployment.layout}, chunk size {plan.chunk_size:,}"
        )

    @property
    def prefill_verdict(self) -> str:
        if not self.tried_both or not self.meets_targets:
            return ""
        if self.plan.prefill:
            return "Separate prefill pays: no plan tried without it met the targets on as few GPUs."
        return "Separate prefill does not pay: no plan tried with it met the targets on fewer GPUs."

    def curve(self) -> dict[float, Simulation]:
        """By rate, from a light load to past the one at which it breaks."""
        top = self.max_rate or self.rate
        rates = {self.rate, *(load * top for load in LOADS if abs(load * top / self.rate - 1) > 0.01)}
        return {rate: self.trials.steady(self.plan, self.life_s, rate) for rate in sorted(rates)}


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
    together, apart = (
        [one for one in sketches if bool(one.plan.prefill) == split] for split in (False, True)
    )
    # The more promising kind goes first, and the other has only to beat it. A tie goes to the simpler one.
    found: Sketch | None = None
    for kind in sorted(filter(None, (together, apart)), key=lambda kind: kind[0].promise):
        found = _best(kind, free, trials, found.plan.gpus - (kind is apart) if found else math.inf) or found
    best = found or sketches[0]
    life_s = best.life_s
    plan = best.plan
    for passes in partial(trials.passes, life_s), lambda plan: not trials.failure(plan, life_s, trials.rate):
        plan = (
            found and _fewest(plan, free, passes, _growth(trials))
        ) or plan  # the second test is the dearer, so it starts close

    step = RATE_STEP if trials.busiest is trials.traffic else RATE_STEP**2  # a long trace is slow to run

    def failure(steps: int) -> Simulation | None:
        return trials.failure(plan, life_s, trials.rate / step**steps)

    meets = not failure(0)
    # A lone replica may be nearly idle. More would not be there unless needed, so their slack is less.
    spare = 0.8 * plan.gpus / best.gpus if plan.replicas == 1 or "replicas" not in free else 1
    slack = max(0.7, trials.excess(trials.steady(plan, life_s, trials.rate))) ** -0.7
    guess = -max(1, round(math.log(max(spare, slack), step))) if meets else 0
    slowest = (
        0 if meets else round(math.log(4 * MAX_GROWTH, step)) * (best.excess <= 1 and "replicas" not in free)
    )
    steps = _least(
        lambda steps: trials.passes(life_s, plan, trials.rate / step**steps),
        guess,
        -MAX_RATE_STEPS,
        slowest,
        2,
    )
    if steps is not None:
        steps = _least(lambda steps: not failure(steps), steps, steps, slowest, 1)
    broken = failure(steps - 1 if meets and steps is not None else 0)
    return Fleet(
        trials.full(plan, life_s, trials.rate),
        trials.rate,
        trials.rate / step**steps if broken and steps is not None else None,
        meets,
        _limit(broken, trials, with_figure=not meets),
        bool(together and apart),
        trials,
        life_s,
    )


def _best(sketches: Sequence[Sketch], free: Sequence[str], trials: Trials, most_gpus: float) -> Sketch | None:
    """By brief runs of the likeliest plans, of which each layout may have two."""
    pairs = grouped(sketches, lambda one: one.plan.deployment).values()
    likeliest = sorted((one for its in pairs for one in its[:2]), key=lambda one: one.promise)
    best, last_run = None, trials.count + (MAX_RUNS if most_gpus == math.inf else MAX_RUNS // 2)
    for one in likeliest[:MAX_PLANS]:
        if trials.count >= last_run + MAX_RUNS * (most_gpus == math.inf):
            break
        if one.excess <= HOPELESS and one.gpus <= HOPELESS * most_gpus:
            passes = partial(trials.passes_briefly, one.life_s)
            if plan := _fewest(one.plan, free, passes, _growth(trials), most_gpus):
                best, most_gpus = one._replace(plan=plan), plan.gpus - 1
    return best


def _growth(trials: Trials) -> int:
    """The closed form does not see a trace's bursts."""
    return MAX_GROWTH**3 if "trace" in trials.given else MAX_GROWTH


def _fewest(
    plan: Plan, free: Sequence[str], passes: Callable[[Plan], bool], growth: int, most_gpus: float = math.inf
) -> Plan | None:
    """The plan with the fewest of each `free` kind of worker that passes, if that is within `most_gpus`."""
    names = [name for name in free if getattr(plan, name)]
    if not names:
        return plan if plan.gpus <= most_gpus and passes(plan) else None
    guess = {name: getattr(plan, name) for name in names}

    def having(counts: Mapping[str, Any]) -> Plan:
        return replace(plan, **counts)

    # Both kinds grow together until it passes. Then each gives up what it can spare.
    lead = max(guess.values())

    def scaled(count: int) -> Plan:
        return having({name: ceil_div(count * guess[name], lead) for name in names})

    allowed = [
        count for count in range(1, min(MAX_REPLICAS, growth * lead) + 1) if scaled(count).gpus <= most_gpus
    ]
    if not allowed:
        return None
    # With a fleet to beat, one run at the most that would beat it settles most plans.
    start = allowed[-1] if most_gpus <= HOPELESS * plan.gpus else min(lead, allowed[-1])
    if not (count := _least(lambda count: passes(scaled(count)), start, 1, allowed[-1], 1 + start // 24)):
        return None
    plan = scaled(count)
    for name in names if len(names) > 1 else ():
        own = getattr(plan, name)
        plan = having({name: _least(lambda count: passes(having({name: count})), own, 1, own, 1 + own // 24)})  # noqa: B023
    return plan


def _least(passes: Callable[[int], bool], start: int, lowest: int, highest: int, stride: int) -> int | None:
    """The least that passes, by strides that double from `start` and then by bisection."""
    low, high, at = lowest - 1, highest + 1, start  # one that fails, and one that passes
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
