"""A GPU's ceilings. Each is a band, from what is achievable up to what is rated."""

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
from tilecast.plots.rooflines.trails import TERA
from tilecast.plots.style import INK, MUTED
from tilecast.readable import digits

BAND = "#f0f2f5"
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
        reached = f"{digits(self.achievable)} of " * (self.efficiency < 1)
        return f"{self.name}: {reached}{digits(self.rated)} {unit}"


class Ceilings:
    def __init__(self, gpu: Gpu, dtypes: Collection[str]) -> None:
        measured = gpu.measured
        self.slopes = (
            Roof("HBM", gpu.hbm_bandwidth / TERA, measured.hbm_efficiency),
            Roof("L2", gpu.l2_bandwidth / TERA, measured.l2_efficiency),
            Roof("SRAM", gpu.sram_bandwidth / TERA, 1.0),  # its efficiency is a kernel's, not the GPU's
        )
        rates = grouped(sorted(dtypes or ["bf16"]), lambda dtype: peak_flops(gpu, dtype) / TERA)
        self.peaks = [
            Roof("/".join(names), rate, _gemm_efficiency(gpu, names[0]))
            for rate, names in sorted(rates.items())
        ]
        self.top = self.peaks[-1]

    @property
    def ridges(self) -> list[float]:
        """FLOPs a byte at which each rated slope meets the highest rated peak."""
        return [self.top.rated / slope.rated for slope in self.slopes]

    def draw(self, axes: Axes) -> None:
        (left, right), top, (hbm, _, sram) = axes.get_xlim(), self.top, self.slopes
        for slope in self.slopes:
            ridges = _ridges(top, slope)
            _draw_band(axes, [(left, left * slope.rated), (left, left * slope.achievable)], ridges)
            axes.plot(*zip(*ridges, strict=True), "D", color=MUTED, markersize=3)
        for peak in self.peaks:
            _draw_band(axes, _ridges(peak, sram), [(right, peak.rated), (right, peak.achievable)])
        xs = left, top.achievable / hbm.achievable, right
        axes.plot(xs, [min(top.achievable, x * hbm.achievable) for x in xs], color=INK, linewidth=1.8)

    def label(self, axes: Axes, labeller: Labeller) -> None:
        (left, right), bottom, height = axes.get_xlim(), axes.get_ylim()[0], self.top.rated
        for ridge in self.ridges:
            labeller.above((ridge, height), f"{ridge:,.0f}" if ridge >= 10 else f"{ridge:.2g}", MUTED)
        for peak in reversed(self.peaks):
            labeller.along((left, peak.rated), (right, peak.rated), peak.text("TFLOP/s"), level=True)
        for slope in reversed(self.slopes):
            start = max(left, bottom / slope.rated)
            labeller.along((start, start * slope.rated), (height / slope.rated, height), slope.text("TB/s"))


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


def _draw_band(axes: Axes, starts: Sequence[Spot], ends: Sequence[Spot]) -> None:
    """Each pair of ends has the rated line's first."""
    axes.add_patch(Polygon([*starts, *reversed(ends)], color=BAND, linewidth=0, zorder=0))
    for start, end, dashes in zip(starts, ends, ("--", "-"), strict=True):
        axes.plot(*zip(start, end, strict=True), dashes, color=MUTED, linewidth=0.9)
