"""Which figure `-o FILE` draws for a command's answers."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from matplotlib.figure import Figure

from tilecast import plots
from tilecast.cli.options import View
from tilecast.cli.render.captions import axes_among, conditions, subject
from tilecast.cli.render.columns import cell, label, unit_of
from tilecast.errors import InputError
from tilecast.explain.results import RESULTS, Record
from tilecast.hw_profiles.figures import DIMENSIONS
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Memory, Step
from tilecast.plots.style import number, unit_for
from tilecast.readable import MICROSECONDS, SIZE_UNITS, TIME_UNITS, counted, duration
from tilecast.serving import Generation, Simulation
from tilecast.tables.answers import Answer
from tilecast.tables.kinds import Kind
from tilecast.tables.ranking import key_named

# The figures of each type of result, its default first.
FIGURES = {
    Estimate: ("timeline", "traffic"),
    Step: ("operations", "traffic", "memory"),
    Generation: ("operations", "traffic", "memory"),
    Memory: ("memory",),
    Simulation: ("latencies", "run"),
}
MAX_SIDE_BY_SIDE = 12
BEST: dict[int, Literal["lowest", "highest"]] = {1: "lowest", -1: "highest"}  # by how a key goes with time
ACRONYMS = ("hbm", "l2", "sram")


def draw(kind: Kind, answers: Sequence[Answer], varying: Sequence[str], view: View) -> None:
    """A sweep shows its leading result, and one answer its parts, unless `view.plot` picks another."""
    assert view.output
    key = kind.leading.split()[0]
    answered = [one for one in answers if one.record[key] is not None]
    if not answered:
        raise InputError("nothing can run, so there is nothing to draw; leave out `output` to see why")
    varying = [name for name in varying if len({one.record[name] for one in answers}) > 1]
    figures = FIGURES.get(type(kind.ask(answered[0].point)), ())
    plot = (view.plot or (figures[0] if figures and not varying else key)).strip().lower()
    heading = subject(answered, kind.name[0].upper() + kind.name[1:])
    subtitle = conditions(answered, besides=("model", "phase"))
    if plot in figures:
        if len(answered) > (most := 1 if plot in ("timeline", "run") else MAX_SIDE_BY_SIDE):
            raise InputError(
                f"`plot` {plot} has room for {counted(most, 'answer')}, not {len(answered):,}; add `top`"
            )
        results = {label(one.record, varying): kind.ask(one.point) for one in answered}
        figure = _parts(plot, results, heading, subtitle)
    else:
        if any(plot in names for names in FIGURES.values()):
            raise InputError(f"`plot` cannot draw {plot} here; choose from {', '.join([*figures, 'a key'])}")
        keys = [key for key in kind.results if any(type(one.record[key]) in (int, float) for one in answered)]
        figure = _sweep(key_named(plot, [*figures, *keys], "plot"), answers, varying, heading, subtitle)
    plots.save(figure, view.output)


def _parts(plot: str, results: dict[str, Any], heading: str, subtitle: str) -> Figure:
    first = next(iter(results.values()))
    if plot == "timeline":
        try:
            return plots.timeline(first, title=f"{heading}: {first.impl} on the SMs", subtitle=subtitle)
        except InputError as error:
            raise InputError(f"cannot draw a timeline, but `plot` traffic would work: {error}") from None
    if plot == "latencies":
        return plots.latency_percentiles(
            results, title=f"{heading}: latency by percentile", subtitle=subtitle
        )
    if plot == "run":
        return plots.run_over_time(first, title=f"{heading}: the run over time", subtitle=subtitle)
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
    words = {"title": heading + f" against {' and '.join(axes)}" * bool(axes), "subtitle": subtitle}
    if not axes:
        return plots.bars(readings, value, **words)
    if len(axes) == 1:
        return plots.lines(readings, _input_axis(axes[0]), value, **words)
    best = BEST.get(RESULTS[key].power)
    return plots.heat_map(readings, _input_axis(axes[0]), _input_axis(axes[1]), value, best=best, **words)


def _readings(
    records: Sequence[Record], key: str, scale: float, axes: Sequence[str], series: Sequence[str]
) -> Iterator[plots.Reading]:
    """A reading's note says where the bound changes along its line, or on a heat map what its bound is."""
    bounds: dict[str, str] = {}
    for record in records:
        name, bound = label(record, series), record.get("bound")
        note = f"{bound.upper() if bound in ACRONYMS else bound}-bound" if bound and axes else ""
        if len(axes) == 1 and bound:
            note = f"{note} from {cell(axes[0], record)}" * (bounds.setdefault(name, bound) != bound)
            bounds[name] = bound
        value = None if record[key] is None else record[key] / scale
        x, y, *_ = *(record[axis] for axis in axes), 0, 0
        fits = record.get("fits") is not False
        yield plots.Reading(value, x, y, name, _range(record, key, value), note, fits)


def _range(record: Record, key: str, value: float | None) -> tuple[float, float] | None:
    if value is None or not (power := RESULTS[key].power) or not record.keys() & {"low_us", "low_s"}:
        return None
    time, unit = (record["time_us"], "us") if "time_us" in record else (record["latency_s"], "s")
    low, high = sorted(value * (record[f"{end}_{unit}"] / time) ** power for end in ("low", "high"))
    return low, high


def _value_axis(key: str, records: Sequence[Record]) -> tuple[str, float]:
    """The axis's name, and the size of its unit in the result's own."""
    name, unit = RESULTS[key].title, RESULTS[key].unit
    if unit in MICROSECONDS:
        units = {larger: us / MICROSECONDS[unit] for larger, us in TIME_UNITS.items()}
    else:
        units = dict[str, float](SIZE_UNITS) if unit in ("bytes", "B") else {unit: 1}
    unit, scale = unit_for((abs(record[key] or 0) for record in records), units)
    return f"{name} ({unit})" if unit else name, scale


def _input_axis(name: str) -> plots.Input:
    tokens = unit_of(name) == "tokens"

    def text(value: float) -> str:
        if name in DIMENSIONS or name.endswith("bytes"):
            return cell(name, {name: value if name in DIMENSIONS else round(value)})
        return f"{value / 1024:,.0f}k" if tokens and value and value % 1024 == 0 else number(value)

    return plots.Input(f"{name} ({unit_of(name)})" if tokens or name == "rate" else name, text)
