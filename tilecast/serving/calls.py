"""The predictions for whole requests, with the keywords of `Options` and `Serving`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Unpack

from tilecast.errors import InputError, require_sizes
from tilecast.hw_profiles import Gpu, GpuLike, load_gpu
from tilecast.model.llm.checkpoints.load import ModelLike, load_model
from tilecast.model.llm.deployment import Options, Software, deploy, require_positive
from tilecast.serving.comparison import Comparison, choose, rank
from tilecast.serving.generation import Generation
from tilecast.serving.requests import Serving, read_requests
from tilecast.serving.search import Space, Targets, search
from tilecast.serving.server import Server

COMPARED_GPUS = ("a100", "h100", "mi300x")

Sizes = int | Iterable[int] | None


class GenerateOptions(Options, Serving, total=False):
    pass


class CompareOptions(Software, Serving, total=False):
    pass


def generate(
    model: ModelLike,
    *,
    gpu: GpuLike,
    batch: int | None = None,
    price: float | None = None,
    users: int | None = None,
    **options: Unpack[GenerateOptions],
) -> Generation:
    """Whole requests, by default as one static batch. `price` is dollars a GPU-hour."""
    serving, others = _split(options)
    batch = 1 if batch is None else batch
    require_sizes(batch=batch, users=1 if users is None else users)
    require_positive(price=price)
    server = Server(deploy(model, gpu, **others), read_requests("static", **serving))
    return replace(server.run(batch), price=price, users=users)


def compare(
    model: ModelLike,
    *,
    gpu: GpuLike | Iterable[GpuLike] | None = None,
    batch: Sizes = None,
    tp: Sizes = None,
    pp: Sizes = None,
    ep: Sizes = None,
    dp_attention: bool | None = None,
    max_ttft_ms: float | None = None,
    max_tpot_ms: float | None = None,
    users: int | None = None,
    price: Mapping[str, float] | None = None,
    **options: Unpack[CompareOptions],
) -> Comparison:
    """The best set-up on each GPU, ranked; by default for steady serving with vLLM.

    It searches whichever of the batch and the layout is None, and tries each of a list of values.
    `price` gives each GPU's dollars an hour, and `engine="none"` leaves an engine's fixed costs out.
    """
    serving, software = _split(options)
    software["engine"] = software.get("engine") or "vllm"
    require_positive(max_ttft_ms=max_ttft_ms, max_tpot_ms=max_tpot_ms)
    require_sizes(users=1 if users is None else users)
    model, requests = load_model(model), read_requests("serving", **serving)
    space = Space(_sizes("batch", batch), _sizes("tp", tp), _sizes("pp", pp), _sizes("ep", ep), dp_attention)
    if software.get("weight_bytes") and len(space.tp) != 1:
        raise InputError("`weight_bytes` is one GPU's, so it needs the one `tp` at which it was measured")
    targets, gpus = Targets(max_ttft_ms, max_tpot_ms, users), _gpus(gpu)
    prices, choices = _prices(price or {}, gpus), []
    for each in gpus:
        runs = search(deploy(model, each, **software), requests, space, targets)
        priced = [replace(run, price=prices.get(each.name), users=users) for run in runs]
        choices.append(choose(priced, targets, bool(space.batch)))
    return rank(model, choices, targets)


def _split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that describe the requests, and the others."""
    serving = {name: value for name, value in options.items() if name in Serving.__annotations__}
    return serving, {name: value for name, value in options.items() if name not in serving}


def _sizes(name: str, sizes: Sizes) -> list[int]:
    listed = [] if sizes is None else list(sizes) if isinstance(sizes, Iterable) else [sizes]
    for size in listed:
        require_sizes(**{name: size})
    return sorted(set(listed))


def _gpus(gpu: GpuLike | Iterable[GpuLike] | None) -> list[Gpu]:
    several = isinstance(gpu, Iterable) and not isinstance(gpu, str | Gpu)
    listed: Any = COMPARED_GPUS if gpu is None else gpu if several else [gpu]
    if not (gpus := list(dict.fromkeys(map(load_gpu, listed)))):
        raise InputError("`gpu` must name at least one GPU")
    return gpus


def _prices(prices: Mapping[str, float], gpus: list[Gpu]) -> dict[str, float]:
    """By each GPU's full name. A price for a GPU that is not compared is of no use, and no harm."""
    for dollars in prices.values():
        require_positive(price=dollars)
    compared = {gpu.name for gpu in gpus}
    return {name if name in compared else load_gpu(name).name: dollars for name, dollars in prices.items()}
