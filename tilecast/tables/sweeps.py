"""A sweep: the product of lists of inputs, GPUs and overrides."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, product
from typing import Any, NamedTuple

from tilecast.errors import InputError, named, unknown
from tilecast.hw_profiles import Gpu, load_gpu
from tilecast.hw_profiles.figures import DIMENSIONS
from tilecast.model.inputs import ARGUMENTS
from tilecast.model.inputs.ranges import MAX_POINTS, capped, items_of, parse_numbers
from tilecast.model.inputs.values import parse_number, parse_whole

DEFAULT_GPU = "h100"


class Point(NamedTuple):
    """One question: a GPU with its overrides applied, and the other arguments of the call."""

    gpu: Gpu
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Sweep:
    """Values by name: of an input, of `gpu`, or of a GPU's figure. The first name changes slowest."""

    axes: Mapping[str, Sequence[Any]]

    def __post_init__(self) -> None:
        if (points := self.__len__()) > MAX_POINTS:
            flags = " x ".join(f"{len(self.axes[name]):,} {_quoted(name)}" for name in self.varying)
            raise InputError(f"{flags} make {points:,} points, over the limit of {MAX_POINTS:,}")

    def __len__(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def __iter__(self) -> Iterator[Point]:
        for values in product(*self.axes.values()):
            arguments = _given(self.axes, values)
            changes = tuple((name, arguments.pop(name)) for name in self.axes if name in DIMENSIONS)
            yield Point(overridden(arguments.pop("gpu"), changes), arguments)

    @property
    def varying(self) -> list[str]:
        return [name for name, values in self.axes.items() if len(values) > 1]

    @property
    def gpus(self) -> list[Gpu]:
        """Each GPU under each set of overrides."""
        hardware = {name: values for name, values in self.axes.items() if name == "gpu" or name in DIMENSIONS}
        return [point.gpu for point in Sweep(hardware)]

    def across_gpus(self) -> Iterator[dict[str, Any]]:
        """The arguments alone, for a call that takes all of `gpus` at once."""
        names = [name for name in self.axes if name != "gpu" and name not in DIMENSIONS]
        return (_given(names, values) for values in product(*(self.axes[name] for name in names)))


@lru_cache(maxsize=1024)
def overridden(gpu: Gpu, changes: tuple[tuple[str, str], ...]) -> Gpu:
    try:
        return load_gpu(gpu, dict(changes))
    except InputError as error:
        raise named("set", error) from None


def sweep_of(given: Mapping[str, Any]) -> Sweep:
    """From flags' texts or Python's values. An input that is None has no axis."""
    axes: dict[str, Any] = {}
    for name, values in given.items():
        try:
            if values is None:
                continue
            if name in ARGUMENTS:
                axes[name] = ARGUMENTS[name].take_all(values)
            elif name in DIMENSIONS or isinstance(values, Mapping):
                figures = {name: values} if name in DIMENSIONS else values
                axes |= parse_overrides(f"{key}={text}" for key in figures for text in _texts(figures[key]))
            elif name == "set":
                axes |= parse_overrides(_texts(values))
            else:
                raise TypeError(f"unexpected keyword argument {name!r}")
        except InputError as error:
            raise named(name, error) from None
    return Sweep(axes)


def _texts(values: Any) -> Iterable[str]:
    return map(str, values if isinstance(values, Iterable) and not isinstance(values, str) else [values])


def parse_overrides(texts: Iterable[str]) -> dict[str, list[str]]:
    """The values of each figure in texts such as "sms=64,132" and "l2_capacity=100MiB,hbm_bandwidth=2x"."""
    overrides: dict[str, list[str]] = {}
    for text in texts:
        for setting in re.split(r"[,;\s]\s*(?=[A-Za-z][\w-]*\s*=)", text.strip()):
            key, _, values = setting.partition("=")
            name = key.strip().lower().replace("-", "_")
            if name not in DIMENSIONS:
                raise unknown("GPU figure", key, DIMENSIONS)
            if not values.strip():
                raise InputError(f"give {name} a value or a factor, as in {name}=2x")
            ranges = (_figure_range(item) if ".." in item else [item] for item in items_of(values))
            overrides[name] = capped(chain(overrides.get(name, ()), chain.from_iterable(ranges)))
    return overrides


def _figure_range(text: str) -> list[str]:
    """A range whose ends share a unit: 32..128:x2, 25MiB..100MiB:25MiB, 0.5x..2x:x2."""
    unit_of_a_number = re.compile(r"(?<=\d) *([A-Za-z/]+)(?=\.\.|:|$)")
    units = set(unit_of_a_number.findall(text))
    if units == {"k"}:
        return [str(value) for value in parse_numbers(text, parse_whole)]
    if len(units) > 1:
        raise InputError(f"write both ends of {text[:80]} in one unit")
    unit = "".join(units)
    return [f"{value:.12g}{unit}" for value in parse_numbers(unit_of_a_number.sub("", text), parse_number)]


def _given(names: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
    return {name: value for name, value in zip(names, values, strict=True) if value is not None}


def _quoted(name: str) -> str:
    return name if name in DIMENSIONS else f"`{name}`"
