"""The predictions for whole requests, with the arguments and defaults of the commands of the same names."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Unpack

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu, GpuLike, load_gpu
from tilecast.model.inputs import DEFAULTS
from tilecast.model.inputs.keywords import declared
from tilecast.model.inputs.ranges import ANY_GPU
from tilecast.model.llm.checkpoints.load import ModelLike, load_model
from tilecast.model.llm.deployment import Options, Software, deploy
from tilecast.serving.comparison import Comparison, choose, rank
from tilecast.serving.generation import Generation
from tilecast.serving.requests import Serving, read_requests
from tilecast.serving.search import Space, Targets, search
from tilecast.serving.server import Server

COMPARED_GPUS = "a100,h100,mi300x"
SEARCHED = ("batch", "tp", "pp", "ep")

Sizes = int | Iterable[int] | None


class Fleet(Serving, total=False):
    users: int | None
    price: float | Mapping[str, float] | None


class GenerateOptions(Options, Fleet, total=False):
    batch: int | None


class CompareOptions(Software, Fleet, total=False):
    gpu: GpuLike | Iterable[GpuLike] | None
    batch: Sizes
    tp: Sizes
    pp: Sizes
    ep: Sizes
    dp_attention: bool | None
    max_ttft_ms: float | None
    max_tpot_ms: float | None


@declared()
def generate(model: ModelLike, *, gpu: GpuLike, **options: Unpack[GenerateOptions]) -> Generation:
    """Predict whole requests: time to first token (TTFT), time per output token (TPOT) and throughput."""
    given: dict[str, Any] = {"batch": DEFAULTS["batch"], **options}
    server = Server(deploy(model, gpu, **_among(Options, given)), read_requests(**_among(Serving, given)))
    return replace(server.run(given["batch"]), price=_price(given, load_gpu(gpu)), users=given.get("users"))


@declared("gpu", *SEARCHED, mode="serving", engine="vllm")
def compare(model: ModelLike, **options: Unpack[CompareOptions]) -> Comparison:
    """The best set-up on each GPU, ranked; by default on an A100, an H100 and an MI300X.

    It searches whichever of the batch and the layout is not given, and tries each of a list of values.
    `engine="none"` leaves an engine's costs out.
    """
    given: dict[str, Any] = dict(options)
    targets = Targets(*map(given.get, Targets._fields))
    loaded, requests = load_model(model), read_requests(**_among(Serving, given))
    sizes = {name: sorted(set(given.get(name, ()))) for name in SEARCHED}
    space = Space(dp_attention=given.get("dp_attention"), **sizes)
    if given.get("weight_bytes") and len(space.tp) != 1:
        raise InputError("`weight_bytes` is one GPU's, so it needs the one `tp` at which it was measured")
    choices = []
    for gpu in dict.fromkeys(map(load_gpu, given.get("gpu") or COMPARED_GPUS.split(","))):
        price = _price(given, gpu)
        runs = search(deploy(loaded, gpu, **_among(Software, given)), requests, space, targets)
        runs = [replace(run, price=price, users=targets.users) for run in runs]
        choice = choose(runs, targets, bool(space.batch))
        # The best set-up is also an answer of `generate`, which its row and its working ask again.
        layout = {name: getattr(choice.best.deployment, name) for name in ("tp", "pp", "ep", "dp_attention")}
        question = _among(GenerateOptions, given) | layout
        question |= {"model": model, "gpu": gpu, "batch": choice.best.batch}
        choices.append(replace(choice, best=choice.best.answering(generate, question)))
    return rank(loaded, choices, targets)


def _among(options: type, given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in options.__annotations__}


def _price(given: Mapping[str, Any], gpu: Gpu) -> float | None:
    """This GPU's, of a list. A price for another GPU is of no use, and no harm."""
    prices: dict[str, float] = given.get("price", {})
    known = {ANY_GPU, gpu.name, *(one.name for one in given.get("gpu", ()))}
    if "gpu" in given or gpu.name not in prices:
        prices = {name if name in known else load_gpu(name).name: price for name, price in prices.items()}
    return prices.get(gpu.name, prices.get(ANY_GPU))
