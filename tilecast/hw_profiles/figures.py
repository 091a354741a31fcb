"""A GPU's figures by name: list them, and change them as `--set` and a profile's keys do."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from tilecast.errors import InputError, unknown
from tilecast.hw_profiles.constants import KernelConstants, Measured
from tilecast.hw_profiles.schema import CHIP_RATES, Gpu
from tilecast.hw_profiles.units import NUMBER, Dimension

_FACTOR = re.compile(r"(.*\d)\s*[x\N{MULTIPLICATION SIGN}]", re.IGNORECASE)

RATED = {
    name: dimension
    for name, field in Gpu.model_fields.items()
    for dimension in field.metadata
    if isinstance(dimension, Dimension)
}
DIMENSIONS = (
    RATED
    | {name: dimension for name, (_, _, dimension) in CHIP_RATES.items()}
    | dict.fromkeys(Measured.model_fields, NUMBER)
)


class Figure(NamedTuple):
    name: str
    value: float  # in bytes, a second, or hertz
    text: str  # with its unit
    origin: str  # rated, derived or measured
    meaning: str


def figures(gpu: Gpu) -> Iterator[Figure]:
    """Every figure that can be overridden."""
    for name, dimension in DIMENSIONS.items():
        if name in RATED:
            origin, meaning = "rated", Gpu.model_fields[name].description
        elif name in CHIP_RATES:
            origin, meaning = "derived", "sms x {} x {}".format(*CHIP_RATES[name])
        else:
            origin, meaning = "measured", Measured.model_fields[name].description
        value = _value(gpu, name)
        yield Figure(name, value, dimension.format(value), origin, meaning or "")


def override(gpu: Gpu, changes: Mapping[str, str | float]) -> Gpu:
    """The GPU with figures set to a value ("100MiB") or scaled by a factor ("2x")."""
    for key, change in changes.items():
        name = key.strip().lower().replace("-", "_")
        if name not in DIMENSIONS:
            raise unknown("GPU figure", key, DIMENSIONS)
        value: object = change
        if factor := _FACTOR.fullmatch(str(change).strip()):
            value = _value(gpu, name) * _parse(name, factor[1], NUMBER)
            value = round(value) if isinstance(_value(gpu, name), int) else value
        note = {"overrides": (*gpu.overrides, f"{name}={change}"), "accuracy": {}}
        gpu = amend(gpu, {name: value} | note)
    return gpu


def amend(gpu: Gpu, changes: Mapping[str, Any]) -> Gpu:
    """The GPU with a profile's keys laid over it, checked."""
    fields = {name: getattr(gpu, name) for name in Gpu.model_fields}
    fields |= {name: value for name, value in changes.items() if name in RATED or name not in DIMENSIONS}
    loose = {name: value for name, value in changes.items() if name in Measured.model_fields}
    fields["measured"] = dict(gpu.measured) | _table(changes, "measured") | loose
    fields["kernels"] = dict(gpu.kernels)
    for family in (families := _table(changes, "kernels")):
        if family not in gpu.kernels:
            raise unknown("kernel family", family, gpu.kernels)
        fields["kernels"][family] = gpu.kernels[family].model_dump(exclude_unset=True) | _table(
            families, family
        )
    if "smem_per_sm" in changes and "smem_per_block" not in changes:  # a block may use what the SM gains
        size = _parse("smem_per_sm", changes["smem_per_sm"], RATED["smem_per_sm"])
        fields["smem_per_block"] = size - (gpu.smem_per_sm - gpu.smem_per_block)
    amended = checked(fields)
    for name, (per_sm, clock, dimension) in CHIP_RATES.items():
        if name in changes:
            rate = _parse(name, changes[name], dimension)
            if rate <= 0:
                raise InputError(f"{name} must be positive, not {changes[name]}")
            amended = amend(amended, {per_sm: rate / (amended.sms * getattr(amended, clock))})
    return amended


def checked(fields: Mapping[str, Any]) -> Gpu:
    """The GPU with these fields, or one short error about the first that is wrong."""
    try:
        return Gpu.model_validate(fields)
    except ValidationError as invalid:
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
    path = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        tables: dict[str, type[BaseModel]] = {"measured": Measured, "kernels": KernelConstants}
        known = (
            tables[path[0]].model_fields if path[0] in tables else [*Gpu.model_fields, *DIMENSIONS, "base"]
        )
        raise unknown("key", path[-1], known)
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    cause = cause.replace("greater than 0", "positive")
    raise InputError(f"{'.'.join(path)}: {cause}")


def _value(gpu: Gpu, name: str) -> float:
    value: float = getattr(gpu.measured if name in Measured.model_fields else gpu, name)
    return value


def _parse(name: str, figure: object, dimension: Dimension) -> float:
    try:
        return dimension.parse(figure)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _table(tables: Mapping[str, Any], name: str) -> dict[str, Any]:
    table = tables.get(name, {})
    if not isinstance(table, dict):
        raise InputError(f"{name} must be a table of keys, such as [{name}]")
    return table
