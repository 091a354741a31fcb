"""The names in a profile: which GPU it means, and what to call a kernel."""

import re
from contextlib import suppress

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu, gpu_names, load_gpu
from tilecast.hw_profiles.reading import is_path

CLOSE = 0.08  # how far a reported capacity or bandwidth may be from the rated one
# Templates that many kernels share. What a kernel does is named inside them.
_WRAPPERS = re.compile(
    r"\w*elementwise_kernel\w*|(reduce|device|multi_tensor_apply)_kernel|Kernel2?|gpu_kernel_impl\w*|enable_\w+"
    r"|([AB]Unary|Binary)Functor|ReduceOp|func_wrapper_t|\w*Metadata|\w*Float\d+\w*|Half|[a-z]+\d*"
)


def identified(name: str, sms: object, **figures: object) -> tuple[Gpu | None, str]:
    """The GPU of that name. Else the only one with those SMs and figures, and a sentence that says so."""
    if not is_path(name):
        with suppress(InputError):
            return load_gpu(name.removesuffix(" VF")), ""  # AMD's mark of a virtual machine
    known = {key: value for key, value in figures.items() if isinstance(value, int | float)}
    alike = [
        gpu
        for gpu in map(load_gpu, gpu_names())
        if gpu.sms == sms and all(abs(value / getattr(gpu, key) - 1) < CLOSE for key, value in known.items())
    ]
    if len(alike) != 1 or not known:
        return None, ""
    whose = f"The profile's GPU, {name!r}," if name else "The profile does not name its GPU. It"
    return alike[0], f"{whose} is taken to be {alike[0].label}, which has the same SMs and memory."


def short_name(kernel: str) -> str:
    """Of a C++ signature, the first name that says what it does. Any other text stays as it is."""
    if not re.match(r"void |\w+::|\w+\(.*\)$", kernel):
        return kernel
    names = re.findall(r"\b[A-Za-z_]\w*\b(?!::)", kernel)
    plain = (name for name in names if name not in ("void", "anonymous", "namespace", "unnamed"))
    first = next(plain, kernel)
    if first.islower() and first.isalnum():
        return first
    return next((name for name in names if not _WRAPPERS.fullmatch(name)), first)
