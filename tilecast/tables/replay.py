"""Replay a benchmark's load in the simulation, and put the prediction beside what was measured."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

from tilecast.errors import InputError, require_sizes
from tilecast.explain import results
from tilecast.explain.results import Record
from tilecast.hw_profiles import Gpu
from tilecast.model.inputs import INPUTS
from tilecast.model.inputs.keywords import among
from tilecast.model.llm import load_model, model_names
from tilecast.serving import simulation
from tilecast.serving.simulation import Simulation, Traffic, TrafficOptions
from tilecast.serving.simulation.calls import read_plan
from tilecast.tables.answers import gpu_record
from tilecast.tables.benchmarks import Benchmark
from tilecast.tables.kinds import SERVER
from tilecast.tables.settled import as_cell

# What a benchmark may have measured. The first that it has gives its error_pct.
FIGURES = (
    "latency_s",
    *(f"{name}{at}_ms" for name in ("tpot", "ttft", "itl") for at in ("", "_p50", "_p99")),
    "tokens_per_s",
)


@dataclass(frozen=True)
class Replay:
    benchmark: Benchmark
    given: Mapping[str, Any]  # the file's arguments, and then the flags
    traffic: Traffic
    notes: tuple[str, ...]

    def run(self, gpu: Gpu) -> Simulation:
        try:
            return simulation.run(read_plan(self.given["model"], gpu, self.given), self.traffic)
        except InputError as error:
            raise InputError(f"{self.benchmark.name}: {error}") from None

    def ratios(self, run: Simulation) -> dict[str, float]:
        """Predicted over measured."""
        measured = self.benchmark.measured
        return {
            key: getattr(run, key) / measured[key] for key in FIGURES if key in measured and getattr(run, key)
        }

    def record(self, run: Simulation) -> Record:
        record: Record = {"run": self.benchmark.name} | gpu_record(run.deployment.gpu)
        record |= {name: as_cell(self.given.get(name)) for name in SERVER.defaults}
        record |= SERVER.settled(run) | results.read(SERVER.results, run)
        record |= {f"measured_{key}": self.benchmark.measured.get(key) for key in FIGURES}
        return record | {"error_pct": next((100 * (ratio - 1) for ratio in self.ratios(run).values()), None)}


def replay_of(benchmark: Benchmark, flags: Mapping[str, Any]) -> Replay:
    """A flag wins over the file, which often knows its model only by a name of its owner's."""
    if stray := [name for name in flags if name not in SERVER.defaults or name == "trace"]:
        raise InputError(f"`{stray[0]}` does not apply to a benchmark's result")
    stated = dict(benchmark.given)
    if flags.keys() & {"rate", "concurrency"}:
        stated = {name: value for name, value in stated.items() if name not in ("rate", "concurrency")}
    try:
        own = {
            name: INPUTS[name].checked(_taken(name, stated[name])) for name in stated.keys() - flags.keys()
        }
        if benchmark.backend and "engine" not in {*own, *flags}:
            raise InputError(
                f"its backend, {benchmark.backend!r}, is not an engine that tilecast knows; "
                "give the nearest as `engine`"
            )
        given = {"engine": "vllm", **own, **flags}
        if "model" not in given:
            raise InputError("the file names no model; give it with --model")
        if "model" not in flags:
            given["model"] = _model(given["model"])
        traffic = _traffic(benchmark, given, flags)
    except InputError as error:
        raise InputError(f"{benchmark.name}: {error}") from None
    notes = [*benchmark.notes, *traffic.notes]
    if "engine" not in {*own, *flags}:
        notes.append("The file does not name its server, so it runs as vLLM unless you give `engine`.")
    if "tp" not in given:
        notes.append(
            "The file does not say how the model was split, so it runs on one GPU unless you give `tp`."
        )
    if changed := [name for name in flags if stated.get(name, flags[name]) != flags[name]]:
        notes.append(f"Your flags replace what the file says of: {', '.join(changed)}.")
    return Replay(benchmark, given, traffic, tuple(notes))


def _taken(name: str, value: Any) -> Any:
    return value if name.endswith("_len") and isinstance(value, str) else INPUTS[name].take(str(value))


def _model(name: str) -> str:
    """An id such as Qwen/Qwen3-0.6B, or a folder on the server, may end in a preset's name."""
    if not Path(name).exists() and (last := name.rstrip("/").rpartition("/")[2].lower()) in model_names():
        return last
    try:
        load_model(name)
    except InputError as error:
        raise InputError(f"give --model, since the file's own could not be read: {error}") from None
    return name


def _traffic(benchmark: Benchmark, given: dict[str, Any], flags: Mapping[str, Any]) -> Traffic:
    if lengths := benchmark.lengths:
        require_sizes(input_len=max(lengths)[0], output_len=max(pair[1] for pair in lengths))
        given["requests"] = flags.get("requests", len(lengths))
    traffic = simulation.read_traffic(**among(TrafficOptions, given))
    requests = list(traffic.requests)
    for number, (one, (input_len, output_len)) in enumerate(zip(requests, cycle(lengths), strict=False)):
        requests[number] = one._replace(
            input_len=one.input_len if "input_len" in flags else input_len,
            output_len=one.output_len if "output_len" in flags else output_len,
        )
    if benchmark.evenly_spaced and "rate" in given:
        requests = [one._replace(arrival_s=number / given["rate"]) for number, one in enumerate(requests)]
    return replace(traffic, requests=tuple(requests))
