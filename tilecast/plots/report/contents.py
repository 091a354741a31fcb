"""What a report says, in words, tables and figures that both formats render."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from matplotlib.figure import Figure
from matplotlib.text import Text

from tilecast.errors import flag, respelled
from tilecast.explain import verdicts
from tilecast.explain.checkpoints import weights_fact
from tilecast.explain.fleets import engine_name, launch_fact, load_fact, notes_of
from tilecast.explain.results import RESULTS
from tilecast.hw_profiles import Gpu
from tilecast.plots.bar_chart import row_id
from tilecast.plots.breakdowns import memory_budget, time_by_kind
from tilecast.plots.frontier import Latency, latency_throughput
from tilecast.plots.load_curves import latencies_drawn, latency_against_load
from tilecast.plots.report.summary import MONTH_HOURS
from tilecast.plots.results import gpu_indices
from tilecast.plots.rooflines import roofline
from tilecast.plots.rooflines.trails import Mark
from tilecast.plots.style import colour, darker, shown
from tilecast.readable import counted, duration, metric, parameters, size
from tilecast.serving import Choice, Comparison, Generation
from tilecast.serving.search import smallest_fit
from tilecast.serving.server import Server

WIDTH = 4.8  # inches: two figures sit side by side on a desk, and one is legible on a phone
MAX_ROOFLINES = 6
MAX_NAME = 22  # characters of a GPU's name beside a bar
MAX_LAYOUT = 12  # and of a layout, which is otherwise given as its GPUs
MODES = {
    "serving": "A full batch is always in flight, so each new prompt delays the other requests' tokens.",
    "static": "It is prefilled together and run to its end.",
}
SIZED = "The fleet is the smallest found for that load, with no spare for failures or for a higher peak."


class Picture(NamedTuple):
    name: str  # of its file, and of its element
    description: str
    figure: Figure
    rank: int | None = None  # of the one GPU that it is about


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]  # one for each GPU, in their order


class Item(NamedTuple):
    term: str
    text: str
    small_print: str = ""
    rank: int | None = None
    command: str = ""


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    lead: str = ""
    pictures: Sequence[Picture] = ()
    table: Table | None = None
    items: Sequence[Item] = ()


def sections(comparison: Comparison) -> list[Section]:
    """In order. The templates put the ranking after the first, and the costs before the last two."""
    makers = [_frontier, _fits, _time, _rooflines, _assumptions, _evidence]
    if comparison.trials:
        makers[:1] = _load, _plans
    if not any(choice.best.fits for choice in comparison.choices):  # no time means anything
        makers = [_fits, _assumptions, _evidence]
    return [make(comparison) for make in makers]


def _rows(comparison: Comparison, prefills: bool = False) -> dict[str, Generation]:
    """Each GPU's set-up, or the one that `prefills` for it, under a name that fits beside a bar."""
    names = [shown(choice.gpu.label, MAX_NAME) for choice in comparison.choices]
    if len(set(names)) < len(names):
        names = [f"{name} ({index + 1})" for name, index in zip(names, gpu_indices(comparison), strict=True)]
    rows = {}
    for name, choice in zip(names, comparison.choices, strict=True):
        run = _prefiller(choice) if prefills else choice.best
        layout = run.deployment.layout
        layout = layout if len(layout) <= MAX_LAYOUT else counted(run.deployment.gpus, "GPU")
        rows[f"{name}\n{layout}, batch {run.batch:,}"] = run
    return rows


def _prefiller(choice: Choice) -> Generation:
    """A separate prefill worker with one prompt, or else the replica itself."""
    layout = choice.fleet.plan.prefill if choice.fleet else None
    return Server(layout, choice.best.requests).run(1) if layout else choice.best


def _by_gpu(figure: Figure, comparison: Comparison) -> Figure:
    """Bars, with each GPU's name in its colour."""
    for rank, (name, index) in enumerate(
        zip(figure.axes[0].get_yticklabels(), gpu_indices(comparison), strict=True)
    ):
        name.set(color=darker(colour(index)), gid=row_id(rank, "name"))
    return figure


