"""What a report says, in words, tables and figures that both formats render."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

from matplotlib.figure import Figure

from tilecast.errors import flag, respelled
from tilecast.explain import verdicts
from tilecast.explain.checkpoints import weights_fact
from tilecast.explain.results import RESULTS
from tilecast.hw_profiles import Gpu
from tilecast.plots.breakdowns import memory_budget, time_by_kind
from tilecast.plots.frontier import Latency, latency_throughput
from tilecast.plots.rooflines import roofline
from tilecast.plots.rooflines.trails import Mark
from tilecast.plots.style import shown
from tilecast.readable import counted, digits, dollars, duration, metric, parameters, size
from tilecast.serving import Choice, Comparison, Generation

WIDTH = 4.8  # inches: two figures sit side by side on a desk, and one is legible on a phone
MAX_ROOFLINES = 6
MAX_NAME = 22  # characters of a GPU's name beside a bar
MODES = {
    "serving": "A full batch is always in flight, so each new prompt delays the other requests' tokens.",
    "static": "It is prefilled together and run to its end.",
}
COST_LEAD = (
    "Dollars per million output tokens. The break-even price is the most that the leader could cost per hour "
    "and still lead, and for each of the others the price at which it would draw level."
)


class Picture(NamedTuple):
    name: str  # of its file, and of its element
    description: str
    figure: Figure


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Cost(NamedTuple):
    """Dollars per million output tokens, all 0 for a GPU with no price."""

    choice: Choice
    likely: float
    low: float
    high: float
    hourly: float  # for all the GPUs needed

    @property
    def range(self) -> str:
        return f"{dollars(self.low)} to {dollars(self.high)}" if self.likely else "\N{EN DASH}"


class Item(NamedTuple):
    term: str
    text: str
    small_print: str = ""


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    lead: str = ""
    pictures: Sequence[Picture] = ()
    table: Table | None = None
    items: Sequence[Item] = ()


def basis(choice: Choice) -> str:
    """How far one GPU's figures can be trusted, in a sentence."""
    evidence = choice.best.evidence
    return f"Evidence for {choice.gpu.label}: {evidence} ({verdicts.EVIDENCE[evidence]})."


def ranking(comparison: Comparison) -> Table:
    """The columns that no price changes."""
    header = "GPU", "Set-up", "GPUs needed", "TTFT", "TPOT", "Tokens/s per GPU", "Evidence"
    return Table(header, [_ranked(choice) for choice in comparison.choices])


def costs(comparison: Comparison) -> Iterator[Cost]:
    for choice in comparison.choices:
        run, cost = choice.best, choice.best.cost_per_mtok or 0
        yield Cost(choice, cost, cost * run.low, cost * run.high, (run.price or 0) * run.gpus_needed)


def sections(comparison: Comparison) -> list[Section]:
    """In order. The templates put the costs before the last two."""
    makers = _fits, _frontier, _time, _rooflines, _assumptions, _evidence
    return [make(comparison) for make in makers]


def _ranked(choice: Choice) -> list[str]:
    run = choice.best
    times = duration(1e3 * run.ttft_ms), duration(1e3 * run.tpot_ms)
    figures = f"{run.gpus_needed:,}", *times, digits(run.tokens_per_s_per_gpu)
    return [choice.gpu.label, choice.set_up, *figures, run.evidence]


def _rows(comparison: Comparison) -> dict[str, Generation]:
    """Each GPU's set-up, under a name that fits beside a bar."""
    names = [shown(choice.gpu.label, MAX_NAME) for choice in comparison.choices]
    if len(set(names)) < len(names):
        names = [f"{rank}. {name}" for rank, name in enumerate(names, 1)]
    return {
        f"{name}\n{shown(choice.best.deployment.layout, MAX_NAME)}, batch {choice.best.batch:,}": choice.best
        for name, choice in zip(names, comparison.choices, strict=True)
    }


