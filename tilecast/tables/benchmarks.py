"""Read the result files of `vllm bench serve`, SGLang's bench_serving, AIPerf and GuideLLM."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilecast.errors import InputError
from tilecast.files import read_text
from tilecast.readable import counted

SUFFIXES = (".json", ".jsonl")
MAX_BYTES = 2**29
TOOLS = "vllm bench serve, SGLang's bench_serving, AIPerf or GuideLLM"
# Of SGLang's server_info.
_SERVER_KEYS = {
    "tp_size": "tp",
    "pp_size": "pp",
    "ep_size": "ep",
    "chunked_prefill_size": "chunk_size",
    "max_running_requests": "max_seqs",
    "mem_fraction_static": "memory_fraction",
}
# How a benchmark's `backend` starts, and the engine that it stands for.
_BACKENDS = {"vllm": "vllm", "sglang": "sglang", "trt": "trtllm", "tensorrt": "trtllm"}
_SPACE = re.compile(r"\s*")


@dataclass
class Benchmark:
    """One run. None stands for what its file does not say."""

    given: dict[str, Any]  # as `simulate`'s arguments
    measured: dict[str, Any]  # under `simulate`'s keys
    lengths: list[tuple[int, int]] = field(default_factory=list)  # each request's input and output, if kept
    evenly_spaced: bool = False
    backend: str = ""  # the server, if the file names one
    notes: list[str] = field(default_factory=list)
    name: str = ""


def is_benchmark(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_benchmarks(path: Path) -> list[Benchmark]:
    text, runs = read_text(path, MAX_BYTES), list[Benchmark]()
    try:
        for document in _documents(text):
            for run in _runs(document):
                runs.append(_settled(run))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: it is not JSON ({error.msg})") from None
    except RecursionError:
        raise InputError(f"{path}: values are nested too deeply for a benchmark's result") from None
    except InputError as error:
        raise InputError(f"{path}, run {len(runs) + 1}: {error}") from None
    if not runs:
        raise InputError(f"{path} holds no runs")
    for number, run in enumerate(runs, 1):
        run.name = f"{path.name}, run {number}" if len(runs) > 1 else path.name
    return runs


def _documents(text: str) -> Iterator[Any]:
    """These tools append each run to the file."""
    decoder, end = json.JSONDecoder(), 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        document, end = decoder.raw_decode(text, start)
        yield from document if isinstance(document, list) else [document]


def _runs(document: Any) -> Iterator[Benchmark]:
    if isinstance(runs := _at(document, "benchmarks"), list):
        yield from map(_guidellm, runs)
    elif _at(document, "input_sequence_length") is not None:
        yield _aiperf(document)
    elif _at(document, "total_input_tokens") is not None:
        yield _bench_serve(document)
    else:
        raise InputError(f"this is not the summary that {TOOLS} writes")


def _bench_serve(run: dict[str, Any]) -> Benchmark:
    """SGLang's benchmark began as a copy of vLLM's, and they still share most keys."""
    count = _needed(run, "completed")
    if math.isnan(_float(run.get("request_rate"))):  # both always write it, so no rate is not "no limit"
        raise InputError(f"request_rate must be a number or inf, not {str(run.get('request_rate'))[:40]!r}")
    backend = "sglang" if run.get("server_info") else _name(run, "backend")
    given = {
        "model": _at(run, "model_id") or _at(run, "server_info", "model_path"),
        "engine": next((engine for start, engine in _BACKENDS.items() if backend.startswith(start)), None),
        "requests": count,
        "rate": _number(run, "request_rate"),
        "concurrency": _number(run, "max_concurrency"),
        "input_len": _needed(run, "total_input_tokens") / count,
        "output_len": _needed(run, "total_output_tokens") / count,
    }
    measured = {
        f"{name}{ours}_ms": _number(run, f"{theirs}_{name}_ms")
        for name in ("ttft", "tpot", "itl")
        for ours, theirs in (("", "mean"), ("_p50", "median"), ("_p99", "p99"))
    }
    latency_ms = _number(run, "mean_e2el_ms") or _number(run, "mean_e2e_latency_ms")
    measured |= {
        "latency_s": latency_ms and latency_ms / 1e3,
        "tokens_per_s": _number(run, "output_throughput"),
    }
    result = Benchmark(
        given, measured, backend="" if backend.startswith("openai") else backend
    )  # only an API
    _read_lengths(run, result)
    if (_number(run, "burstiness") or 1) != 1 and given["rate"]:
        result.notes.append("Its burstiness is not replayed: arrivals are Poisson.")
    if run.get("ramp_up_strategy"):
        result.notes.append("Its rate ramped up, which is not replayed; give `rate` for a steady one.")
    _read_server(_at(run, "server_info"), result)
    _note_failures(_number(run, "failed"), result)
    return result


def _read_lengths(run: dict[str, Any], result: Benchmark) -> None:
    given, dataset = result.given, _name(run, "dataset_name")
    if run.get("input_lens") or run.get("output_lens"):
        try:
            pairs = zip(map(int, run["input_lens"]), map(int, run["output_lens"]), strict=True)
            result.lengths = [pair for pair in pairs if min(pair) >= 1]
        except (KeyError, TypeError, ValueError, OverflowError):
            raise InputError("input_lens and output_lens must be lists of as many whole numbers") from None
    elif "random_range_ratio" in run and dataset in ("random", "random-ids"):  # SGLang draws from below
        for name in ("input_len", "output_len"):
            if given[name] < 0.99 * (most := _needed(run, f"random_{name}")):
                given[name] = f"uniform:{max(1, round(2 * given[name] - most))}:{round(most)}"
    else:
        whose = f"the lengths in its data set, {dataset!r}," if dataset else "its lengths"
        result.notes.append(
            f"The file does not say how {whose} vary, so every request has the mean "
            "unless `input_len` and `output_len` give distributions."
        )


def _read_server(server: Any, run: Benchmark) -> None:
    given = run.given
    given |= {ours: _number(server, theirs, signed=True) for theirs, ours in _SERVER_KEYS.items()}
    if _at(server, "enable_dp_attention"):
        given["dp_attention"] = True
    else:
        given["replicas"] = _number(server, "dp_size")
    for theirs, ours in (("kv_cache_dtype", "kv_dtype"), ("quantization", "weight_dtype")):
        if "fp8" in _name(server, theirs):
            given[ours] = "fp8"
    if _at(server, "speculative_algorithm"):
        run.notes.append("The server speculated, which is replayed only if you give `acceptance`.")


def _aiperf(run: dict[str, Any]) -> Benchmark:
    """Its inter-token latency is a request's mean, which is our TPOT."""
    load, models = _at(run, "input_config", "loadgen"), _at(run, "input_config", "endpoint", "model_names")
    given = {
        "model": models[0] if isinstance(models, list) and models else None,
        "requests": _needed(run, "request_count", "avg"),
        "rate": _number(load, "request_rate"),
        "concurrency": _number(load, "concurrency"),
        "input_len": _spread(run, "input_sequence_length", mean="avg", deviation="std"),
        "output_len": _spread(run, "output_sequence_length", mean="avg", deviation="std"),
    }
    if not (given["rate"] or given["concurrency"]):  # it saves only the settings that were given
        given["concurrency"] = max(
            1, _needed(run, "request_throughput", "avg") * _needed(run, "request_latency", "avg") / 1e3
        )
    metrics = {"ttft": "time_to_first_token", "tpot": "inter_token_latency", "itl": "inter_chunk_latency"}
    measured = {
        f"{name}{ours}_ms": _number(run, metric, theirs)
        for name, metric in metrics.items()
        for ours, theirs in (("", "avg"), ("_p50", "p50"), ("_p99", "p99"))
    }
    for metric in *metrics.values(), "request_latency":
        if (unit := _name(run, metric, "unit")) not in ("ms", ""):
            raise InputError(f"{metric} must be in ms, not {unit!r}")
    measured["latency_s"] = _needed(run, "request_latency", "avg") / 1e3
    measured["tokens_per_s"] = _number(run, "output_token_throughput", "avg")
    pattern = _name(load, "arrival_pattern") or _name(load, "request_rate_mode")
    result = Benchmark(given, measured, evenly_spaced=pattern == "constant")
    _note_failures(_number(run, "error_request_count", "avg"), result)
    return result


