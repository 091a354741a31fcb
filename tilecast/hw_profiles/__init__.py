"""GPUs as data: one TOML file each, checked against the schema."""

from tilecast.hw_profiles.constants import Accuracy, Evidence, KernelConstants, Measured
from tilecast.hw_profiles.load import GpuLike, gpu_names, load_gpu
from tilecast.hw_profiles.schema import Gpu

__all__ = ["Accuracy", "Evidence", "Gpu", "GpuLike", "KernelConstants", "Measured", "gpu_names", "load_gpu"]
