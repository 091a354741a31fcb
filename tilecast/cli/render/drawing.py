"""Which figure `-o FILE` draws for a command's answers."""

from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.figure import Figure

from tilecast import plots
from tilecast.cli.options import View
from tilecast.cli.render.captions import axes_among, conditions, subject
from tilecast.cli.render.columns import cell, label
from tilecast.errors import InputError
from tilecast.hw_profiles.figures import DIMENSIONS
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Memory, Step
from tilecast.plots.style import number, unit_for
from tilecast.readable import SIZE_UNITS, TIME_UNITS, counted, duration
from tilecast.serving import Generation
from tilecast.tables.answers import Answer
from tilecast.tables.kinds import Kind
from tilecast.tables.records import Record

# The figures of each type of result, its default first.
FIGURES = {
    Estimate: ("timeline", "traffic"),
    Step: ("operations", "traffic", "memory"),
    Generation: ("operations", "traffic", "memory"),
    Memory: ("memory",),
}
MAX_SIDE_BY_SIDE = 12
RESULTS = {
    "time_us": "time",
    "ideal_us": "ideal time",
    "ttft_ms": "time to first token",
    "tpot_ms": "time for each token",
    "max_gap_ms": "worst gap between tokens",
    "latency_s": "latency",
    "tokens_per_s": "throughput (tokens/s)",
    "tokens_per_s_per_gpu": "throughput (tokens/s for each GPU)",
    "cost_per_mtok": "cost (dollars a million tokens)",
    "max_batch": "largest batch (sequences)",
    "max_context": "longest context (tokens)",
    "occupancy": "occupancy (share of warp slots)",
}
# Results that the 80% range carries over to, and the power of the time by which each goes.
RANGED = dict.fromkeys(("time_us", "ttft_ms", "tpot_ms", "max_gap_ms", "latency_s", "cost_per_mtok"), 1)
RANGED |= dict.fromkeys(("tokens_per_s", "tokens_per_s_per_gpu"), -1)
MICROSECONDS = {"us": 1, "ms": 1e3, "s": 1e6}
ACRONYMS = ("hbm", "l2", "sram")
TOKENS = ("context", "kv_len", "q_len", "input_len", "output_len", "window", "chunk_size", "page_size")


def draw(kind: Kind, key: str, answers: Sequence[Answer], varying: Sequence[str], view: View) -> None:
    """A sweep shows the result `key`, and one answer its parts, unless `view.plot` picks another."""
    assert view.output
    answered = [one for one in answers if one.record[key] is not None]
    if not answered:
        raise InputError("nothing can run, so there is nothing to draw; leave out `output` to see why")
    varying = [name for name in varying if len({one.record[name] for one in answers}) > 1]
    figures = FIGURES.get(type(kind.ask(answered[0].point)()), ())
    plot = (view.plot or (figures[0] if figures and not varying else key)).strip().lower()
    heading = subject(answered, kind.name[0].upper() + kind.name[1:])
    subtitle = conditions(answered, besides=("model", "phase"))
    if plot in figures:
        if len(answered) > (most := 1 if plot == "timeline" else MAX_SIDE_BY_SIDE):
            raise InputError(
                f"`plot` {plot} has room for {counted(most, 'answer')}, not {len(answered):,}; add `top`"
            )
        results = {label(one.record, varying): kind.ask(one.point)() for one in answered}
        figure = _parts(plot, results, heading, subtitle)
    else:
        figure = _sweep(_result_key(plot, kind, answered, figures), answers, varying, heading, subtitle)
    plots.save(figure, view.output)


def _parts(plot: str, results: dict[str, Any], heading: str, subtitle: str) -> Figure:
    first = next(iter(results.values()))
    if plot == "timeline":
        try:
            return plots.timeline(first, title=f"{heading}: {first.impl} on the SMs", subtitle=subtitle)
        except InputError as error:
            raise InputError(f"cannot draw a timeline, but `plot` traffic would work: {error}") from None
    if plot == "memory":
        memories = {name: getattr(result, "memory", result) for name, result in results.items()}
        return plots.memory_budget(memories, title=f"{heading}: memory of the fullest GPU", subtitle=subtitle)
    if isinstance(first, Generation):
        results = {
            f"{name}, {phase} step".removeprefix(", "): getattr(run, phase)
            for name, run in results.items()
            for phase in ("prefill", "decode")
        }
    if plot == "traffic":
        return plots.traffic_by_level(results, title=f"{heading}: traffic by level", subtitle=subtitle)
    whole = f"its {duration(first.time_us)}" if len(results) == 1 else "time"
    return plots.time_by_operation(results, title=f"{heading}: {whole} by operation", subtitle=subtitle)


