"""A simulated server: how its latencies are spread, and the run over time."""

import numpy as np
from matplotlib.figure import Figure

from tilecast.plots import style
from tilecast.readable import duration
from tilecast.serving import Simulation

TITLES = {"ttft": "Time to first token", "tpot": "Time per output token", "itl": "Inter-token latency"}
TAIL_TICKS = (0, 50, 90, 99, 99.9, 99.99)
MAX_DOTS = 20_000


@style.styled()
def latency_percentiles(runs: dict[str, Simulation], *, title: str, subtitle: str = "") -> Figure:
    """Each latency against its percentile, on an axis that gives every further 9 the same room."""
    names = [name for name in TITLES if all(run.spreads[name].values for run in runs.values())]
    figure, panels = style.frame(
        title, subtitle, [TITLES[name] for name in names], (10.5 / len(names), 3.6), False
    )
    for axes, name in zip(panels, names, strict=True):
        nines = min(4.0, max(2.0, np.log10(max(run.spreads[name].ranks[-1] for run in runs.values()))))
        places, drawn = np.linspace(0, nines, 400), []
        for index, run in enumerate(runs.values()):
            drawn += (times_ms := [run.percentile(name, 100 * (1 - 10**-place)) for place in places])
            axes.plot(places, times_ms, color=style.colour(index))
            for percent in (50, 99) if len(runs) == 1 else ():
                point = _nines(percent), run.percentile(name, percent)
                axes.plot(*point, "o", color=style.colour(0))
                axes.annotate(duration(1e3 * point[1]), point, (5, -11), textcoords="offset points")
        style.log_axis(axes.yaxis, max(1e-3, np.quantile(drawn, 0.01)) / 1.4, 1.2 * max(drawn))
        ticks = {_nines(percent): f"{percent:g}" for percent in TAIL_TICKS if _nines(percent) < nines + 1e-6}
        style.set_ticks(axes.xaxis, list(ticks), ticks.__getitem__)
        axes.set(xlim=(0, max(2.6, nines)), xlabel="percentile", ylabel=f"{name.upper()} (ms)")
    return style.finish(
        figure, {name: style.key("-", style.colour(i)) for i, name in enumerate(runs) if name}
    )


@style.styled()
def run_over_time(run: Simulation, *, title: str, subtitle: str = "") -> Figure:
    """Requests running and waiting, the cache, and each request's TTFT and TPOT by when it arrived."""
    figure, [first] = style.frame(title, subtitle, size=(9.0, 7.0))
    first.remove()
    counts, cache, ttft, tpot = panels = figure.subplots(4, sharex=True, height_ratios=(3, 2, 3, 3))
    time_s, running, waiting, share = np.array(run.samples).T
    shades = {"running": style.colour(0), "waiting": style.colour(1)}
    counts.stackplot(time_s, running, waiting, colors=list(shades.values()), step="post", linewidth=0)
    cache.fill_between(time_s, 100 * share, step="post", color=style.colour(2), linewidth=0)
    counts.set(ylabel="requests", xlim=(0, run.duration_s))
    cache.set(ylabel="KV cache (%)", ylim=(0, 100))
    style.plain_axis(counts.yaxis, 4, whole=True)
    served = style.thinned(run.served, MAX_DOTS)
    for axes, name in (ttft, "ttft"), (tpot, "tpot"):
        dots = [(one.arrival_s, time_ms) for one in served if (time_ms := getattr(one, f"{name}_ms"))]
        if dots:
            arrival_s, times_ms = np.array(dots).T
            axes.plot(arrival_s, times_ms, ".", color=style.MUTED, markersize=3, alpha=0.5, rasterized=True)
            axes.axhline(run.percentile(name, 99), color=style.INK, linewidth=1, linestyle="--")
            style.log_axis(axes.yaxis, times_ms.min() / 1.2, times_ms.max() * 1.2)
        axes.set(ylabel=f"{name.upper()} (ms)")
    style.plain_axis(tpot.xaxis, 8)
    tpot.set_xlabel("time (s)")
    figure.align_ylabels(panels)
    legend = {name: style.key("s", shade) for name, shade in shades.items()}
    return style.finish(
        figure,
        legend
        | {"a request, at its arrival": style.key("."), "p99": style.key("--", style.INK, linewidth=1)},
    )


def _nines(percent: float) -> float:
    return float(-np.log10(1 - percent / 100))
