"""Predict what attention and LLM decoding cost on a GPU, and why."""

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu, gpu_names, load_gpu
from tilecast.model.calls import attention, collective, experts, gemm, mla, occupancy
from tilecast.model.estimate import Estimate
from tilecast.model.occupancy import CannotLaunchError, Occupancy

__version__ = "0.1.0"

__all__ = [
    "CannotLaunchError",
    "Estimate",
    "Gpu",
    "InputError",
    "Occupancy",
    "attention",
    "collective",
    "experts",
    "gemm",
    "gpu_names",
    "load_gpu",
    "mla",
    "occupancy",
]