def _fits(comparison: Comparison) -> Section:
    memories = {name: run.memory for name, run in _rows(comparison).items()}
    figure, rows, items = memory_budget(memories, title="", width=WIDTH), [], []
    for rank, choice in enumerate(comparison.choices):
        memory = choice.best.memory
        fewest = (
            layout := smallest_fit(replace(choice.best, memory=replace(memory, batch=1)))
        ) and layout.gpus
        held = size(memory.weight_bytes), size(memory.kv_bytes)
        rows.append([choice.gpu.label, *held, f"{memory.max_batch:,}", f"{fewest:,}" if fewest else "more"])
        if memory.fixes:
            fixes = respelled("; or ".join(memory.fixes), flag)
            items.append(Item(choice.gpu.label, f"It does not fit. What would: {fixes}.", rank=rank))
    return Section(
        "fits",
        "What fits",
        "A typical replica holds the mean number of requests, at the mean lengths. "
        * bool(comparison.trials)
        + f"The fullest GPU of each set-up, with every request at its full {memory.context:,} tokens. "
        "Fewest GPUs is the smallest layout that holds one request, whatever its latency.",
        [Picture("memory", "What fills each GPU's memory", _by_gpu(figure, comparison))],
        Table(("GPU", "Weights", "KV cache", "Largest batch", "Fewest GPUs"), rows),
        items,
    )


def _frontier(comparison: Comparison) -> Section:
    pictures = [
        Picture(
            latency.removesuffix("_ms"),
            f"Throughput against {RESULTS[latency].title}",
            latency_throughput(comparison, latency, title="", subtitle="", size=(WIDTH, 3.3)),
        )
        for latency in get_args(Latency)
    ]
    tried = counted(sum(len(choice.candidates) for choice in comparison.choices), "set-up")
    lead = (
        f"TTFT is the time to first token, and TPOT the time per output token. "
        f"A larger batch buys throughput with latency. Of the {tried} tried that fit, each line joins those "
        "that no other on its GPU beats on both. Up and to the left is better."
    )
    return Section("frontier", "Latency against throughput", lead, pictures)


def _load(comparison: Comparison) -> Section:
    pictures = []
    for name in latencies_drawn(comparison):
        figure = latency_against_load(comparison, [name], title="", subtitle="", size=(WIDTH, 3.3))
        pictures.append(Picture(name.lower(), f"{name} against load", figure))
    lead = (
        "Each GPU's fleet, simulated under lighter and heavier traffic. TTFT is the time to first token, "
        "TPOT a request's mean time per output token, and ITL the gap between two tokens."
    )
    return Section("load", "Latency against load", lead, pictures)


def _plans(comparison: Comparison) -> Section:
    items = [
        Item(one.gpu.label, one.reason, launch_fact(one) if command else "", rank, command or "")
        for rank, one in enumerate(comparison.choices)
        for command in [one.launch_command]
    ]
    return Section("plans", "How to run it", items=items)


def _time(comparison: Comparison) -> Section:
    pictures = []
    for phase, what in ("prefill", "A step that reads a prompt"), ("decode", "A decode step"):
        steps = {name: getattr(run, phase) for name, run in _rows(comparison, phase == "prefill").items()}
        figure = time_by_kind(steps, title="", subtitle=what, width=WIDTH)
        pictures.append(Picture(phase, f"{what}, by kind of work", _by_gpu(figure, comparison)))
    items = [
        Item(one.gpu.label, one.reason, rank=rank)
        for rank, one in enumerate(comparison.choices)
        if not one.fleet
    ]
    lead = "A typical step of each phase."
    if comparison.trials:
        lead += " Both are at the mean load and lengths. A separate prefill worker is shown with one prompt."
    elif comparison.choices[0].best.mode == "serving":
        lead += " A token can take longer than a decode step, since it waits for others' prompts too."
    return Section("time", "Where the time goes", lead, pictures, items=items)


