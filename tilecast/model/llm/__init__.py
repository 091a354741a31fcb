"""Whole language models: a step is a list of workloads."""

from tilecast.model.llm.calls import decode, memory, prefill
from tilecast.model.llm.checkpoints.load import ModelLike, load_model, model_names
from tilecast.model.llm.deployment import Deployment, Options
from tilecast.model.llm.description import Model
from tilecast.model.llm.footprint import Memory
from tilecast.model.llm.step import Operation, Step

__all__ = [
    "Deployment",
    "Memory",
    "Model",
    "ModelLike",
    "Operation",
    "Options",
    "Step",
    "decode",
    "load_model",
    "memory",
    "model_names",
    "prefill",
]
