"""What changing a GPU's figure did besides the obvious: nothing, or other splits, or the same old tiles."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tilecast.errors import InputError
from tilecast.explain import results
from tilecast.explain.verdicts import longer_phase
from tilecast.hw_profiles import Gpu, load_gpu
from tilecast.hw_profiles.figures import figures
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Memory, Step
from tilecast.model.result import Result
from tilecast.model.timing.occupancy import Occupancy
from tilecast.model.workloads import Attention
from tilecast.readable import counted
from tilecast.serving import Generation

TILE_ROOM = ("smem_per_sm", "smem_per_block", "register_file")
# Any override changes these, as it voids the evidence.
RANGES = ("low_us", "high_us", "low_s", "high_s", "evidence", "weakest")
OUTCOMES = {
    Estimate: results.KERNEL,
    Step: results.STEP,
    Generation: results.REQUESTS,
    Memory: results.MEMORY,
    Occupancy: results.OCCUPANCY,
}


def idle_overrides(result: Result) -> Iterator[str]:
    for override, without in _without_each_override(result):
        if _same(result, without):
            yield f"`set` {override} moves nothing: an answer is the same without it"


def override_notes(result: Estimate) -> Iterator[str]:
    for override, without in _without_each_override(result):
        if splits := other_splits(without, result):
            yield f"With {override}, the library {splits}, so not all of the change is the hardware's."
        if keeps_its_tiles(without, result, override.partition("=")[0]):
            yield fixed_tiles(override)


def other_splits(before: Result, after: Result) -> str:
    was, now = _attention(before), _attention(after)
    if not was or not now or was.main.launch.splits == now.main.launch.splits:
        return ""
    return f"also picks {counted(now.main.launch.splits, 'split')}, not {was.main.launch.splits}"


def keeps_its_tiles(before: Result, after: Result, figure: str) -> bool:
    """Whether attention's tiles stayed as they were although the room for them changed."""
    was, now = _attention(before), _attention(after)
    return bool(figure in TILE_ROOM and was and now and was.main.launch.step == now.main.launch.step)


def fixed_tiles(change: str) -> str:
    return f"Attention's tiles are fixed, so {change} cannot change them; `block_m` and `block_n` try others."


def _attention(result: Result) -> Estimate | None:
    step = longer_phase(result) if isinstance(result, Generation) else result
    calls = [op.estimate for op in step.operations] if isinstance(step, Step) else [step]
    return next((c for c in calls if isinstance(c, Estimate) and isinstance(c.workload, Attention)), None)


def _same(one: Any, other: Any) -> bool:
    keys = OUTCOMES[type(one)]
    alike = all(read(one) == read(other) for key, read in keys.items() if key not in RANGES)
    return alike and (not isinstance(one, Step | Generation) or _same(one.memory, other.memory))


def _without_each_override(result: Result) -> Iterator[tuple[str, Result]]:
    gpu = result.question[1].get("gpu") if result.question and type(result) in OUTCOMES else None
    for override, plainer in _plainer_gpus(gpu) if isinstance(gpu, Gpu) and gpu.overrides else ():
        with suppress(InputError):  # the call needs that override
            yield override, result.asked_again(gpu=plainer)


@lru_cache(maxsize=1024)
def _plainer_gpus(gpu: Gpu) -> list[tuple[str, Gpu]]:
    """For each override that changes a figure, as 1x does not, the GPU with only the others."""
    plainer = []
    for index, override in enumerate(gpu.overrides):
        with suppress(InputError):
            other = load_gpu(gpu.file or gpu.name)
            for name, _, value in (its.partition("=") for i, its in enumerate(gpu.overrides) if i != index):
                other = load_gpu(other, {name: value})
            if [*figures(other)] != [*figures(gpu)]:
                plainer.append((override, other))
    return plainer