def _guidellm(run: Any) -> Benchmark:
    """Its inter-token latency is our TPOT too. Its own time per output token counts the first."""
    strategy, metrics = _at(run, "config", "strategy") or _at(run, "args", "strategy"), _at(run, "metrics")
    kind = _name(strategy, "type_")
    if kind not in ("synchronous", "concurrent", "throughput", "constant", "poisson"):
        raise InputError(f"its strategy, {kind!r}, is not one that can be replayed")
    spread = {"mean": "mean", "deviation": "std_dev"}
    given = {
        "model": _at(run, "config", "backend", "model") or _at(run, "worker", "backend_model"),
        "requests": _needed(metrics, "request_latency", "successful", "count"),
        "rate": _number(strategy, "rate"),
        "concurrency": 1
        if kind == "synchronous"
        else _number(strategy, "streams") or _number(strategy, "max_concurrency"),
        "input_len": _spread(metrics, "prompt_token_count", "successful", **spread),
        "output_len": _spread(metrics, "output_token_count", "successful", **spread),
    }
    measured = {
        f"{name}{ours}_ms": _number(metrics, metric, "successful", *theirs)
        for name, metric in (("ttft", "time_to_first_token_ms"), ("tpot", "inter_token_latency_ms"))
        for ours, theirs in (
            ("", ["mean"]),
            ("_p50", ["percentiles", "p50"]),
            ("_p99", ["percentiles", "p99"]),
        )
    }
    measured["latency_s"] = _needed(metrics, "request_latency", "successful", "mean")
    measured["tokens_per_s"] = _number(metrics, "output_tokens_per_second", "successful", "mean")
    result = Benchmark(given, measured, evenly_spaced=kind == "constant")
    _note_failures(_number(metrics, "request_totals", "errored"), result)
    return result


