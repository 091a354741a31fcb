"""Predict what attention and LLM decoding cost on a GPU, and why."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilecast.errors import InputError
    from tilecast.explain.diagnosis import Diagnosis
    from tilecast.hw_profiles import Gpu, gpu_names, load_gpu
    from tilecast.model.autotune import triton_perf_model
    from tilecast.model.calls import attention, collective, experts, gemm, mla, occupancy
    from tilecast.model.estimate import Estimate
    from tilecast.model.llm import Memory, Model, Step, decode, load_model, memory, model_names, prefill
    from tilecast.model.timing.occupancy import CannotLaunchError, Occupancy
    from tilecast.serving import Comparison, Generation, Simulation, compare, generate, simulate
    from tilecast.tables.answers import sweep
    from tilecast.tables.profiles import diagnose
else:
    # Names load when first used, so that the command can handle Ctrl-C before its slow imports start.
    def __getattr__(name: str) -> object:
        homes = (
            "hw_profiles",
            "model.timing.occupancy",
            "model.calls",
            "model.autotune",
            "model.llm",
            "serving",
            "tables.answers",
            "tables.profiles",
        )
        for home in homes if name in __all__ else ():
            if name in (names := vars(import_module(f"tilecast.{home}"))):
                return globals().setdefault(name, names[name])
        raise AttributeError(f"module 'tilecast' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]


__version__ = "0.1.0"

__all__ = [
    "CannotLaunchError",
    "Comparison",
    "Diagnosis",
    "Estimate",
    "Generation",
    "Gpu",
    "InputError",
    "Memory",
    "Model",
    "Occupancy",
    "Simulation",
    "Step",
    "attention",
    "collective",
    "compare",
    "decode",
    "diagnose",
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
    "simulate",
    "sweep",
    "triton_perf_model",
]
