"""A GPU's roofs. Each is a line at the rated figure, over a band that reaches down to the achievable one."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.patches import Polygon

from tilecast.grouping import grouped
from tilecast.hw_profiles import Gpu
from tilecast.model.calls import gemm
from tilecast.model.dtypes import peak_flops
from tilecast.model.timing.occupancy import CannotLaunchError
from tilecast.plots.labels import Labeller, Spot
from tilecast.plots.style import INK, MUTED, colour
from tilecast.readable import digits

TERA = 1e12
LLC = "Infinity Cache"
# The levels of memory, the farthest first. A level's roof and its points share its colour.
SHADES = {"HBM": colour(0), LLC: colour(3), "L2": colour(1), "SRAM": colour(2)}
BAND_ALPHA = 0.14
GEMM_SIDES = 4096, 8192


class Roof(NamedTuple):
    """In TB/s or TFLOP/s."""

    name: str
    rated: float
    efficiency: float

    @property
    def achievable(self) -> float:
        return self.rated * self.efficiency

    def text(self, unit: str) -> str:
        return f"{self.name}: {digits(self.rated)} {unit}"


def slopes_of(gpu: Gpu) -> dict[str, Roof]:
    measured = gpu.measured
    slopes = (
        Roof("HBM", gpu.hbm_bandwidth / TERA, measured.hbm_efficiency),
        Roof(LLC, gpu.llc_bandwidth / TERA, measured.llc_efficiency),
        Roof("L2", gpu.l2_bandwidth / TERA, measured.l2_efficiency),
        Roof("SRAM", gpu.sram_bandwidth / TERA, 1.0),  # its efficiency is a kernel's, not the GPU's
    )
    return {slope.name: slope for slope in slopes if slope.rated}


class Ceilings:
    def __init__(self, gpu: Gpu, dtypes: Collection[str], levels: Collection[str] = SHADES) -> None:
        self.slopes = [slope for name, slope in slopes_of(gpu).items() if name in levels]
        rates = grouped(sorted(dtypes or ["bf16"]), lambda dtype: peak_flops(gpu, dtype) / TERA)
        self.peaks = [
            Roof("/".join(names), rate, _gemm_efficiency(gpu, names[0]))
            for rate, names in sorted(rates.items())
        ]
        self.top = self.peaks[-1]

    @property
    def ridges(self) -> list[float]:
        """FLOPs per byte at which each slope meets the highest peak."""
        return [self.top.rated / slope.rated for slope in self.slopes]

    def draw(self, axes: Axes) -> None:
        (left, right), fastest = axes.get_xlim(), max(self.slopes, key=lambda slope: slope.rated)
        for slope in self.slopes:
            starts = (left, left * slope.rated), (left, left * slope.achievable)
            _draw_roof(axes, starts, _ridges(self.top, slope), SHADES[slope.name])
        for peak in self.peaks:
            ends = (right, peak.rated), (right, peak.achievable)
            _draw_roof(axes, _ridges(peak, fastest), ends, INK if peak is self.top else MUTED)

    def label(self, axes: Axes, labeller: Labeller) -> None:
        (left, right), bottom, height = axes.get_xlim(), axes.get_ylim()[0], self.top.rated
        for slope, ridge in zip(self.slopes, self.ridges, strict=True):
            labeller.above(
                (ridge, height), f"{ridge:,.0f}" if ridge >= 10 else f"{ridge:.2g}", SHADES[slope.name]
            )
        for peak in reversed(self.peaks):
            labeller.along(
                (min(self.ridges) * peak.rated / height, peak.rated),
                (right, peak.rated),
                peak.text("TFLOP/s"),
                INK,
                level=True,
            )
        for slope in reversed(self.slopes):
            start = max(left, bottom / slope.rated)
            ends = (start, start * slope.rated), (height / slope.rated, height)
            labeller.along(*ends, slope.text("TB/s"), SHADES[slope.name])


def _gemm_efficiency(gpu: Gpu, dtype: str) -> float:
    """The share of the peak that a large library GEMM reaches, which is how an empirical roofline sets it."""
    try:
        products = [gemm(gpu=gpu, m=side, n=side, k=side, dtype=dtype) for side in GEMM_SIDES]
    except CannotLaunchError:
        return gpu.measured.tensor_efficiency
    return max(1e6 * product.flops / product.time_us for product in products) / peak_flops(gpu, dtype)


def _ridges(peak: Roof, slope: Roof) -> list[Spot]:
    """Where the two meet: as rated, and as achievable."""
    return [(peak.rated / slope.rated, peak.rated), (peak.achievable / slope.achievable, peak.achievable)]


def _draw_roof(axes: Axes, starts: Sequence[Spot], ends: Sequence[Spot], shade: str) -> None:
    """Each pair of ends has the rated line's first."""
    band = Polygon([*starts, *reversed(ends)], color=MUTED if shade == INK else shade, alpha=BAND_ALPHA)
    axes.add_patch(band).set(linewidth=0, zorder=0.6)
    axes.plot(*zip(starts[0], ends[0], strict=True), color=shade, linewidth=1.5)
