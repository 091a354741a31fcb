"""Fit an engine's host costs to its owner's benchmarks, and write them into an engine file."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import tomlkit

from tilecast.files import read_text, write_text
from tilecast.hw_profiles import Engine, Gpu
from tilecast.hw_profiles.constants import HostCosts
from tilecast.hw_profiles.engine import ENGINE_FOLDER, ENGINES
from tilecast.tables.replay import Replay
from tilecast.validate.fit.constants import Constant

# A benchmark cannot tell apart the costs of one group, so they scale together.
GROUPS = (
    ("step_us",),
    ("piecewise_layer_us", "eager_step_us", "eager_launch_us", "eager_experts_us", "draft_us"),
    ("request_us", "prompt_token_us", "reply_us", "transit_us", "crowding_us"),
    ("sequence_us",),
    ("layer_us",),
)
# A cost that the GPU hides has no slope, so the search tries factors, from coarse to fine.
FACTORS = ((0.25, 4, 8, 16), (0.5, 0.7, 1.4, 2), (0.85, 1.18), (0.94, 1.06))
WORTHWHILE = 0.97  # a change must bring the error under this share of what it was
TAIL_WEIGHT = 0.3
MOST_RUNS = 6  # any others are only scored

Costs = dict[str, float]
Ratios = dict[str, float]


class HostFit(NamedTuple):
    costs: Costs  # those that changed
    before: list[Ratios]  # of each run
    after: list[Ratios]
    held_out: bool  # whether `after` is of runs that the fit did not see


def fit_host(
    replays: Sequence[Replay], gpu: Gpu, engine: Engine, progress: Callable[[Any], Iterable[Any]] = iter
) -> HostFit:
    """With several runs, each half of them is scored by a fit to the other half."""
    start = {name: engine.host_us(gpu, name) for group in GROUPS for name in group}
    known: dict[tuple[float, ...], Ratios] = {}

    def ratios(number: int, costs: Costs) -> Ratios:
        if (key := (number, *costs.values())) not in known:
            hosted = gpu.model_copy(update={"host": {engine.name: HostCosts(**costs)}})
            known[key] = replays[number].ratios(replays[number].run(hosted))
        return known[key]

    def search(numbers: range) -> Costs:
        def error(costs: Costs) -> float:
            return fmean(
                _error(ratios(number, costs)) for number in numbers[:: -(-len(numbers) // MOST_RUNS)]
            )

        best = start
        for factors in progress(FACTORS):
            left = list(GROUPS)
            while left:  # the group that explains the most moves first
                tried = [(_scaled(best, group, factor), group) for group in left for factor in factors]
                costs, group = min(tried, key=lambda pair: error(pair[0]))
                if error(costs) > WORTHWHILE * error(best):
                    break
                best = costs
                left.remove(group)
        return best

    every = range(len(replays))
    costs = search(every)
    blind = [search(every[1::2]), search(every[::2])] if len(replays) > 1 else [costs]
    return HostFit(
        {name: value for name, value in costs.items() if value != start[name]},
        [ratios(number, start) for number in every],
        [ratios(number, blind[number % 2]) for number in every],
        len(replays) > 1,
    )


def _scaled(costs: Costs, group: Sequence[str], factor: float) -> Costs:
    """A cost of 0 grows from a quarter of its prior."""
    constants = (Constant((), ENGINES[0], name) for name in group)
    return costs | {
        one.name: min(one.bounds[1], factor * (costs[one.name] or one.prior / 4)) for one in constants
    }


def _error(ratios: Ratios) -> float:
    return sum((TAIL_WEIGHT if "p99" in key else 1) * abs(math.log(ratio)) for key, ratio in ratios.items())


def save_engine(engine: Engine, costs: Mapping[str, float], path: Path, source: str) -> None:
    """The engine's own file, with its comments, and these costs for every architecture."""
    own = ENGINE_FOLDER / f"{engine.name}.toml" if engine.name in ENGINES else Path(engine.name)
    document: Any = tomlkit.parse(read_text(own))
    document["host"].pop("checked_on", None)
    for name, value in costs.items():
        document["host"][name] = tomlkit.item(float(f"{value:.4g}")).comment(source)
    write_text(path, tomlkit.dumps(document))
