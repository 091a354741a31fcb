"""Our runs of a real server, replayed request by request. They set its host's costs."""

import csv
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tilecast.grouping import grouped
from tilecast.hw_profiles import Gpu
from tilecast.serving.simulation import Request, Traffic, run
from tilecast.serving.simulation.calls import read_plan
from tilecast.serving.simulation.replica import Replica
from tilecast.validate.datasets.cases import RECORDED, Elapsed
from tilecast.validate.fit.case import Case

# Each figure's label and its weight in the fit. A tail is one or two requests or steps, so it is noisy.
FIGURES = {
    "ttft_ms": ("TTFT", 1.0),
    "ttft_p99_ms": ("p99 TTFT", 0.3),
    "tpot_ms": ("TPOT", 1.0),
    "itl_p99_ms": ("p99 ITL", 0.3),
    "latency_s": ("latency", 0.5),
    "tokens_per_s": ("throughput", 0.5),
}


@dataclass(frozen=True, eq=False)
class Replay:
    model: str
    options: dict[str, Any]  # as `simulate` takes them
    traffic: Traffic
    kv_tokens: int  # where the run set the size of its cache


def replay_cases() -> Iterator[Case]:
    """A case holds each figure as if it were a time. A model's runs leave the fit together."""
    for path in sorted(RECORDED.glob("*/servers/runs.csv")):
        sent = grouped(_rows(path.with_name("requests.csv")), lambda row: row["run"])
        for row in _rows(path):
            traffic = Traffic(tuple(map(_request, sent[row["run"]])), int(row["concurrency"] or 0) or None)
            config = path.with_name("models") / f"{row['model']}.json"  # of those that are not built in
            options = {"engine": row["engine"], **tomllib.loads(row["options"].replace(";", "\n"))}
            model = str(config) if config.is_file() else row["model"]
            replay = Replay(model, options, traffic, int(row["kv_tokens"] or 0))
            server = "simulated server with a draft" if "draft" in options else "simulated server"
            for key, (title, weight) in FIGURES.items():
                predict, label = partial(_figure, replay, key), f"{server}, {title}"
                yield Case(
                    row["gpu"], predict, float(row[key]), label, row["model"], weight=weight, scope="replay"
                )


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def _request(row: dict[str, str]) -> Request:
    prefix = ((row["prefix_id"], int(row["prefix_len"])),) if row["prefix_id"] else ()
    return Request(float(row["arrival_s"]), int(row["input_len"]), int(row["output_len"]), prefix)


def _figure(replay: Replay, key: str, gpu: Gpu) -> Elapsed:
    return Elapsed(_figures(replay, gpu)[key])


@lru_cache(maxsize=16384)  # a run has several figures, and every fold starts from the same priors
def _figures(replay: Replay, gpu: Gpu) -> dict[str, float]:
    plan = read_plan(replay.model, gpu, replay.options)
    if replay.kv_tokens:
        spare = Replica(plan, plan.deployment, replay.kv_tokens).memory
        fraction = plan.deployment.memory_fraction - spare.free_bytes / spare.capacity_bytes
        plan = replace(plan, deployment=replace(plan.deployment, given_fraction=fraction))
    simulation = run(plan, replay.traffic)
    return {key: getattr(simulation, key) for key in FIGURES}