def _rooflines(comparison: Comparison) -> Section:
    pictures = []
    for rank, choice in enumerate(comparison.choices[:MAX_ROOFLINES]):
        marks = Mark(_prefiller(choice).prefill, "prefill"), Mark(choice.best.decode, "decode")
        figure = roofline(marks, title="", size=(4.3, 3.9))
        for heading in figure.axes[0].findobj(Text):
            if heading.get_fontweight() == "bold":
                heading.set_color(darker(colour(gpu_indices(comparison)[rank])))
        pictures.append(Picture(f"roofline-{rank + 1}", f"The roofline of {choice.gpu.label}", figure, rank))
    lead = (
        "Work under the slope waits for memory, and work under the flat roof for the tensor cores. "
        "A point far below both is held back by something else, such as latency or too few blocks."
    )
    if len(comparison.choices) > MAX_ROOFLINES:
        lead += f" These are the first {MAX_ROOFLINES} GPUs at the prices first given."
    return Section("rooflines", "Rooflines", lead, pictures)


def _assumptions(comparison: Comparison) -> Section:
    model, run = comparison.model, comparison.choices[0].best
    deployment = run.deployment
    active = f" ({parameters(model.active_parameters)} active)" * (model.active_parameters < model.parameters)
    more = f", and {duration(us)} more per step" if (us := run.requests.step_overhead_us) else ""
    facts = {
        "Model": f"{model.name}: {parameters(model.parameters)} parameters{active}, "
        f"{counted(model.layers, 'layer')}, {model.summary}.",
        "Formats": f"{weights_fact(deployment)}; {deployment.dtype} activations; "
        f"{deployment.kv_dtype} KV cache.",
        "Requests": f"{load_fact(comparison)}. {SIZED if comparison.trials else MODES[run.mode]}",
        "Software": f"The fixed costs of {engine_name(comparison.choices[0])} are included{more}.",
        "Memory": f"{deployment.memory_fraction:.0%} of each GPU's memory may be used.",
        "Speculation": (draft := run.speculation)
        and f"Draft: {draft.draft}, with {draft.acceptance:.0%} of its tokens taken to be accepted.",
        "Cost": f"A month is {MONTH_HOURS} hours. "
        "The cost per token lays the whole bill on the output tokens"
        + ("." if comparison.trials else ", with the GPUs always busy."),
    }
    notes = [[respelled(note, flag) for note in notes_of(choice)] for choice in comparison.choices]
    shared = [note for note in notes[0] if all(note in own for own in notes)]
    facts["On every GPU"] = " ".join(shared)
    items = [Item(term, text) for term, text in facts.items() if text]
    for rank, choice in enumerate(comparison.choices):
        if own := " ".join(note for note in notes[rank] if note not in shared):
            items.append(Item(f"On {choice.gpu.label}", own, rank=rank))
    return Section("assumptions", "Assumptions", items=items)


def _evidence(comparison: Comparison) -> Section:
    lead = (
        "Every time here is predicted by an analytical model, not measured. A GPU takes the weakest evidence "
        "among the operations that hold a tenth of its time, and weaker evidence widens its range."
    )
    items = [
        Item(choice.gpu.label, " ".join(_grounds(choice)), " ".join(_sources(choice.gpu)), rank)
        for rank, choice in enumerate(comparison.choices)
    ]
    return Section("evidence", "Evidence", lead, items=items)


def _grounds(choice: Choice) -> Iterator[str]:
    run, gpu = choice.best, choice.gpu
    weakest = "; ".join(map(verdicts.label_of, run.weakest))
    which = "" if run.evidence == "measured" else f" That applies to: {weakest}."
    yield f"{run.evidence.capitalize()}: {verdicts.EVIDENCE[run.evidence]}.{which}"
    yield f"The 80% range is {run.low:.2f} to {run.high:.2f} times each predicted time."
    yield from verdicts.borrowings([gpu])


def _sources(gpu: Gpu) -> Iterator[str]:
    memory = f"{size(gpu.hbm_capacity)} at {metric(gpu.hbm_bandwidth, 'B/s')}"
    yield f"{gpu.title or gpu.name}: {memory}, {metric(gpu.tensor_rate, 'FLOP/s')}."
    for source, what in ("rated", "Rated figures"), ("measured", "Achieved rates"):
        if source in gpu.sources:
            yield f"{what}: {gpu.sources[source].rstrip('.')}."
