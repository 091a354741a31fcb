"""Whole language models: a step is a list of workloads, and a request is a run of steps."""

from tilecast.model.llm.calls import compare, decode, generate, memory, prefill
from tilecast.model.llm.comparison import Choice, Comparison
from tilecast.model.llm.deployment import Deployment, Options
from tilecast.model.llm.description import Model
from tilecast.model.llm.footprint import Memory
from tilecast.model.llm.generation import Generation
from tilecast.model.llm.load import ModelLike, load_model, model_names
from tilecast.model.llm.requests import Serving
from tilecast.model.llm.speculation import Speculation
from tilecast.model.llm.step import Operation, Step

__all__ = [
    "Choice",
    "Comparison",
    "Deployment",
    "Generation",
    "Memory",
    "Model",
    "ModelLike",
    "Operation",
    "Options",
    "Serving",
    "Speculation",
    "Step",
    "compare",
    "decode",
    "generate",
    "load_model",
    "memory",
    "model_names",
    "prefill",
]
