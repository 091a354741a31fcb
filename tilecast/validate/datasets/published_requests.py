"""Other people's timings of whole requests, which set the serving engines' host costs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.constants import HostCosts
from tilecast.model.inputs.keywords import among
from tilecast.model.llm import load_model
from tilecast.model.llm.deployment import Deployment, Options, deploy
from tilecast.model.llm.operations import Part, fullest_share
from tilecast.model.llm.step import Step, time_step
from tilecast.serving import simulation
from tilecast.serving.requests import Serving, read_requests
from tilecast.serving.server import Server
from tilecast.tables.read import Row, open_table, read_rows
from tilecast.validate.datasets.cases import Elapsed, request_time
from tilecast.validate.fit.solver import Case

# Its DeepSeek kernels took several times as long as those of a year later.
EARLY_KERNELS = ("dstack-r1",)
DRAWN_SHARE = 0.9  # InferenceMAX draws lengths from 80 to 100% of the nominal ones
GPQA_PROMPT, CHAT_PROMPT = 256, 512  # assumed, since ML.ENERGY does not publish its prompts' lengths
DENSE_WEIGHT = 3.0  # they are fewer, and no guess at routing comes between them and the host's costs
TURNS = 2  # requests that each client of a simulated closed loop sends
MOST_SIMULATED_CLIENTS = 512


def request_cases(folder: Path) -> Iterator[Case]:
    """Of the folder's end_to_end.csv and serving/runs.csv."""
    if (path := folder / "end_to_end.csv").is_file():
        for row in read_rows(path):
            if row.gpu and row.measured.keys() & {"tpot_ms", "latency_s"}:
                yield _case(row, row.gpu)
    for row, latency_s in closed_loops(folder):
        assert row.gpu
        kind, weight = ("experts", 1.0) if load_model(row.arguments["model"]).moe else ("dense", DENSE_WEIGHT)
        label, fold = f"latency of closed loops, {kind}", row.arguments["model"]
        yield Case(
            row.gpu.name,
            _Latency(row),
            1e6 * latency_s,
            label,
            fold,
            "published",
            True,
            weight,
            scope="request",
        )
    yield from _other_loads(folder)


def closed_loops(folder: Path) -> Iterator[tuple[Row, float]]:
    """Each sound closed loop whose cache has room, and its latency in seconds."""
    for row, notes in _runs(folder):
        if (gpu := row.gpu) and not row.error and row.arguments["mode"] == "serving":
            batch = max(1, round(float(notes.get("mean_concurrency", row.arguments["batch"]))))
            row = row.with_arguments(batch=batch)
            if _server(row, gpu).memory(batch).fits:
                yield row, _latency_s(row)


class _Latency:
    """A closed loop's latency. A fit of host costs asks for it often, so its steps are timed only once."""

    def __init__(self, row: Row) -> None:
        self._row = row
        self._bare: Gpu | None = None
        self._steps: dict[tuple[tuple[Part, ...], float], Step] = {}
        self._known: dict[HostCosts | None, Elapsed] = {}

    def __call__(self, gpu: Gpu) -> Elapsed:
        engine = self._row.arguments["engine"]
        if not (self._bare and self._bare.measured is gpu.measured and self._bare.kernels is gpu.kernels):
            self._bare = gpu.model_copy(update={"host": {}})
            self._steps, self._known = {}, {}
        if (costs := gpu.host.get(engine)) not in self._known:
            server = _server(self._row, gpu)
            server.step = partial(self._step, server.deployment)
            self._known[costs] = Elapsed(server.timing(self._row.arguments["batch"]).latency_us)
        return self._known[costs]

    def _step(self, deployment: Deployment, *parts: Part, in_a_row: float = 1) -> Step:
        gpu, engine = deployment.gpu, deployment.engine
        assert self._bare and engine
        if (parts, in_a_row) not in self._steps:
            bare = _server(self._row, self._bare).deployment
            self._steps[parts, in_a_row] = time_step(bare, *parts, in_a_row=in_a_row)
        step = self._steps[parts, in_a_row]
        sequences = sum(part.batch for part in fullest_share(parts, deployment.attention_groups))
        counts = {"layer_us": deployment.model.layers, "sequence_us": sequences}
        added_us = sum(
            n * (engine.host_us(gpu, cost) - engine.host_us(self._bare, cost)) for cost, n in counts.items()
        )
        return replace(step, time_us=step.time_us + added_us)


def _server(row: Row, gpu: Gpu) -> Server:
    layout, serving = among(Options, row.arguments), among(Serving, row.arguments)
    return Server(deploy(row.arguments["model"], gpu, **layout), read_requests(**serving))


