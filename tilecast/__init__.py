"""Predict what attention and LLM decoding cost on a GPU, and why."""

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu, gpu_names, load_gpu
from tilecast.model.calls import attention, collective, experts, gemm, mla, occupancy
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Memory, Model, Step, decode, load_model, memory, model_names, prefill
from tilecast.model.timing.occupancy import CannotLaunchError, Occupancy
from tilecast.serving import Comparison, Generation, compare, generate

__version__ = "0.1.0"

__all__ = [
    "CannotLaunchError",
    "Comparison",
    "Estimate",
    "Generation",
    "Gpu",
    "InputError",
    "Memory",
    "Model",
    "Occupancy",
    "Step",
    "attention",
    "collective",
    "compare",
    "decode",
    "experts",
    "gemm",
    "generate",
    "gpu_names",
    "load_gpu",
    "load_model",
    "memory",
    "mla",
    "model_names",
    "occupancy",
    "prefill",
]
