"""The tables that --explain prints."""

from collections.abc import Sequence

from tilecast.cli.render.columns import cell, title
from tilecast.cli.render.terminal import INDENT, bar, print_table, say, say_footnote
from tilecast.errors import flag, respelled
from tilecast.explain import gap as gaps
from tilecast.explain import remedies, side_effects, verdicts
from tilecast.explain.results import KERNEL, LAUNCH, Record, read, simulated
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Step
from tilecast.model.resources import Busy, Traffic
from tilecast.model.timing.occupancy import Occupancy
from tilecast.readable import duration, listed, percent, size
from tilecast.serving import Generation

NOTICEABLE = 1.005
NEGLIGIBLE = 0.0005  # of the time


def section(heading: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    say()
    say(heading, style="bold")
    print_table(header, rows, INDENT)


def _records(heading: str, records: Sequence[Record], keys: str) -> None:
    rows = [[cell(key, record) for key in keys.split()] for record in records]
    section(heading, [*map(title, keys.split())], rows)


def kernel(estimate: Estimate) -> None:
    launches = [read(LAUNCH, timed) | {"bound": timed.busy_us.bound} for timed in estimate.launches]
    _records("Launches", launches, "kernel blocks threads regs smem_bytes busy_sms waves bound time_us")
    limits(estimate.main.occupancy, f"Blocks of the {estimate.main.launch.kernel} that an SM can hold")
    resources(estimate.busy_us, estimate.traffic, estimate.time_us)
    gap(gaps.gap(estimate))
    doublings(estimate)


def step_launches(step: Step) -> None:
    calls = [
        {"operation": verdicts.label_of(op.name), "calls": op.count} | read(KERNEL, op.estimate)
        for op in step.operations
    ]
    keys = "operation calls time_us ideal_us blocks hbm_read_bytes bound evidence"
    _records("One call of each operation", calls, keys)


def simulation(estimate: Estimate) -> None:
    rows = [
        [
            timed.launch.kernel,
            *(duration(one.time_us) for one in (timed, run)),
            *(size(one.traffic.hbm_read_bytes) for one in (timed, run)),
            *(percent(one.traffic.l2_hit_rate) for one in (timed, run)),
        ]
        for timed, run in zip(estimate.launches, simulated(estimate), strict=True)
    ]
    header = ["kernel", "time", "simulated", "HBM read", "simulated", "L2 hits", "simulated"]
    section("Block by block, each launch from a cold cache", header, rows)


def limits(occupancy: Occupancy, heading: str = "") -> None:
    gpu, held = occupancy.gpu, occupancy.blocks_per_sm
    warps = -(-occupancy.threads // gpu.warp_size)
    uses = {
        "warps": (f"{warps:,}", f"{gpu.max_warps_per_sm:,}"),
        "regs": (f"{occupancy.regs * occupancy.threads:,}", f"{gpu.register_file // 4:,}"),
        "smem": (size(occupancy.smem_bytes), size(gpu.smem_per_sm)),
        "blocks": ("1", f"{occupancy.limits.blocks:,}"),
    }
    rows = [
        [name, *uses[name], "-" if most is None else f"{most:,}", "< binds" * (most == held)]
        for name, most in occupancy.limits._asdict().items()
    ]
    header = ["limit", "per block", "per SM", "blocks", ""]
    if heading:
        section(heading, header, rows)
    else:
        print_table(header, rows, INDENT)


def resources(busy: Busy, traffic: Traffic, time_us: float) -> None:
    moved = {name: size(getattr(traffic, f"{name}_bytes")) for name in ("hbm", "l2", "sram")}
    rows = [
        [name, moved.get(name, ""), duration(us), percent(us / time_us), bar(us / time_us)]
        for name, us in busy._asdict().items()
        if us
    ]
    header = ["resource", "bytes", "time", "of total", ""]
    section("What each resource would take alone (they overlap)", header, rows)


def gap(terms: Sequence[gaps.Term], whole: str = "the estimate") -> None:
    total_us = sum(term.time_us for term in terms)
    rows = [
        [name, "+" * (i > 0 and us > 0) + duration(us), bar(us / total_us)]
        for i, (name, us) in enumerate(terms)
        if abs(us) >= NEGLIGIBLE * total_us or not i
    ]
    section(f"From the ideal to {whole}", ["", "", ""], [*rows, ["estimate", duration(total_us), ""]])


def doublings(result: Estimate | Step | Generation) -> None:
    if not (tried := remedies.doublings(result)):
        return
    rows = [
        [
            one.change,
            duration(remedies.time_us(one.result)),
            f"{one.speedup:.2f}x",
            (verdicts.longer_phase(one.result) if isinstance(one.result, Generation) else one.result).bound,
            bar(one.speedup - 1),
            side_effects.other_splits(result, one.result),
        ]
        for one in tried
        if max(one.speedup, 1 / one.speedup) >= NOTICEABLE
    ]
    section(
        "Doubling one figure (--set FIGURE=2x)", ["figure", "time", "speed-up", "bound then", "", ""], rows
    )
    if idle := [one.change for one in tried if max(one.speedup, 1 / one.speedup) < NOTICEABLE]:
        say_footnote(f"No gain from {listed(idle, 'or')}.")
    if stuck := [one.change for one in tried if side_effects.keeps_its_tiles(result, one.result, one.change)]:
        say(respelled(side_effects.fixed_tiles(listed(stuck, "or")), flag), style="dim")