def _result_key(name: str, kind: Kind, answered: Sequence[Answer], figures: Sequence[str]) -> str:
    keys = [key for key in kind.results if any(type(one.record[key]) in (int, float) for one in answered)]
    name = name.replace("-", "_")
    if key := next(
        (key for key in keys if key in (name, *(f"{name}_{unit}" for unit in MICROSECONDS))), None
    ):
        return key
    raise InputError(f"`plot` cannot draw {name[:80]!r} here; choose from {', '.join([*figures, *keys])}")


def _sweep(
    key: str, answers: Sequence[Answer], varying: Sequence[str], heading: str, subtitle: str
) -> Figure:
    """The two longest lists of numbers are the axes. Whatever else varies names a line, a bar or a panel."""
    records = [one.record for one in answers]
    axes = axes_among(varying, answers)[:2]
    series = [name for name in varying if name not in axes] or ["gpu"] * (not axes)
    value, scale = _value_axis(key, records)
    if axes:
        records.sort(key=lambda record: record[axes[0]])
    readings = list(_readings(records, key, scale, axes, series))
    what = value.partition(" (")[0]
    heading = heading if heading.lower() == what else f"{heading}: {what}"
    words = {
        "title": heading + f" against {' and '.join(axes)}" * bool(axes),
        "subtitle": subtitle,
    }
    if not axes:
        return plots.bars(readings, value, **words)
    if len(axes) == 1:
        return plots.lines(readings, _input_axis(axes[0]), value, **words)
    return plots.heat_map(readings, _input_axis(axes[0]), _input_axis(axes[1]), value, **words)


def _readings(
    records: Sequence[Record], key: str, scale: float, axes: Sequence[str], series: Sequence[str]
) -> Iterator[plots.Reading]:
    """A reading's note says where the bound changes along its line."""
    bounds: dict[str, str] = {}
    for record in records:
        name, bound = label(record, series), record.get("bound")
        note = ""
        if axes and bound and bounds.setdefault(name, bound) != bound:
            bounds[name], note = (
                bound,
                f"{bound.upper() if bound in ACRONYMS else bound}-bound from {cell(axes[0], record)}",
            )
        value = None if record[key] is None else record[key] / scale
        x, y, *_ = *(record[axis] for axis in axes), 0, 0
        yield plots.Reading(
            value, x, y, name, _range(record, key, value), note, record.get("fits") is not False
        )


def _range(record: Record, key: str, value: float | None) -> tuple[float, float] | None:
    if value is None or key not in RANGED:
        return None
    time, unit = (record["time_us"], "us") if "time_us" in record else (record["latency_s"], "s")
    low, high = sorted(value * (record[f"{end}_{unit}"] / time) ** RANGED[key] for end in ("low", "high"))
    return low, high


def _value_axis(key: str, records: Sequence[Record]) -> tuple[str, float]:
    """The axis's name, and the size of its unit in the result's own."""
    name, (stem, _, suffix) = RESULTS.get(key, key), key.rpartition("_")
    if suffix == "bytes":
        units = dict[str, float](SIZE_UNITS)
    elif suffix in MICROSECONDS and not stem.endswith("per"):
        units = {unit: us / MICROSECONDS[suffix] for unit, us in TIME_UNITS.items()}
    else:
        return name, 1
    unit, scale = unit_for((abs(record[key] or 0) for record in records), units)
    return f"{RESULTS.get(key, stem)} ({unit})", scale


def _input_axis(name: str) -> plots.Input:
    def text(value: float) -> str:
        if name in DIMENSIONS or name.endswith("bytes"):
            return cell(name, {name: value if name in DIMENSIONS else round(value)})
        return f"{value / 1024:,.0f}k" if name in TOKENS and value and value % 1024 == 0 else number(value)

    return plots.Input(f"{name} (tokens)" if name in TOKENS else name, text)
