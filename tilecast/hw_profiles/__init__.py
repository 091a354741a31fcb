"""GPUs, kernel families and engines as data: one TOML file each, checked against its schema."""

from tilecast.hw_profiles.constants import Accuracy, Evidence, KernelConstants, Measured
from tilecast.hw_profiles.engine import Engine, EngineLike, load_engine
from tilecast.hw_profiles.load import GpuLike, gpu_names, load_gpu
from tilecast.hw_profiles.schema import Gpu

__all__ = [
    "Accuracy",
    "Engine",
    "EngineLike",
    "Evidence",
    "Gpu",
    "GpuLike",
    "KernelConstants",
    "Measured",
    "gpu_names",
    "load_engine",
    "load_gpu",
]
