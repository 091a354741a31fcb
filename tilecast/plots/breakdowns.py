"""What a prediction is made of: a step's time, traffic at each level, and a GPU's memory."""

from collections.abc import Mapping
from itertools import product
from operator import attrgetter
from typing import TypeVar

from matplotlib.figure import Figure

from tilecast.explain.verdicts import THE_REST, Share, shares, totals, worth_listing
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Memory, Step
from tilecast.plots import style
from tilecast.plots.bar_chart import Bar, bar_chart
from tilecast.plots.results import GROUPS, LEVELS, level_bytes
from tilecast.readable import SIZE_UNITS, TIME_UNITS, duration, percent, size

UNLIKE = 5  # steps whose times differ by a greater ratio are drawn as shares
GROUP_SHADES = dict(zip(GROUPS.values(), style.PARTS, strict=True)) | {THE_REST: style.GREY}
MEMORY_SHADES = {
    **dict(zip(("weights", "KV cache", "activations and state"), style.PARTS, strict=False)),
    "reserve": style.GREY,
    "free": style.FAINT,
}

Result = TypeVar("Result")


@style.styled()
def time_by_operation(
    steps: Step | Mapping[str, Step], *, title: str = "Time by operation", subtitle: str = ""
) -> Figure:
    """A bar for each operation, the longest first. Several steps, by name, get a panel each."""
    named = _by_name(steps)
    rows = worth_listing(named.values())
    parts = {name: shares(step, rows) for name, step in named.items()}
    unit, scale = style.unit_for((part.time_us for own in parts.values() for part in own), TIME_UNITS)
    wholes = [step.time_us for step in named.values()]
    in_shares = any(whole > UNLIKE * min(wholes) for whole in wholes)

    def bar(part: Share, step: Step) -> Bar:
        length = part.time_us / (step.time_us / 100 if in_shares else scale)
        text = f"{duration(part.time_us)}, {percent(part.time_us / step.time_us)}"
        return Bar(part.name, {THE_REST if part.name == THE_REST else GROUPS[part.group]: length}, text)

    panels = {
        f"{name}: {duration(step.time_us)}" if name else "": [bar(part, step) for part in parts[name]]
        for name, step in named.items()
    }
    x = "share of the step (%)" if in_shares else f"time ({unit})"
    return bar_chart(panels, GROUP_SHADES, x, title, subtitle, order=[*rows, THE_REST])


@style.styled()
def time_by_kind(
    steps: Mapping[str, Step], *, title: str = "Time by kind of work", subtitle: str = "", width: float = 7.6
) -> Figure:
    """One stacked bar for each step."""
    unit, scale = style.unit_for((step.time_us for step in steps.values()), TIME_UNITS)
    bars = []
    for name, step in steps.items():
        times = {part.name: part.time_us / scale for part in totals(step.operations, attrgetter("group"))}
        parts = {title: times.get(group, 0) for group, title in GROUPS.items()}
        bars.append(Bar(name, parts, duration(step.time_us)))
    return bar_chart({"": bars}, GROUP_SHADES, f"time ({unit})", title, subtitle, width)


@style.styled()
def traffic_by_level(
    results: Estimate | Step | Mapping[str, Estimate | Step],
    *,
    title: str = "Traffic by level",
    subtitle: str = "",
) -> Figure:
    """Bytes through HBM, L2 and shared memory, and the share of the time for which each is busy."""
    named: Mapping[str, Estimate | Step] = _by_name(results)
    moved = {name: level_bytes(result.traffic) for name, result in named.items()}
    unit, scale = style.unit_for((n for own in moved.values() for n in own.values()), SIZE_UNITS)
    bars = []
    for level, (name, result) in product(LEVELS, named.items()):
        busy = getattr(result.busy_us, level.lower()) / result.time_us
        text = f"{size(moved[name][level])}, {percent(busy)} busy"
        bars.append(Bar(f"{level}, {name}" if name else level, {level: moved[name][level] / scale}, text))
    shades = {level: style.colour(i) for i, level in enumerate(LEVELS)}
    return bar_chart({"": bars}, shades, f"traffic ({unit})", title, subtitle)


@style.styled()
def memory_budget(
    memories: Memory | Mapping[str, Memory],
    *,
    title: str = "Memory of the fullest GPU",
    subtitle: str = "",
    width: float = 7.6,
) -> Figure:
    """What fills each GPU, with what is left or lacking."""
    bars = []
    for name, memory in _by_name(memories).items():
        working_bytes = (
            memory.activation_bytes + memory.state_bytes + memory.graph_bytes + memory.overhead_bytes
        )
        held = (
            memory.weight_bytes + memory.vision_bytes,
            memory.kv_bytes,
            working_bytes,
            memory.reserve_bytes,
            max(0, memory.free_bytes),
        )
        parts = {part: n / 2**30 for part, n in zip(MEMORY_SHADES, held, strict=True)}
        text = f"{size(abs(memory.free_bytes))} {'free' if memory.fits else 'too much'}"
        bars.append(
            Bar(name or memory.deployment.gpu.label, parts, text, (memory.capacity_bytes / 2**30,) * 2)
        )
    capacity = {"capacity": style.key("|", style.INK, markersize=9)}
    return bar_chart({"": bars}, MEMORY_SHADES, "memory (GiB)", title, subtitle, width, capacity)


def _by_name(results: Result | Mapping[str, Result]) -> Mapping[str, Result]:
    return results if isinstance(results, Mapping) else {"": results}
