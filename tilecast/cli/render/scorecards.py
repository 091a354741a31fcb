"""Show what `validate` found."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from tilecast.cli.render.respond import write_records
from tilecast.cli.render.terminal import Styled, print_table, say
from tilecast.errors import InputError
from tilecast.hw_profiles import load_gpu
from tilecast.readable import digits, duration, size
from tilecast.tables.write import markdown_table
from tilecast.validate.claims.findings import Finding, Ratio, findings
from tilecast.validate.datasets.cases import RECORDED, power_cases
from tilecast.validate.datasets.saved import SavedRuns, timing_scores
from tilecast.validate.scores.counters import counter_scores
from tilecast.validate.scores.ranking import rankings
from tilecast.validate.scores.speeds import speeds

CLAIMS_INTRODUCTION = (
    "Each figure is a cost before an idea over the cost after it. A claim holds if the measurement keeps "
    "three quarters of the published gain on a log scale, is smaller if it keeps a quarter, and otherwise "
    "fails on this GPU, which says nothing against the paper's own. Only the measured column was measured "
    "by us."
)


class Section(NamedTuple):
    name: str
    title: str
    text: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    records: Sequence[dict[str, Any]]


def show(runs: SavedRuns, parts: Sequence[str], format: str) -> bool:
    """False if a kernel is wrong."""
    sections = [section for part in parts for section in PARTS[part](runs) if section.rows]
    if not sections:
        folders = ", ".join(map(str, runs.folders))
        raise InputError(f"there is nothing to score in {folders}: no {' or '.join(parts)} was saved there")
    records = [{"report": section.name, **record} for section in sections for record in section.records]
    if format == "table":
        _print_tables(sections)
    elif format == "markdown":
        print("\n".join(_markdown(runs, sections)))
    else:
        write_records(records, format, list({key: None for record in records for key in record}))
    return not any(record.get("failure") for record in records)


def _timings(runs: SavedRuns) -> Iterator[Section]:
    for report in runs.reports("checks"):
        text = "Relative error against float64 may be at most twice the library's, and NaN fails."
        columns = {"impl": "kernel", "shapes": "shapes", "error": "error", "library_error": "library's"}
        title = f"Our kernels on {report.versions}"
        section = _section("checks", title, text, report.kernels, columns, ".1e")
        rows = [
            [*row, Styled(f"WRONG: {kernel.failure}", "bold red") if kernel.failure else "right"]
            for row, kernel in zip(section.rows, report.kernels, strict=True)
        ]
        yield section._replace(header=[*section.header, "result"], rows=rows)

    timed = [
        row for row in runs.rows("attention", "mla", "gemm", "experts", "model") if "time_us" in row.measured
    ]
    columns = {"gpu": "gpu", "impl": "kernel", "library": "library", "shapes": "on", "speed": "speed"}
    yield _section("speeds", "Speed", "The library's time over ours.", list(speeds(timed)), columns, ".2f")

    if lines := timing_scores(timed):
        rows_scored = sum(line.rows for line in lines)
        error_pct = sum(line.rows * line.error_pct for line in lines) / rows_scored
        title = f"Predicted against measured: {error_pct:.1f}% off on average, over {rows_scored:,} timings"
        text = "Mean absolute error and bias, beside the error of a roofline at rated peaks."
        if RECORDED in runs.folders[0].parents:
            text += (
                " The constants were fitted to these runs; `tilecast refit --dry-run` scores rows left out."
            )
        columns = {"gpu": "gpu", "label": "timings", "rows": "rows", "error_pct": "error %"}
        columns |= {"bias_pct": "bias %", "rated_roofline_pct": "roofline %"}
        yield _section("timings", title, text, lines, columns)


def _sweep(runs: SavedRuns) -> Iterator[Section]:
    text = "How much slower it was than the fastest candidate, beside a candidate picked at random."
    columns = {"gpu": "gpu", "impl": "kernel", "choice": "choice", "shapes": "shapes", "candidates": "timed"}
    columns |= {"mean_loss_pct": "mean %", "worst_loss_pct": "worst %", "blind_loss_pct": "at random %"}
    yield _section("sweep", "The model's first choice", text, rankings(runs.rows("sweep")), columns)


def _counters(runs: SavedRuns) -> Iterator[Section]:
    text = "Mean absolute error of the bytes, and how often the main launch is predicted exactly."
    columns = {"gpu": "gpu", "impl": "kernel", "rows": "rows", "hbm_read_error_pct": "HBM reads %"}
    columns |= {"l2_error_pct": "L2 %", "sram_error_pct": "SRAM %"}
    columns |= {"blocks_right_pct": "blocks right %", "occupancy_right_pct": "occupancy right %"}
    yield _section("counters", "Against Nsight Compute", text, counter_scores(runs.rows("counters")), columns)


def _power(runs: SavedRuns) -> Iterator[Section]:
    text = "Mean absolute error and bias of the watts and the time of calls that run over and over."
    columns = {
        "gpu": "gpu",
        "label": "readings",
        "rows": "rows",
        "error_pct": "error %",
        "bias_pct": "bias %",
    }
    lines = timing_scores(runs.rows("power"), power_cases)
    yield _section("power", "Against NVML's energy counter", text, lines, columns)


def _claims(runs: SavedRuns) -> Iterator[Section]:
    for report in runs.reports("claims"):
        gpu = runs.gpu_of(report)
        found = list(findings(gpu, {"time_us": report.time_us, "hbm_bytes": report.hbm_bytes}))
        for topic in {one.topic.title: one.topic for one in found}.values():
            its = [one for one in found if one.topic is topic]
            header = ["claim", "published", f"predicted, {topic.gpu}", f"predicted, our {gpu.name}"]
            rows = [
                [one.claim.title, *(_ratio(ratio, one) for ratio in _ratios(one).values()), one.verdict]
                for one in its
            ]
            records = [_claim_record(one, gpu.name) for one in its]
            yield Section("claims", topic.title, topic.notes, [*header, "measured", "verdict"], rows, records)
            if topic.other_gpus:
                header = ["claim", *(load_gpu(name).title for name in topic.other_gpus)]
                rows = [[one.claim.title, *map(_ratio, one.on_other_gpus.values())] for one in its]
                text = "Predicted only, with the efficiencies that our kernels reach on Hopper."
                yield Section("claims", f"{topic.title} on its other GPUs", text, header, rows, [])


PARTS: dict[str, Callable[[SavedRuns], Iterator[Section]]] = {
    "timings": _timings,
    "sweep": _sweep,
    "counters": _counters,
    "claims": _claims,
    "power": _power,
}


def _ratios(one: Finding) -> dict[str, Ratio | None]:
    names = ("published", "on_papers_gpu", "predicted", "measured")
    return {name: getattr(one, name) for name in names}


def _claim_record(one: Finding, gpu: str) -> dict[str, Any]:
    ratios = _ratios(one) | {f"on_{name}": ratio for name, ratio in one.on_other_gpus.items()}
    about = {"gpu": gpu, "topic": one.topic.title, "claim": one.claim.title, "papers_gpu": one.topic.gpu}
    return about | {name: ratio and ratio.value for name, ratio in ratios.items()} | {"verdict": one.verdict}


def _ratio(ratio: Ratio | None, finding: Finding | None = None) -> str:
    """With both costs, where the paper gives both."""
    if ratio is None:
        return "-"
    value = f"{ratio.value:.2f}" if ratio.value < 10 else digits(ratio.value)
    if not (ratio.costs and finding and finding.published and finding.published.costs):
        return value
    readable = duration if finding.claim.quantity == "time_us" else size
    return f"{value} ({' / '.join(readable(cost) for cost in ratio.costs)})"


def _section(
    name: str, title: str, text: str, lines: Sequence[Any], columns: dict[str, str], figures: str = ".1f"
) -> Section:
    """`columns` are the fields of the dataclasses in `lines` to show, each with its title."""

    def cell(value: object) -> str:
        return "-" if value is None else format(value, figures if isinstance(value, float) else "")

    rows = [[cell(getattr(line, field)) for field in columns] for line in lines]
    return Section(name, title, text, list(columns.values()), rows, [asdict(line) for line in lines])


def _print_tables(sections: Sequence[Section]) -> None:
    for index, section in enumerate(sections):
        if index:
            say()
        say(section.title, style="bold")
        say(section.text)
        header, rows = section.header, section.rows
        if section.name == "claims":  # a terminal has room for the ratios alone
            header = [title.replace("predicted, ", "") for title in header]
            rows = [[title, *(cell.partition(" (")[0] for cell in cells)] for title, *cells in rows]
        print_table(header, rows)
    if any(section.name == "claims" for section in sections):
        say()
        say(CLAIMS_INTRODUCTION, " Columns that name a GPU are predictions.")


def _markdown(runs: SavedRuns, sections: Sequence[Section]) -> Iterator[str]:
    cards = ", and on ".join(report.versions for report in runs.reports("claims"))
    yield "# The papers' claims, put to the test\n"
    verdicts = Counter(record["verdict"] for section in sections for record in section.records)
    yield (
        f"Of the published figures that we could measure, {verdicts['holds']} hold, "
        f"{verdicts['smaller']} are smaller and {verdicts['fails']} fail.\n"
    )
    yield CLAIMS_INTRODUCTION + "\n"
    yield f"Measured on {cards}. This page is the output of `tilecast validate --claims --format markdown`."
    for section in sections:
        yield f"\n## {section.title}\n\n{section.text}\n"
        yield markdown_table(section.header, section.rows)