def _settled(run: Benchmark) -> Benchmark:
    """With whole counts, and one kind of load."""
    given = {name: value for name, value in run.given.items() if value is not None}
    for name in given.keys() - {"rate", "memory_fraction"}:
        given[name] = max(1, round(given[name])) if isinstance(given[name], float) else given[name]
    run.given, run.measured = given, {key: value for key, value in run.measured.items() if value}
    if not run.measured:
        raise InputError("it holds no measured time")
    if given.keys() >= {"rate", "concurrency"}:
        reached = given["rate"] * run.measured.get("latency_s", 0) >= given["concurrency"]
        if reached:
            run.notes.append(
                "Its limit on concurrency held its rate back, so it is replayed as a closed loop."
            )
        del given["rate" if reached else "concurrency"]
    elif "rate" not in given:
        given.setdefault("concurrency", given["requests"])  # all at once
    return run


def _spread(run: Any, *path: str, mean: str, deviation: str) -> float | str:
    """A length, or the lognormal distribution that has this mean and standard deviation."""
    middle = _needed(run, *path, mean)
    sigma = math.sqrt(math.log1p(min(100, (_number(run, *path, deviation) or 0) / middle) ** 2))
    median = max(1, round(middle / math.exp(sigma**2 / 2)))
    return (
        f"lognormal:{median}:{sigma:.2f}:{max(median, round(_number(run, *path, 'max') or 100 * median))}"
        if sigma > 0.02
        else middle
    )


def _note_failures(failed: float | None, run: Benchmark) -> None:
    if failed:
        run.notes.append(f"{counted(round(failed), 'request')} failed, and only the others are replayed.")


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _name(run: Any, *path: str) -> str:
    return str(_at(run, *path) or "").strip().lower()[:40]


def _float(value: Any, otherwise: float = math.nan) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return otherwise


def _number(run: Any, *path: str, signed: bool = False) -> float | None:
    """None for 0 and for no limit. Where it is `signed`, a value below 0 is no limit too."""
    if (value := _at(run, *path)) is None:
        return None
    number = _float(value, -math.inf)
    if number < 0 and not (signed and math.isfinite(number)):
        raise InputError(f"{'.'.join(path)} must be a number of 0 or more, not {str(value)[:40]!r}")
    return number if 0 < number < math.inf else None


def _needed(run: Any, *path: str) -> float:
    if not (number := _number(run, *path)):
        raise InputError(f"{'.'.join(path)} is missing or 0, so there is no load to replay")
    return number
