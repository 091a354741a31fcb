"""The predictions for a whole model, with the arguments and defaults of the commands of the same names."""

from typing import Any, Unpack

from tilecast.errors import require_tokens
from tilecast.hw_profiles import GpuLike
from tilecast.model.inputs import DEFAULTS
from tilecast.model.inputs.keywords import declared
from tilecast.model.llm.checkpoints.load import ModelLike
from tilecast.model.llm.deployment import Deployment, Options, deploy
from tilecast.model.llm.footprint import Memory
from tilecast.model.llm.operations import Part
from tilecast.model.llm.step import Step, time_step


class StepOptions(Options, total=False):
    batch: int | None
    context: int | None


@declared()
def decode(model: ModelLike, *, gpu: GpuLike, **options: Unpack[StepOptions]) -> Step:
    """Predict one decode step of a model, which adds a token to each sequence."""
    deployment, batch, context = _shaped(model, gpu, **options)
    return time_step(deployment, Part("decode", batch, 1, context))


@declared()
def prefill(model: ModelLike, *, gpu: GpuLike, **options: Unpack[StepOptions]) -> Step:
    """Predict one prefill step of a model, which reads whole prompts."""
    deployment, batch, context = _shaped(model, gpu, **options)
    return time_step(deployment, Part("prefill", batch, context, context))


@declared()
def memory(model: ModelLike, *, gpu: GpuLike, **options: Unpack[StepOptions]) -> Memory:
    """Say whether a model fits, and the largest batch and context that do."""
    return Memory(*_shaped(model, gpu, **options))


def _shaped(model: ModelLike, gpu: GpuLike, **options: Any) -> tuple[Deployment, int, int]:
    batch, context = options.pop("batch", DEFAULTS["batch"]), options.pop("context", None)
    deployment = deploy(model, gpu, **options)
    if context is None:
        context = min(DEFAULTS["context"], deployment.model.max_context or DEFAULTS["context"])
    require_tokens(batch * context, "`batch` times `context`")
    return deployment, batch, context