def _fits(comparison: Comparison) -> Section:
    memories = {name: run.memory for name, run in _rows(comparison).items()}
    rows, items = [], []
    for choice in comparison.choices:
        memory = choice.best.memory
        fewest = min((run.deployment.gpus for run in choice.candidates), default=None)
        held = size(memory.weight_bytes), size(memory.kv_bytes)
        rows.append([choice.gpu.label, *held, f"{memory.max_batch:,}", f"{fewest:,}" if fewest else "more"])
        if memory.fixes:
            fixes = respelled("; or ".join(memory.fixes), flag)
            items.append(Item(choice.gpu.label, f"It does not fit. What would: {fixes}."))
    return Section(
        "fits",
        "What fits",
        f"The fullest GPU of each set-up, with every request at its full {memory.context:,} tokens. "
        "Fewest GPUs is the smallest layout tried that holds the model, whatever its latency.",
        [Picture("memory", "What fills each GPU's memory", memory_budget(memories, title="", width=WIDTH))],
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


def _time(comparison: Comparison) -> Section:
    pictures = []
    for phase, what in ("prefill", "A step that reads a prompt"), ("decode", "A decode step"):
        steps = {name: getattr(run, phase) for name, run in _rows(comparison).items()}
        figure = time_by_kind(steps, title="", subtitle=what, width=WIDTH)
        pictures.append(Picture(phase, f"{what}, by kind of work", figure))
    items = [Item(choice.gpu.label, choice.reason) for choice in comparison.choices]
    lead = "A typical step of each phase."
    if comparison.choices[0].best.mode == "serving":
        lead += " A token can take longer than a decode step, since it waits for others' prompts too."
    return Section("time", "Where the time goes", lead, pictures, items=items)


def _rooflines(comparison: Comparison) -> Section:
    pictures = []
    for rank, choice in enumerate(comparison.choices[:MAX_ROOFLINES], 1):
        marks = Mark(choice.best.prefill, "prefill"), Mark(choice.best.decode, "decode")
        figure = roofline(marks, title="", size=(4.3, 3.9))
        pictures.append(Picture(f"roofline-{rank}", f"The roofline of {choice.gpu.label}", figure))
    lead = (
        "Work under the slope waits for memory, and work under the flat roof for the tensor cores. "
        "A point far below both is held back by something else, such as latency or too few blocks."
    )
    if len(comparison.choices) > MAX_ROOFLINES:
        lead += f" These are the first {MAX_ROOFLINES} GPUs."
    return Section("rooflines", "Rooflines", lead, pictures)


def _assumptions(comparison: Comparison) -> Section:
    model, run = comparison.model, comparison.choices[0].best
    deployment = run.deployment
    active = f" ({parameters(model.active_parameters)} active)" * (model.active_parameters < model.parameters)
    engine = f"{deployment.engine}'s" if deployment.engine else "No engine's"
    more = f", and {duration(us)} more per step" if (us := run.requests.step_overhead_us) else ""
    facts = {
        "Model": f"{model.name}: {parameters(model.parameters)} parameters{active}, "
        f"{counted(model.layers, 'layer')}, {model.summary}.",
        "Formats": f"{weights_fact(deployment)}; {deployment.dtype} activations; "
        f"{deployment.kv_dtype} KV cache.",
        "Requests": f"{verdicts.requests_fact(run)}. {MODES[run.mode]}",
        "Software": f"{engine} fixed costs are included{more}.",
        "Memory": f"{deployment.memory_fraction:.0%} of each GPU's memory may be used.",
        "Speculation": (draft := run.speculation)
        and f"Draft: {draft.draft}, with {draft.acceptance:.0%} of its tokens taken to be accepted.",
        "Cost": "The GPUs are always busy, and the whole bill is laid on the output tokens.",
    }
    shared = [note for note in run.notes if all(note in choice.best.notes for choice in comparison.choices)]
    facts["On every GPU"] = " ".join(shared)
    for choice in comparison.choices:
        facts[f"On {choice.gpu.label}"] = " ".join(note for note in choice.best.notes if note not in shared)
    items = [Item(term, text) for term, text in facts.items() if text]
    return Section("assumptions", "Assumptions", items=items)


def _evidence(comparison: Comparison) -> Section:
    lead = (
        "Every time here is predicted by an analytical model, not measured. A GPU takes the weakest evidence "
        "among the operations that hold a tenth of its time, and weaker evidence widens its range."
    )
    items = [
        Item(choice.gpu.label, " ".join(_grounds(choice)), " ".join(_sources(choice.gpu)))
        for choice in comparison.choices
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
