"""Write a refit's errors into the accuracy page, between its markers."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean, median

from tilecast import plots
from tilecast.errors import InputError
from tilecast.files import read_text, write_text
from tilecast.grouping import grouped
from tilecast.hw_profiles import load_gpu
from tilecast.tables.read import read_rows
from tilecast.tables.write import markdown_table
from tilecast.validate.datasets.cases import RECORDED, Elapsed
from tilecast.validate.fit.solver import Scored
from tilecast.validate.scores.accuracy import coverage, scores
from tilecast.validate.scores.counters import counter_scores

LEAST_ROWS = 5
MANY_ROWS = 20  # the share of fewer that a range holds is mostly chance
# `validate` prints the labels as they are, and scripts may match them, so only the page respells them.
SPELLINGS = {
    r"^(naive|tiled|mma|wgmma|split-kv|unified-max|paged|gemv|flat(?:-double)?)\b": r"our `\1`",
    "^fa2": "FA2",
    "^fa3": "FA3",
    "^flashinfer": "FlashInfer",
    "^flashmla MLA": "FlashMLA",
    "^cudnn": "cuDNN",
    "^cublas": "cuBLAS",
    "^cutlass": "CUTLASS",
    "^deepgemm GEMM": "DeepGEMM",
    "^machete": "Machete",
    "^marlin": "Marlin",
    "^triton": "Triton",
    "several query tokens": "multi-token decode",
    "sliding window": "sliding-window prefill",
    "^all(gather|reduce)": r"all-\1",
    "^alltoall": "all-to-all",
    "^reducescatter": "reduce-scatter",
    "^latency": "request latency",
    r"\bus\b": "µs",
}


def rewrite(page: Path, scored: Sequence[Scored], winners: str = "") -> None:
    """Sections for which this refit had no timings stay as they are."""
    text = read_text(page)
    own = [row for row in scored if row.case.evidence == "measured"]
    published = [row for row in scored if row.case.evidence == "published"]
    steering = {row.case.label for row in published if row.case.fitted and row.case.weight >= 1}
    sections = {
        "measured": _errors(own),
        "published": _errors([row for row in published if row.case.label in steering]),
        "others": _errors([row for row in published if row.case.label not in steering]),
        "ranges": _ranges(own),
        "counters": _counters(),
        "winners": winners,
    }
    for name, section in sections.items():
        found = re.search(f"<!-- {name} -->\n(.*?)<!-- /{name} -->", text, re.DOTALL)
        if not found:
            raise InputError(f"`page`: {page} has no <!-- {name} --> section")
        if section:
            text = text[: found.start(1)] + section + text[found.end(1) :]
    write_text(page, text)
    if own:
        _plot(
            [row for row in own if not isinstance(row.result, Elapsed)],
            page.parent / "images" / "accuracy.png",
        )


def amend(page: Path, scored: Sequence[Scored]) -> None:
    """After a refit of some families or GPUs, only the lines whose every row it scored."""
    text = read_text(page)
    for line in _errors(scored).splitlines()[2:]:
        gpu_label_rows = line.partition(" **")[0]
        text = "".join(
            f"{line}\n" if old.startswith(gpu_label_rows) else old for old in text.splitlines(True)
        )
    write_text(page, text)


def _spelt(label: str) -> str:
    for pattern, spelling in SPELLINGS.items():
        label = re.sub(pattern, spelling, label)
    return label


def _errors(scored: Sequence[Scored]) -> str:
    header = ("GPU", "timings", "rows", "error %", "bias %", "rated roofline %", "fitted roofline %")
    rows = [
        (line.gpu, line.label, line.rows, f"**{line.error_pct:.1f}**", f"{line.bias_pct:+.1f}", *baselines)
        for line in scores(scored)
        if line.rows >= LEAST_ROWS
        for baselines in [(line.rated_roofline_pct, line.fitted_roofline_pct)]
    ]
    return _table(header, rows)


def _ranges(own: Sequence[Scored]) -> str:
    rows = []
    for gpu, checked in sorted(grouped(coverage(own), lambda one: one[0].case.gpu).items()):
        lines = grouped(checked, lambda one: one[0].case.label)
        shares = {label: mean(one[1] for one in its) for label, its in lines.items() if len(its) >= MANY_ROWS}
        worst = min(shares, key=shares.__getitem__)
        overall = 100.0 * mean(one[1] for one in checked), 100 * median(one[2] for one in checked)
        rows.append((gpu, *overall, worst, 100.0 * shares[worst]))
    header = "GPU", "timings inside the range %", "median width, % of the time", "lowest line", "inside %"
    return _table(header, rows)


def _counters() -> str:
    readings = [row for path in sorted(RECORDED.glob("*/counters*.csv")) for row in read_rows(path)]
    errors, exact = ("HBM reads %", "L2 bytes %", "SRAM bytes %"), ("blocks right %", "occupancy right %")
    header = "GPU", "kernel", "rows", *errors, *exact
    return _table(header, [vars(score).values() for score in counter_scores(readings)])


def _table(header: Sequence[str], rows: Sequence[Iterable[object]]) -> str:
    """Each row starts with a GPU's name."""

    def cell(value: object) -> str:
        return "-" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)

    lines = [[load_gpu(gpu).label, *map(_spelt, rest)] for gpu, *rest in (map(cell, row) for row in rows)]
    return markdown_table(header, lines) + "\n" if rows else ""


def _plot(own: Sequence[Scored], path: Path) -> None:
    # A label starts with its kernel's name, and a step's ends with "step".
    kernels = ["model step" if row.case.label.endswith("step") else row.case.label.split()[0] for row in own]
    figure = plots.predicted_against_measured(
        [row.held_out_us for row in own],
        [row.case.measured_us for row in own],
        [_spelt(kernel).replace("`", "") for kernel in kernels],
        [load_gpu(row.case.gpu).label for row in own],
        subtitle="Each row is predicted by a fit that left out its head layout, weight shape or model",
    )
    plots.save(figure, path)
