"""A GPU profile in the making: a built-in GPU or a user's file, with calibrated figures laid over it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from tilecast.files import read_text, write_text
from tilecast.hw_profiles import Accuracy, Gpu, Measured, gpu_names, load_gpu
from tilecast.hw_profiles.figures import DIMENSIONS, amend
from tilecast.hw_profiles.reading import FORMAT_VERSION
from tilecast.hw_profiles.schema import CHIP_RATES
from tilecast.validate.fit.solver import Constant

SAME = 0.01  # a card's own figure this near the profile's is the same one, rounded otherwise


def is_built_in(gpu: Gpu) -> bool:
    return gpu.name in gpu_names() and gpu == load_gpu(gpu.name)


class Draft:
    """`gpu` is always what the file would load as. A user's own comments and keys are kept."""

    def __init__(self, start: str) -> None:
        self.gpu = load_gpu(start)
        self._keys: Any = tomlkit.document()
        if is_built_in(self.gpu):
            self._keys.update(format_version=FORMAT_VERSION, base=self.gpu.name, title=self.gpu.title)
        else:
            self._keys = tomlkit.parse(read_text(Path(start)))
            self._keys["format_version"] = FORMAT_VERSION
            if self.gpu.tdp != self.gpu.power_limit:  # beside efficiencies, its limit would pass for its TDP
                self._keys["tdp"] = DIMENSIONS["tdp"].format(self.gpu.tdp)

    def set_rated(self, title: str, figures: Mapping[str, float]) -> dict[str, str]:
        """Take the figures that differ from the profile's, and return those with their units."""
        changed = {
            name: DIMENSIONS[name].format(value)
            for name, value in figures.items()
            if abs(value / getattr(self.gpu, name) - 1) > SAME
        }
        if changed.keys() & {"sms", "clock"}:  # a chip's rate must follow these, as it does in `gpu`
            for rate in CHIP_RATES.keys() & self._keys.keys():
                per_sm = CHIP_RATES[rate][0]
                del self._keys[rate]
                self._keys[per_sm] = getattr(self.gpu, per_sm)
        self._keys.update(title=title, **changed)
        self.gpu = amend(self.gpu, changed)
        return changed

    def set_constants(self, values: Mapping[Constant, float]) -> None:
        """Each is held within its physical bounds."""
        for constant, exact in values.items():
            family, name, (low, high) = constant.family, constant.name, constant.bounds
            value = {name: float(f"{min(max(exact, low), high):.4g}")}
            if name in Measured.model_fields and not family:
                self._keys.pop(name, None)  # outside its table, it would win
            self._table(*constant.table).update(value)
            self.gpu = amend(self.gpu, {constant.table[0]: {family: value} if family else value})

    def set_accuracy(self, accuracies: Mapping[tuple[str, str, str], Accuracy]) -> None:
        self._keys.pop("accuracy", None)
        for (family, _, kind), accuracy in accuracies.items():
            self._table("accuracy", family)[kind] = line = tomlkit.inline_table()
            line.update(accuracy.model_dump(mode="json", exclude_defaults=True))

    def save(self, path: Path, source: str) -> None:
        self._table("sources")["measured"] = source
        write_text(path, tomlkit.dumps(self._keys))

    def _table(self, *path: str) -> Any:
        table = self._keys
        for depth, name in enumerate(path, 1):
            table = table.setdefault(name, tomlkit.table(depth < len(path)))
        return table
