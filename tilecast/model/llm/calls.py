"""The predictions for a whole model, with the arguments and defaults of the commands that share their names.

`model` is a preset's name, a config.json, a folder that holds one, or a Hugging Face id. The other keywords
are those of `Options` and, for whole requests, `Serving`. None always means the default.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Unpack

from tilecast.errors import InputError, require_sizes
from tilecast.hw_profiles import Gpu, GpuLike, load_gpu
from tilecast.model.llm.comparison import Comparison, choose, rank
from tilecast.model.llm.deployment import Deployment, Options, Software, deploy, require_positive
from tilecast.model.llm.footprint import Memory
from tilecast.model.llm.generation import Generation
from tilecast.model.llm.load import ModelLike, load_model
from tilecast.model.llm.operations import Part
from tilecast.model.llm.requests import Serving, read_requests, require_tokens
from tilecast.model.llm.search import Space, Targets, search
from tilecast.model.llm.server import Server
from tilecast.model.llm.step import Step, time_step

CONTEXT = 4096
COMPARED_GPUS = ("a100", "h100", "mi300x")

Sizes = int | Iterable[int] | None


class GenerateOptions(Options, Serving, total=False):
    pass


class CompareOptions(Software, Serving, total=False):
    pass


def decode(
    model: ModelLike,
    *,
    gpu: GpuLike,
    batch: int | None = None,
    context: int | None = None,
    **options: Unpack[Options],
) -> Step:
    """One step that adds a token to each sequence. `context` includes that token."""
    deployment = deploy(model, gpu, **options)
    batch, context = _shape(deployment, batch, context)
    return time_step(deployment, Part("decode", batch, 1, context))


def prefill(
    model: ModelLike,
    *,
    gpu: GpuLike,
    batch: int | None = None,
    context: int | None = None,
    **options: Unpack[Options],
) -> Step:
    """One step that reads `batch` prompts of `context` tokens."""
    deployment = deploy(model, gpu, **options)
    batch, context = _shape(deployment, batch, context)
    return time_step(deployment, Part("prefill", batch, context, context))


def memory(
    model: ModelLike,
    *,
    gpu: GpuLike,
    batch: int | None = None,
    context: int | None = None,
    **options: Unpack[Options],
) -> Memory:
    """Whether `batch` sequences of `context` tokens fit, and the largest batch and context that do."""
    deployment = deploy(model, gpu, **options)
    return Memory(deployment, *_shape(deployment, batch, context))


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


def _shape(deployment: Deployment, batch: int | None, context: int | None) -> tuple[int, int]:
    batch = 1 if batch is None else batch
    context = min(CONTEXT, deployment.model.max_context or CONTEXT) if context is None else context
    require_sizes(batch=batch, context=context)
    require_tokens(batch * context, "`batch` times `context`")
    return batch, context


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