def _runs(folder: Path) -> Iterator[tuple[Row, dict[str, str]]]:
    """The rows that are not suspect, with their notes. Those of loads that `generate` lacks have an error."""
    if not (path := folder / "serving" / "runs.csv").is_file():
        return
    with open_table(path) as table:
        for row in table:
            pairs = (note.strip().partition("=") for note in row.cells["notes"].split(";"))
            notes, given = {key: value for key, _, value in pairs}, row.arguments
            if (
                "suspect" in notes
                or row.cells["source"] in EARLY_KERNELS
                or not given.keys() >= {"model", "engine"}
            ):
                continue
            # NVIDIA's checkpoints state an fp8 cache, and these rows leave it unsaid.
            narrow = given["weight_dtype"] == "nvfp4" or (given["engine"], given["weight_dtype"]) == (
                "trtllm",
                "fp8",
            )
            yield row.with_arguments(kv_dtype=given.get("kv_dtype", "fp8" if narrow else "bf16")), notes


def _latency_s(row: Row) -> float:
    measured, later_tokens = row.measured, row.arguments["output_len"] - 1
    return float(
        measured.get("latency_s") or (measured["ttft_ms"] + later_tokens * measured["tpot_ms"]) / 1e3
    )


def _other_loads(folder: Path) -> Iterator[Case]:
    """These are only scored. A case holds an energy or a time per token as if it were a latency."""
    for row, notes in _runs(folder):
        assert row.gpu
        mode, measured = row.cells["mode"], row.measured
        if mode == "disagg" and row.arguments["batch"] <= MOST_SIMULATED_CLIENTS:
            label, predict, value = (
                "latency with separate prefill",
                partial(_disaggregated, row, notes),
                1e6 * _latency_s(row),
            )
        elif mode == "steady":
            label, predict, value = (
                "energy per token",
                partial(_energy, row, notes),
                float(row.cells["energy_j_per_token"]),
            )
        elif mode in ("offline", "static") and not row.gpu.has("async_mma") and row.gpu.has("cuda"):
            label, predict, value = (
                f"time per token, {mode}",
                partial(_batch, row),
                1e6 / measured["tokens_per_s"],
            )
        else:
            continue
        with suppress(InputError):  # it does not fit in memory as we count it
            predict(row.gpu)
            yield Case(
                row.gpu.name,
                predict,
                value,
                label,
                row.arguments["model"],
                "published",
                False,
                scope="request",
            )


def _disaggregated(row: Row, notes: dict[str, str], gpu: Gpu) -> Elapsed:
    given, layout = row.arguments, among(Options, row.arguments)
    own: dict[str, Any] = {"tp": int(notes["prefill_tp"]), "ep": int(notes.get("prefill_ep", 1))}
    prefill: dict[str, Any] = layout | own | {"dp_attention": notes.get("prefill_dp_attention") == "true"}
    plan = simulation.Plan(
        deploy(given["model"], gpu, **layout),
        replicas=int(notes["decode_workers"]),
        prefill=deploy(given["model"], gpu, **prefill),
        prefill_replicas=int(notes["prefill_workers"]),
    )
    lengths = {name: given[name] for name in ("input_len", "output_len")}
    traffic = simulation.read_traffic(concurrency=given["batch"], requests=TURNS * given["batch"], **lengths)
    return Elapsed(1e6 * simulation.run(plan, traffic).latency_s)


def _energy(row: Row, notes: dict[str, str], gpu: Gpu) -> Elapsed:
    """In a step, the mean generated context is half of the token-weighted length."""
    input_len = GPQA_PROMPT if "gpqa" in row.cells["source"] else CHAT_PROMPT
    lengths = {"input_len": input_len, "output_len": int(notes["token_weighted_output_len"])}
    run = _server(row.with_arguments(mode="serving", **lengths), gpu).run(row.arguments["batch"])
    return Elapsed(run.watts / run.tokens_per_s_per_gpu)


def _batch(row: Row, gpu: Gpu) -> Elapsed:
    """As many of the prompts run at once as the cache holds."""
    server = _server(row.with_arguments(mode="serving"), gpu)
    if not (room := server.memory(1).max_batch):
        raise InputError("the model does not fit")
    return Elapsed(1e6 / server.run(min(room, row.arguments["batch"])).tokens_per_s)


def _case(row: Row, gpu: Gpu) -> Case:
    source = row.cells["source"]
    if source == "aic-serving":
        # It names no cache type, but starts to queue just where a 16-bit cache would be full.
        # Nor does it name its release, which we take to be that of NVIDIA's own rows in the same table.
        lengths = {name: round(DRAWN_SHARE * row.arguments[name]) for name in ("input_len", "output_len")}
        row = replace(row, arguments={"kv_dtype": "bf16", **row.arguments, **lengths, "engine": "vllm-0.12"})
    key, title = ("tpot_ms", "TPOT") if "tpot_ms" in row.measured else ("latency_s", "latency")
    label, fold = f"{title}, {source}", row.arguments["model"]
    return Case(gpu.name, *request_time(row, key), label, fold, "published", fitted=False, scope="request")
