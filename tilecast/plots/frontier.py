"""Latency against throughput for each GPU of a comparison."""

from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Literal

from matplotlib.figure import Figure

from tilecast.explain.results import RESULTS
from tilecast.plots import style
from tilecast.plots.labels import Labeller
from tilecast.plots.results import gpu_indices, question
from tilecast.plots.style import INK, MUTED
from tilecast.serving import Choice, Comparison, Generation

Latency = Literal["tpot_ms", "ttft_ms"]
MAX_NAMED = 4  # with more GPUs, no set-up is named


@style.styled()
def latency_throughput(
    comparison: Comparison,
    latency: Latency = "tpot_ms",
    *,
    title: str = "Latency against throughput",
    subtitle: str | None = None,
    size: tuple[float, float] = (7.6, 4.8),
) -> Figure:
    """For each GPU, a line through the set-ups that no other beats on both, and a star on the one chosen."""
    subtitle = question(comparison) if subtitle is None else subtitle
    figure, [axes] = style.frame(title, subtitle, size=size)
    spot = attrgetter(latency, "tokens_per_s_per_gpu")
    legend: style.Legend = {}
    spots = []
    indexed = list(zip(gpu_indices(comparison), comparison.choices, strict=True))
    for index, choice in sorted(indexed, key=itemgetter(0)):
        shade, line = style.colour(index), _frontier(choice, spot)
        name = choice.gpu.label + " (too small)" * (not choice.best.fits)
        [legend[name]] = axes.plot(
            *zip(*line, strict=True), marker=style.marker(index), color=shade, ms=3.5, lw=1.5
        )
        fill, edge = (shade, INK) if choice.meets_targets else ("white", shade)
        axes.plot(*spot(choice.best), "*", markersize=14, mfc=fill, mec=edge, mew=0.7, zorder=4)
        spots += [*line, spot(choice.best)]
    for met in sorted({choice.meets_targets for choice in comparison.choices}, reverse=True):
        name, fill = ("best set-up", MUTED) if met else ("nearest miss", "white")
        legend[name] = style.key("*", ms=11, mfc=fill)

    target = getattr(comparison, f"max_{latency}")
    times, rates = [x for x, _ in spots] + [target] * bool(target), [y for _, y in spots]
    style.log_axis(axes.xaxis, min(times) / 1.3, max(times) * 1.3)
    axes.set_ylim(0, 1.12 * max(rates))
    style.plain_axis(axes.yaxis, 8)
    if target:
        axes.axvspan(target, axes.get_xlim()[1], color=MUTED, alpha=0.08, linewidth=0)
        axes.plot([target] * 2, axes.get_ylim(), "--", color=MUTED, linewidth=1)
        legend[f"target, {style.number(target)} ms"] = style.key("--", linewidth=1)
    style.name_axes([axes], f"{RESULTS[latency].title} (ms)", "output tokens/s per GPU")
    style.finish(figure, legend)
    labeller = Labeller(axes)
    for index, choice in sorted(indexed, key=itemgetter(0)) if len(indexed) <= MAX_NAMED else ():
        best = choice.best
        labeller.beside(spot(best), f"{best.deployment.layout}, batch {best.batch:,}", style.colour(index))
    return figure


def _frontier(choice: Choice, spot: Callable[[Generation], tuple[float, float]]) -> list[tuple[float, float]]:
    """Fastest first, each set-up with more throughput than every faster one."""
    line: list[tuple[float, float]] = []
    for time_ms, rate in sorted(map(spot, choice.candidates or [choice.best]), key=lambda s: (s[0], -s[1])):
        if not line or rate > line[-1][1]:
            line.append((time_ms, rate))
    return line
