"""Find a GPU by name, or read its profile from a TOML file."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from tilecast.errors import InputError, unknown
from tilecast.hw_profiles import families
from tilecast.hw_profiles.architectures import ARCHITECTURES
from tilecast.hw_profiles.figures import DIMENSIONS, RATED, amend, override, table_in
from tilecast.hw_profiles.migration import with_kernel_tables
from tilecast.hw_profiles.reading import checked, is_path, read_profile
from tilecast.hw_profiles.schema import CHIP_RATES, Gpu

GPU_FOLDER = Path(__file__).parent / "gpus"

# Short forms, and what is left of the names that nvidia-smi and amd-smi print.
_ALIASES = {
    "a100": "a100-sxm-80gb",
    "a100-80gb": "a100-sxm-80gb",
    "a100-sxm": "a100-sxm-80gb",
    "a100-sxm4-80gb": "a100-sxm-80gb",
    "a100-40gb": "a100-sxm-40gb",
    "a100-sxm4-40gb": "a100-sxm-40gb",
    "a100-80gb-pcie": "a100-pcie-80gb",
    "h100": "h100-sxm",
    "h100-sxm5": "h100-sxm",
    "h100-80gb-hbm3": "h100-sxm",
    "h100-sxm5-80gb": "h100-sxm",
    "h200-sxm": "h200",
}
_BRANDS = {"nvidia", "amd", "geforce", "instinct", "radeon", "oam"}
_DATASHEET = ("architecture", "sms", "clock", "hbm_capacity", "hbm_bandwidth")
# A file with one of these describes another chip, or measurements: it is no built-in GPU with a new limit.
_AT_ITS_OWN_LIMIT = {
    "sms",
    "clock",
    "tensor_rate",
    "tensor_flops_per_clock",
    "tensor_efficiency",
    "sustained_efficiency",
}

GpuLike = Gpu | str | Path


def load_gpu(gpu: GpuLike, overrides: Mapping[str, str | float] | None = None) -> Gpu:
    """A built-in GPU or a TOML file, with `overrides` such as {"sms": 64, "hbm_bandwidth": "2x"}."""
    if isinstance(gpu, str) and (name := _builtin_name(gpu)):
        gpu = _builtin(name)
    elif not isinstance(gpu, Gpu):
        if not is_path(gpu):
            raise _unknown_gpu(str(gpu))
        gpu = read_profile(Path(gpu), partial(_from_keys, Path(gpu)))
    return override(gpu, overrides) if overrides else gpu


@cache
def gpu_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in GPU_FOLDER.glob("*.toml")))


@lru_cache(maxsize=256)
def _builtin_name(text: str) -> str | None:
    words = re.split(r"[\s_-]+", text.strip().lower().replace(" gb", "gb"))
    name = "-".join(word for word in words if word not in _BRANDS)
    return name if name in gpu_names() else _ALIASES.get(name)


def _unknown_gpu(name: str) -> InputError:
    return unknown("GPU", name, ["h100", "a100", *gpu_names()])


@cache
def _builtin(name: str) -> Gpu:
    keys = tomllib.loads((GPU_FOLDER / f"{name}.toml").read_text("utf-8"))
    del keys["format_version"]
    keys |= {"name": name, "accuracy": families.accuracy(name)}
    keys |= {"tdp": keys["power_limit"]} if "power_limit" in keys else {}
    if "base" not in keys:
        return checked(Gpu, keys | {"kernels": families.kernel_constants(keys["architecture"])})
    base = _builtin(keys.pop("base"))
    return amend(base, keys | {"sources": base.sources | keys.get("sources", {})})


def _from_keys(path: Path, keys: dict[str, Any]) -> Gpu:
    keys = {"name": path.stem} | keys | {"file": str(path.resolve())}
    known = [*Gpu.model_fields, *DIMENSIONS, "base"]
    if stray := [key for key in keys if key not in known]:
        raise unknown("key", stray[0], known)
    if "architecture" in keys:
        keys["architecture"] = str(keys["architecture"]).strip().lower()
        if keys["architecture"] not in ARCHITECTURES:
            raise unknown("architecture", keys["architecture"], ARCHITECTURES)

    base = _base_of(keys)
    if "power_limit" in keys and (
        "base" not in keys or _AT_ITS_OWN_LIMIT & {*keys, *table_in(keys, "measured")}
    ):
        keys.setdefault("tdp", keys["power_limit"])
    if keys.pop("base", None) is None:
        stated = {CHIP_RATES[name][0] if name in CHIP_RATES else name for name in keys}
        keys["unstated"] = tuple(
            name for name in RATED if name not in {*stated, "tdp"} and getattr(base, name)
        )
    if keys.get("architecture", base.architecture) != base.architecture:
        base = checked(Gpu, dict(base) | {"kernels": families.kernel_constants(keys["architecture"])})
    lender = "" if "measured" in keys else base.name
    blank = {"title": "", "sources": {}, "accuracy": {}, "borrowed_from": lender}
    figures = {key: value for key, value in keys.items() if key != "kernels"}
    return with_kernel_tables(amend(base, blank | figures), keys)


def _base_of(keys: Mapping[str, Any]) -> Gpu:
    """The built-in GPU that supplies what a user's file leaves out."""
    if "base" in keys:
        if name := _builtin_name(str(keys["base"])):
            return _builtin(name)
        raise _unknown_gpu(str(keys["base"]))
    missing = [key for key in _DATASHEET if key not in keys]
    if "tensor_rate" not in keys and "tensor_flops_per_clock" not in keys:
        missing.append("tensor_rate")
    if missing:
        raise InputError(f'add {", ".join(missing)}, or start from a built-in GPU with base = "h100"')
    return _builtin(ARCHITECTURES[keys["architecture"]].reference_gpu)
