"""The predictions for a whole model, with the arguments and defaults of the commands that share their names.

`model` is a preset's name, a config.json, a folder that holds one, or a Hugging Face id. The other keywords
are those of `Options`. None always means the default.
"""

from typing import Unpack

from tilecast.errors import require_sizes, require_tokens
from tilecast.hw_profiles import GpuLike
from tilecast.model.llm.checkpoints.load import ModelLike
from tilecast.model.llm.deployment import Deployment, Options, deploy
from tilecast.model.llm.footprint import Memory
from tilecast.model.llm.operations import Part
from tilecast.model.llm.step import Step, time_step

CONTEXT = 4096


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


def _shape(deployment: Deployment, batch: int | None, context: int | None) -> tuple[int, int]:
    batch = 1 if batch is None else batch
    context = min(CONTEXT, deployment.model.max_context or CONTEXT) if context is None else context
    require_sizes(batch=batch, context=context)
    require_tokens(batch * context, "`batch` times `context`")
    return batch, context
