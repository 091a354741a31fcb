"""The numbers that a fit may move: where each is kept, who uses it, its bounds and its prior."""

import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from tilecast.hw_profiles import Gpu, KernelConstants, Measured
from tilecast.hw_profiles.architectures import ARCHITECTURES
from tilecast.hw_profiles.constants import HostCosts, Table
from tilecast.hw_profiles.engine import ENGINES, builtin_engine
from tilecast.hw_profiles.families import Origin, origins, priors_of
from tilecast.hw_profiles.load import GPU_FOLDER

SCHEMAS: dict[str, type[Table]] = {"measured": Measured, "kernels": KernelConstants, "host": HostCosts}
# Microbenchmarks give these. Whole kernels could not tell them from their own families' constants.
NEVER_FITTED = ("hbm_latency_us", "l2_latency_us", "launch_us")


class Constant(NamedTuple):
    """One number to fit, shared by `gpus`: a kernel family's, an engine's, or else the GPU's own."""

    gpus: tuple[str, ...]
    family: str
    name: str
    section: str = ""  # of the built-in file that holds it: an architecture, or "shared"
    followers: tuple[tuple[str, str], ...] = ()  # the GPU and family of each that is `like` this one

    @property
    def table(self) -> tuple[str, ...]:
        """Where a GPU's file keeps it."""
        if not self.family:
            return ("measured",)
        return "host" if self.family in ENGINES else "kernels", self.family

    @property
    def users(self) -> tuple[tuple[str, str], ...]:
        return *((gpu, self.family) for gpu in self.gpus), *self.followers

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = self._field.metadata
        return low.ge, high.le

    @property
    def prior(self) -> float:
        """What a refit takes it to be before it has seen any timing."""
        own = priors_of(self.family) if self.table[0] == "kernels" else {}
        return float(own.get(self.name, self._field.json_schema_extra["prior"]))

    def value(self, gpus: Mapping[str, Gpu]) -> float:
        name, family = next(user for user in self.users if user[0] in gpus)
        if family in ENGINES:
            return builtin_engine(family).host_us(gpus[name], self.name)
        return float(getattr(gpus[name].kernels[family] if family else gpus[name].measured, self.name))

    @property
    def _field(self) -> Any:
        return SCHEMAS[self.table[0]].model_fields[self.name]


def with_values(gpus: Mapping[str, Gpu], values: Mapping[Constant, float]) -> dict[str, Gpu]:
    """The GPUs with these values. Tables that do not change stay the same objects."""
    updates: dict[tuple[str, str, str], dict[str, float]] = defaultdict(dict)
    for constant, value in values.items():
        for name, family in constant.users:
            if name in gpus:
                updates[name, constant.table[0], family][constant.name] = value
    changed = dict(gpus)
    for (name, group, family), update in updates.items():
        tables = getattr(changed[name], group)
        if family:
            tables = tables | {family: (tables.get(family) or HostCosts()).model_copy(update=update)}
        else:
            tables = tables.model_copy(update=update)
        changed[name] = changed[name].model_copy(update={group: tables})
    return changed


def builtin_constants(gpus: Mapping[str, Gpu]) -> Iterator[Constant]:
    """All that the package's own files list, given all of its GPUs."""
    users: dict[tuple[Origin, str], list[tuple[str, str]]] = defaultdict(list)
    for name, gpu in gpus.items():
        for family in gpu.kernels:
            for key, origin in origins(family, gpu.architecture).items():
                users[origin, key].append((name, family))
    for ((owner, section), key), pairs in users.items():
        own = tuple(name for name, family in pairs if family == owner)
        yield Constant(own, owner, key, section, tuple(pair for pair in pairs if pair[1] != owner))

    for engine, cost in product(ENGINES, HostCosts.model_fields):
        costs = getattr(builtin_engine(engine).host, cost)
        # One number for all architectures is an assumption, and 0 says that the engine has no such cost.
        for section in () if costs.keys() == ARCHITECTURES.keys() else filter(costs.get, costs):
            served = tuple(name for name, gpu in gpus.items() if gpu.arch.nearest(costs) == section)
            yield Constant(served, engine, cost, section)

    files = {name: tomllib.loads((GPU_FOLDER / f"{name}.toml").read_text("utf-8")) for name in gpus}
    for owner, keys in files.items():
        for key in keys["measured"]:
            heirs = [n for n, its in files.items() if its.get("base") == owner and key not in its["measured"]]
            if key not in NEVER_FITTED:
                yield Constant((owner, *heirs), "", key)
