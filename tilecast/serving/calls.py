"""The predictions for whole requests, with the arguments and defaults of the commands of the same names."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any, TypedDict, Unpack

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu, GpuLike, load_gpu
from tilecast.model.inputs import DEFAULTS
from tilecast.model.inputs.keywords import among, declared
from tilecast.model.inputs.ranges import ANY_GPU
from tilecast.model.llm.checkpoints.load import ModelLike, load_model
from tilecast.model.llm.deployment import Deployment, Options, Software, deploy
from tilecast.serving.comparison import Choice, Comparison, choose, rank
from tilecast.serving.fleet.sizing import size_fleet
from tilecast.serving.fleet.trials import Trials
from tilecast.serving.generation import Generation
from tilecast.serving.requests import Serving, read_requests
from tilecast.serving.search import Space, Targets, layouts, most_requests, search
from tilecast.serving.server import Server
from tilecast.serving.simulation import TrafficOptions, simulate
from tilecast.serving.simulation.calls import SimulateOptions, read_plan

COMPARED_GPUS = "a100,h100,mi300x"
SEARCHED = ("batch", "tp", "pp", "ep")

Sizes = int | Iterable[int] | None


class Fleet(Serving, total=False):
    users: int | None
    price: float | Mapping[str, float] | None


class GenerateOptions(Options, Fleet, total=False):
    batch: int | None


class Workers(TypedDict, total=False):
    replicas: int | None
    prefill_replicas: int | None
    prefill_tp: int | None
    percentile: float | None


class CompareOptions(Software, Fleet, TrafficOptions, Workers, total=False):  # type: ignore[misc]  # lengths
    gpu: GpuLike | Iterable[GpuLike] | None
    batch: Sizes
    tp: Sizes
    pp: Sizes
    ep: Sizes
    dp_attention: bool | None
    max_ttft_ms: float | None
    max_tpot_ms: float | None
    max_itl_ms: float | None


@declared()
def generate(model: ModelLike, *, gpu: GpuLike, **options: Unpack[GenerateOptions]) -> Generation:
    """Predict whole requests: time to first token (TTFT), time per output token (TPOT) and throughput."""
    given: dict[str, Any] = {"batch": DEFAULTS["batch"], **options}
    server = Server(deploy(model, gpu, **among(Options, given)), read_requests(**among(Serving, given)))
    return replace(server.run(given["batch"]), price=_price(given, load_gpu(gpu)), users=given.get("users"))


@declared("gpu", *SEARCHED, mode="serving", engine="vllm")
def compare(model: ModelLike, **options: Unpack[CompareOptions]) -> Comparison:
    """The best set-up on each GPU, ranked; by default on an A100, an H100 and an MI300X.

    It searches whichever of the batch and the layout is not given, and tries each of a list of values.
    With `rate` or `trace`, it sizes a fleet for that traffic, and the targets hold at `percentile`.
    `engine="none"` leaves an engine's costs out.
    """
    given: dict[str, Any] = dict(options)
    trials = _trials(given)
    targets = trials.targets if trials else _targets(given)
    loaded = load_model(model)
    sizes = {name: sorted(set(given.get(name, ()))) for name in SEARCHED}
    space = Space(dp_attention=given.get("dp_attention"), **sizes)
    if given.get("weight_bytes") and len(space.tp) != 1:
        raise InputError("`weight_bytes` is one GPU's, so it needs the one `tp` at which it was measured")
    choices = []
    for gpu in dict.fromkeys(map(load_gpu, given.get("gpu") or COMPARED_GPUS.split(","))):
        base, price = deploy(loaded, gpu, **among(Software, given)), _price(given, gpu)
        if trials:
            choices.append(_sized(base, space, trials, given | {"model": model, "gpu": gpu}, price))
            continue
        runs = search(base, read_requests(**among(Serving, given)), space, targets)
        runs = [replace(run, price=price, users=targets.users) for run in runs]
        choice = choose(runs, targets, bool(space.batch))
        # The best set-up is also an answer of `generate`, which its row and its working ask again.
        question = among(
            GenerateOptions, given | ({"users": targets.users} if targets.users else {})
        ) | _layout(choice.best.deployment)
        question |= {"model": model, "gpu": gpu, "batch": choice.best.batch}
        choices.append(replace(choice, best=choice.best.answering(generate, question)))
    return replace(rank(loaded, choices, targets), trials=trials)


def _targets(given: Mapping[str, Any]) -> Targets:
    return Targets(*map(given.get, Targets._fields))._replace(
        users=given.get("users", given.get("concurrency"))
    )


def _trials(given: Mapping[str, Any]) -> Trials | None:
    """The traffic, if there is some. Each kind of question refuses the inputs that only the other uses."""
    if given.keys() & {"rate", "trace"}:
        closed = given.keys() & {"batch", "users", "concurrency"} | (
            {"mode"} if given["mode"] == "static" else set()
        )
        if closed:
            raise InputError(f"`rate` or `trace` sets the load, so leave `{min(closed)}` out")
        if "prefill_tp" in given and given.get("prefill_replicas") == 0:
            raise InputError("`prefill_tp` is of no use with no `prefill_replicas`")
        return Trials(
            among(TrafficOptions, given), _targets(given), given.get("percentile", DEFAULTS["percentile"])
        )
    open_loop = {*TrafficOptions.__annotations__, *Workers.__annotations__} - {
        "concurrency",
        *Serving.__annotations__,
    }
    drawn = {name for name in ("input_len", "output_len") if isinstance(given.get(name), str)}
    if unused := given.keys() & open_loop | drawn:
        what = "a distribution in " * (min(unused) in drawn)
        raise InputError(f"{what}`{min(unused)}` is for sizing a fleet, so it needs `rate` or `trace`")
    if given.keys() >= {"users", "concurrency"}:
        raise InputError("`concurrency` is another name for `users` here, so give only one of them")
    return None


def _sized(
    base: Deployment, space: Space, trials: Trials, given: dict[str, Any], price: float | None
) -> Choice:
    """Its `best` is the closed form of one replica at the mean lengths and load, which explains the plan."""
    asked = among(SimulateOptions, given)
    plain = {
        name: asked[name]
        for name in asked.keys() - {*SEARCHED, "dp_attention", "prefill_replicas", "prefill_tp"}
    }
    fleet = size_fleet(read_plan(given["model"], base.gpu, plain), layouts(base, space), trials, given)
    requests, serving = trials.traffic.requests, among(Serving, given)
    if not fleet:
        longest = max(requests, key=lambda one: one.input_len + one.output_len)
        serving |= {"input_len": longest.input_len, "output_len": longest.output_len}
        runs = search(base, read_requests(**serving), replace(space, batch=[1]), Targets())
        choice = choose([replace(run, price=price) for run in runs], Targets(), False)
        lacking = "a prefill worker of one stage with room for the longest request"
        return replace(choice, meets_targets=False, limit=lacking) if choice.best.fits else choice
    plan, simulation = fleet.plan, fleet.simulation
    serving |= {
        name: round(fmean(getattr(one, name) for one in requests)) for name in ("input_len", "output_len")
    }
    server = Server(plan.deployment, read_requests(**serving | {"chunk_size": plan.chunk_size}))
    in_flight = round(trials.rate * simulation.latency_s / plan.replicas)
    typical = replace(server.run(max(1, min(in_flight, most_requests(server)))), price=price)
    # The plan is an answer of `simulate`, which its row asks again.
    asked |= _layout(plan.deployment) | {"model": given["model"], "gpu": base.gpu}
    asked |= {
        name: getattr(plan, name) for name in ("chunk_size", "max_seqs", "replicas", "prefill_replicas")
    }
    asked |= {"prefill_tp": plan.prefill.tp} if plan.prefill and plan.prefill != plan.deployment else {}
    asked |= {} if "trace" in given else {"requests": simulation.requests}
    fleet = replace(fleet, simulation=simulation.answering(simulate, asked))
    return Choice(typical, fleet.meets_targets, fleet.limit, (typical,), fleet=fleet)


def _layout(deployment: Deployment) -> dict[str, Any]:
    return {name: getattr(deployment, name) for name in ("tp", "pp", "ep", "dp_attention")}


def _price(given: Mapping[str, Any], gpu: Gpu) -> float | None:
    """This GPU's, of a list. A price for another GPU is of no use, and no harm."""
    prices: dict[str, float] = given.get("price", {})
    known = {ANY_GPU, gpu.name, *(one.name for one in given.get("gpu", ()))}
    if "gpu" in given or gpu.name not in prices:
        named = {(name if name in known else load_gpu(name).name, price) for name, price in prices.items()}
        if len(named) > len(prices := dict(named)):
            raise InputError("`price` gives one GPU two prices, under two of its names")
    return prices.get(gpu.name, prices.get(ANY_GPU))
