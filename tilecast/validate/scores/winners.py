"""On published pairs of GPUs: how often the winner is right, and the spreads behind `win_probability`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
import tomlkit
from scipy.optimize import least_squares

from tilecast.files import read_text, write_text
from tilecast.grouping import grouped
from tilecast.hw_profiles import Gpu
from tilecast.serving.confidence import SPREADS_FILE, SURE, class_of, win_probabilities
from tilecast.tables.write import markdown_table
from tilecast.validate.datasets.published_requests import closed_loops

SHARED = ("model", "engine", "weight_dtype", "input_len", "output_len", "batch")
OWN = ("gpu", "gpus", "tp", "pp", "ep", "dp_attention")
CLASSES = ("measured", "other")
PRIOR = 0.05
MARGINS = np.geomspace(0.01, 1, 16)  # predicted leads, as logs, at which the probabilities are scored
BANDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)

Spreads = Mapping[str, float]


class Run(NamedTuple):
    """Its throughputs are per GPU."""

    question: tuple[object, ...]  # all that two runs must share to be a pair
    model: str
    gpu: Gpu
    predicted: float
    measured: float


class Pair(NamedTuple):
    """Its leads are logs of ratios, of the GPU that is predicted to win over the other."""

    model: str
    classes: tuple[str, ...]
    predicted: float
    measured: float


def published_runs(folder: Path, gpus: Mapping[str, Gpu]) -> Iterator[Run]:
    """The closed loops, as these GPUs predict them. Of several runs of one set-up, the last in the table."""
    loops = {tuple(row.cells[name] for name in SHARED + OWN): (row, s) for row, s in closed_loops(folder)}
    for key, (row, latency_s) in loops.items():
        assert row.gpu
        run = row.predict(gpus[row.gpu.name])
        measured = run.tokens_per_s_per_gpu * run.latency_s / latency_s
        yield Run(key[: len(SHARED)], row.cells["model"], row.gpu, run.tokens_per_s_per_gpu, measured)


def pairs_of(runs: Iterable[Run]) -> Iterator[Pair]:
    for alike in grouped(runs, lambda run: run.question).values():
        for one, other in combinations(sorted(alike, key=lambda run: -run.predicted), 2):
            if one.gpu.name != other.gpu.name:
                leads = math.log(one.predicted / other.predicted), math.log(one.measured / other.measured)
                yield Pair(one.model, tuple(sorted(map(class_of, (one.gpu, other.gpu)))), *leads)


def fit_spreads(pairs: Sequence[Pair]) -> dict[str, float]:
    """The least Brier score over MARGINS, since prices can put any pair at any margin."""
    groups = grouped(pairs, lambda pair: pair.classes)
    held = {
        key: [mean(_holds(pair, lead) for pair in its) for lead in MARGINS] for key, its in groups.items()
    }

    def residuals(logs: np.ndarray) -> list[float]:
        spreads = dict(zip(CLASSES, np.exp(logs), strict=True))
        return [
            math.sqrt(len(groups[key])) * (_stated(key, lead, spreads) - share)
            for key in groups
            for lead, share in zip(MARGINS, held[key], strict=True)
        ]

    logs = least_squares(residuals, [math.log(PRIOR)] * len(CLASSES)).x
    return {name: float(f"{math.exp(log):.3g}") for name, log in zip(CLASSES, logs, strict=True)}


def save_spreads(spreads: Spreads) -> None:
    document = tomlkit.parse(read_text(SPREADS_FILE))
    document.update(spreads)
    write_text(SPREADS_FILE, tomlkit.dumps(document))


def section(pairs: Sequence[Pair]) -> str:
    """For the accuracy page. Each pair is judged by spreads that were fitted without its model.

    It is empty with fewer than two models.
    """
    by_model = grouped(pairs, lambda pair: pair.model)
    if len(by_model) < 2:
        return ""
    blind = {model: fit_spreads([pair for pair in pairs if pair.model != model]) for model in by_model}
    calls = [(_stated(pair.classes, pair.predicted, blind[pair.model]), pair.measured > 0) for pair in pairs]
    sure = [call for call in calls if call[0] >= SURE]
    moved = [
        (stated, _holds(pair, lead))
        for (model, classes), its in grouped(pairs, lambda pair: (pair.model, pair.classes)).items()
        for lead in MARGINS
        for stated in [_stated(classes, lead, blind[model])]
        for pair in its
    ]
    rows = [_row("as published", "any", calls), _row("as published", f"{SURE:.0%} or more", sure)]
    bands = grouped(moved, lambda call: int(np.searchsorted(BANDS[1:-1], call[0])))
    rows += [_row("moved", f"{BANDS[i]:.0%} to {BANDS[i + 1]:.0%}", bands[i]) for i in sorted(bands)]
    header = "lead", "`win_probability`", "cases", "mean stated %", "winner right %"
    counts = f"There are {len(pairs):,} pairs, of {len(by_model)} models."
    return f"{counts}\n\n{markdown_table(header, filter(None, rows))}\n"


def _row(lead: str, band: str, calls: Sequence[tuple[float, float]]) -> list[str]:
    shares = [f"{100 * mean(column):.1f}" for column in zip(*calls, strict=True)]
    return [lead, band, f"{len(calls):,}", *shares] if calls else []


def _stated(classes: Sequence[str], lead: float, spreads: Spreads) -> float:
    return win_probabilities([math.exp(lead), 1], [spreads[name] for name in classes])[0]


def _holds(pair: Pair, lead: float) -> float:
    """Whether such a lead would outlast the pair's error, with either GPU ahead by turns."""
    return 1.0 if abs(pair.predicted - pair.measured) < lead else 0.5
