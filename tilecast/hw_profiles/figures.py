"""A GPU's figures by name: list them, and change them as `--set` and a profile's keys do."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tilecast.errors import InputError, unknown
from tilecast.hw_profiles.constants import Measured
from tilecast.hw_profiles.engine import ENGINES
from tilecast.hw_profiles.reading import checked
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
    fields["measured"] = dict(gpu.measured) | table_in(changes, "measured") | loose
    for group, what, known in (("kernels", "kernel family", gpu.kernels), ("host", "engine", ENGINES)):
        fields[group] = tables = dict(getattr(gpu, group))
        for name in (changed := table_in(changes, group)):
            if name not in known:
                raise unknown(what, name, known)
            before = tables[name].model_dump(exclude_unset=True) if name in tables else {}
            tables[name] = before | table_in(changed, name)
    if "smem_per_sm" in changes and "smem_per_block" not in changes:  # a block may use what the SM gains
        size = _parse("smem_per_sm", changes["smem_per_sm"], RATED["smem_per_sm"])
        fields["smem_per_block"] = size - (gpu.smem_per_sm - gpu.smem_per_block)
    amended = checked(Gpu, fields)
    for name, (per_sm, clock, dimension) in CHIP_RATES.items():
        if name in changes:
            rate = _parse(name, changes[name], dimension)
            if rate <= 0:
                raise InputError(f"{name} must be positive, not {changes[name]}")
            amended = amend(amended, {per_sm: rate / (amended.sms * getattr(amended, clock))})
    return amended


def _value(gpu: Gpu, name: str) -> float:
    value: float = getattr(gpu.measured if name in Measured.model_fields else gpu, name)
    return value


def _parse(name: str, figure: object, dimension: Dimension) -> float:
    try:
        return dimension.parse(figure)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def table_in(tables: Mapping[str, Any], name: str) -> dict[str, Any]:
    table = tables.get(name, {})
    if not isinstance(table, dict):
        raise InputError(f"{name} must be a table of keys, such as [{name}]")
    return table
