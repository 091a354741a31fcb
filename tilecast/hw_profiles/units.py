"""Figures with units, as a datasheet writes them: "3350 GB/s", "50 MiB", "1980 MHz"."""

import math
import re
from dataclasses import dataclass

from tilecast.errors import InputError

# A comma must group thousands: "3,350" is read, while the decimal comma of "3,35" is refused.
_FIGURE = re.compile(r"\s*([-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|[\d_]*)\.?\d*(?:[eE][-+]?\d+)?)\s*([^\d.,]*?)\s*")


@dataclass(frozen=True)
class Dimension:
    """What a figure measures. Values are held in the unit whose scale is 1."""

    scales: dict[str, float]
    least_bare: float = 0  # below this, a number with no unit has surely lost it

    def parse(self, figure: object) -> float:
        match = _FIGURE.fullmatch(str(figure))
        try:
            number = float(match[1].replace(",", "")) if match else math.nan
        except ValueError:
            number = math.nan
        if match is None or not math.isfinite(number):
            raise InputError(f"{str(figure)[:80]!r} is not a number{self._hint}")
        if 0 < number < 1e-9:
            raise InputError(f"{figure} is too small to be meant")
        unit = match[2].replace(" ", "")
        if not unit:
            if 0 < number < self.least_bare:
                raise InputError(f"{figure} has no unit{self._hint}")
            return number
        scales = {name.lower(): scale for name, scale in self.scales.items()}
        in_bits = re.fullmatch(r"[KMGT]b(/s|ps)", unit)
        if in_bits or unit.lower() not in scales:
            raise InputError(f"{unit[:80]!r} is not a unit of this figure{self._hint}")
        return number * scales[unit.lower()]

    def format(self, value: float) -> str:
        """The value in the largest unit that keeps it exact to five digits, else the largest it fills."""
        filled = [(scale, name) for name, scale in self.scales.items() if scale <= value]
        if not filled:
            return f"{value:.6g}"
        exact = [unit for unit in filled if math.isclose(float(f"{value / unit[0]:.5g}") * unit[0], value)]
        scale, name = max(exact or filled, key=lambda unit: unit[0])
        return f"{value / scale:.6g} {name}"

    @property
    def _hint(self) -> str:
        return f"; use one of {', '.join(self.scales)}" if self.scales else ""


NUMBER = Dimension({})
# Datasheets write "80 GB" and "50 MB" for binary sizes.
CAPACITY = Dimension(
    {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
    | {"KB": 2**10, "MB": 2**20, "GB": 2**30, "TB": 2**40},
    least_bare=1024,
)
BANDWIDTH = Dimension({"MB/s": 1e6, "GB/s": 1e9, "TB/s": 1e12}, least_bare=1e6)
FREQUENCY = Dimension({"MHz": 1e6, "GHz": 1e9}, least_bare=1e6)
FLOP_RATE = Dimension(
    {"GFLOP/s": 1e9, "TFLOP/s": 1e12, "PFLOP/s": 1e15, "GFLOPS": 1e9, "TFLOPS": 1e12, "PFLOPS": 1e15},
    least_bare=1e6,
)
POWER = Dimension({"W": 1})
