"""Latency percentiles against the rate of requests, for each GPU's fleet."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from tilecast.plots import style
from tilecast.plots.results import gpu_indices, question
from tilecast.plots.style import INK, MUTED
from tilecast.serving import Comparison
from tilecast.serving.comparison import targets_of

OVERSHOOT = 5  # times the target, above which a line leaves the panel


def latencies_drawn(comparison: Comparison) -> list[str]:
    """Those with a target, and at least one of the first token and one of the later ones."""
    limits = targets_of(comparison).limits_ms
    return ["TTFT", *([name for name in limits if name != "TTFT"] or ["ITL"])]


@style.styled()
def latency_against_load(
    comparison: Comparison,
    latencies: Sequence[str] = (),
    *,
    title: str = "Latency against load",
    subtitle: str | None = None,
    size: tuple[float, float] = (4.4, 3.6),
) -> Figure:
    """A panel for each latency, with the median and the targets' percentile of each fleet."""
    trials, latencies = comparison.trials, latencies or latencies_drawn(comparison)
    assert trials
    subtitle = question(comparison) if subtitle is None else subtitle
    figure, grid = style.frame(title, subtitle, [""] * len(latencies), size, shared=False)
    named = sorted(zip(gpu_indices(comparison), comparison.choices, strict=True), key=lambda pair: pair[0])
    curves = [(index, choice, choice.fleet.curve()) for index, choice in named if choice.fleet]
    legend: style.Legend = {}
    for axes, name in zip(grid, latencies, strict=True):
        target = trials.targets.limits_ms.get(name)
        drawn, at_rate = [target] if target else [], [target or 0]
        for index, choice, curve in curves:
            tail, median = (
                [run.percentile(name.lower(), at) for run in curve.values()] for at in (trials.percentile, 50)
            )
            shade, label = (
                style.colour(index),
                f"{choice.gpus_needed:,} \N{MULTIPLICATION SIGN} {choice.gpu.label}",
            )
            [legend[label]] = axes.plot(
                list(curve), tail, marker=style.marker(index), color=shade, ms=3.5, lw=1.6
            )
            axes.plot(list(curve), median, ":", color=shade, lw=1.3)
            drawn += [time_ms for time_ms in tail + median if time_ms]
            at_rate.append(tail[list(curve).index(trials.rate)])
        low, high = min(drawn or [1]), min(max(drawn or [1]), OVERSHOOT * max(at_rate) or 1)
        style.log_axis(axes.yaxis, low / 1.3, high * 1.3)
        axes.set_xlim(0, 1.04 * max(max(curve) for *_, curve in curves))
        style.plain_axis(axes.xaxis, 7)
        axes.axvline(trials.rate, color=INK, lw=0.8)
        if target:
            axes.axhspan(target, high * 1.3, color=MUTED, alpha=0.08, linewidth=0)
            axes.axhline(target, linestyle="--", color=MUTED, linewidth=1)
        axes.set(xlabel="requests/s", ylabel=f"{name} (ms)")
    legend |= {
        f"p{trials.percentile:g}": style.key("-"),
        "median": style.key(":"),
        "your load": style.key("|", INK, ms=10),
    }
    if trials.targets.limits_ms.keys() & latencies:
        legend["target"] = style.key("--", linewidth=1)
    return style.finish(figure, legend)
