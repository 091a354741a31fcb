"""A performance model for `triton.autotune`, so that it compiles and times only the likely tiles."""

import math
import warnings
from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

from tilecast.errors import InputError, unknown
from tilecast.hw_profiles import GpuLike, load_gpu
from tilecast.model.calls import attention
from tilecast.model.inputs import INPUTS
from tilecast.model.inputs.forms import SWITCH
from tilecast.model.schedules.attention.triton_compiler import IllegalTileError
from tilecast.model.timing.occupancy import CannotLaunchError

USUAL_NAMES = {"block_m": "BLOCK_M", "block_n": "BLOCK_N", "stages": "num_stages", "warps": "num_warps"}


def triton_perf_model(*, gpu: GpuLike, **inputs: Any) -> Callable[..., float]:
    """The `perf_model` of `triton.autotune`'s `prune_configs_by`, for a flash attention kernel.

    It takes the inputs of `tilecast.attention`. Each is a value, the name of one of the kernel's arguments,
    or a function of the dict of those arguments. `block_m` and `block_n` default to "BLOCK_M" and "BLOCK_N".
    The model gives milliseconds, or infinity for a tile that cannot compile or launch.
    """
    signature(attention).bind(gpu=gpu, **inputs)  # a misspelt input fails here, and not at the first launch
    loaded, inputs = load_gpu(gpu), {"impl": "triton", **USUAL_NAMES, **inputs}

    def perf_model(**arguments: Any) -> float:
        if arguments.get("num_ctas", 1) > 1:
            warnings.warn(
                "tilecast does not model num_ctas, and ranks each tile as if it were 1", stacklevel=2
            )
        asked = {name: _value(name, given, arguments) for name, given in inputs.items()}
        try:
            estimate = attention(gpu=loaded, **asked)
            if estimate.main.launch.regs > (most := arguments.get("maxnreg") or math.inf):
                estimate = estimate.asked_again(regs=most)
        except (CannotLaunchError, IllegalTileError):
            return math.inf
        return estimate.time_us / 1000

    return perf_model


def _value(name: str, given: Any, arguments: Mapping[str, Any]) -> Any:
    if callable(given):
        return given(arguments)
    if not isinstance(given, str):
        return given
    if given in arguments:
        return arguments[given]
    if given.isidentifier() and (INPUTS[name].is_number or INPUTS[name].form is SWITCH):
        raise InputError(f"`{name}`: {unknown('kernel argument', given, arguments)}")
    return given
