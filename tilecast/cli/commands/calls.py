"""The commands for one kernel call: attention, gemm and occupancy."""

from typing import Annotated

import typer

from tilecast.cli.options import View, sweeps
from tilecast.cli.render import working
from tilecast.cli.render.respond import Page, respond
from tilecast.cli.render.summary import (
    evidence_fact,
    print_facts,
    rate_fact,
    say_verdict,
    time_fact,
    traffic_fact,
)
from tilecast.cli.render.terminal import say
from tilecast.explain import remedies, verdicts
from tilecast.explain.remedies import Ask
from tilecast.model.estimate import Estimate
from tilecast.model.schedules.choice import TILE_OPTIONS
from tilecast.model.timing.core import TimedLaunch
from tilecast.model.timing.occupancy import Occupancy
from tilecast.model.workloads import Attention, Gemm
from tilecast.readable import counted, duration, listed, size
from tilecast.tables.kinds import ATTENTION, GEMM, OCCUPANCY, SIMULATED
from tilecast.tables.sweep import Sweep

COLUMNS = (
    "time_us",
    "bound",
    "impl",
    "splits",
    "evidence",
    "waves",
    "blocks",
    "low_us",
    "hbm_read_bytes",
    "ideal_us",
)
TILE_COLUMNS = ("time_us", "bound", "smem_bytes", "regs", "occupancy", *COLUMNS[2:])
SIMULATED_COLUMNS = ("time_us", "simulated_us", "hbm_read_bytes", "simulated_hbm_read_bytes", *COLUMNS[1:6])
LIMITS = {"warps": "warp slots", "regs": "registers", "smem": "shared memory", "blocks": "block slots"}


@sweeps(ATTENTION.defaults)
def attention(
    sweep: Sweep,
    view: View,
    simulate: Annotated[
        bool,
        typer.Option(
            "--simulate", help="Also run it block by block, through an LRU cache.", rich_help_panel="Output"
        ),
    ] = False,
) -> None:
    """Predict one attention call: decode, prefill or backward.

    tilecast attention --batch 1,8,32 --q-heads 32 --kv-heads 8 --head-dim 128 --kv-len 8k
    """
    if simulate:
        respond(Page(SIMULATED, SIMULATED_COLUMNS, _show_simulated, working.kernel), sweep, view)
    else:
        columns = TILE_COLUMNS if sweep.axes.keys() & TILE_OPTIONS else COLUMNS
        respond(Page(ATTENTION, columns, _show_kernel, working.kernel), sweep, view)


@sweeps(GEMM.defaults)
def gemm(sweep: Sweep, view: View) -> None:
    """Predict one matrix product of an m x k activation and an n x k weight.

    tilecast gemm --m 1..4k:x4 --n 14336 --k 4096
    """
    respond(Page(GEMM, COLUMNS, _show_kernel, working.kernel), sweep, view)


@sweeps(OCCUPANCY.defaults)
def occupancy(sweep: Sweep, view: View) -> None:
    """Count the blocks that an SM holds at once, and say what limits them.

    tilecast occupancy --threads 128 --regs 168 --smem-bytes 64KiB
    """
    columns = ("occupancy", "blocks_per_sm", "limiter")
    respond(Page(OCCUPANCY, columns, _show_occupancy), sweep, view)


def _show_kernel(ask: Ask) -> None:
    estimate: Estimate = ask()
    name, shape = described(estimate)
    opening = f"{name} on {estimate.gpu.label} takes {duration(estimate.time_us)}"
    say_verdict(opening, verdicts.cause(estimate), remedies.remedy(ask, estimate))
    say()
    print_facts(
        shape=shape,
        time=time_fact(estimate),
        rate=rate_fact(estimate),
        launch=_launch_fact(estimate.main),
        traffic=traffic_fact(estimate.traffic),
        evidence=evidence_fact(estimate.evidence),
    )


def _show_simulated(ask: Ask) -> None:
    _show_kernel(ask)
    working.simulation(ask())


def _launch_fact(main: TimedLaunch) -> str:
    splits = f" ({main.launch.splits} splits)" if main.launch.splits > 1 else ""
    grid = f"{counted(main.blocks, 'block')}{splits} of {main.launch.threads} threads"
    held = f"{main.occupancy.blocks_per_sm} an SM, {main.occupancy.occupancy:.1%} occupancy"
    return f"{grid} in {main.waves:,.2f} waves; {held}"


def described(estimate: Estimate) -> tuple[str, str]:
    """What ran, and its shape."""
    work = estimate.workload
    if isinstance(work, Gemm):
        weights = f" with {work.weight_dtype} weights" * (work.weight_dtype != work.dtype)
        return (
            f"This {estimate.impl} GEMM",
            f"m {work.m:,}, n {work.n:,}, k {work.k:,}, {work.dtype}{weights}",
        )
    assert isinstance(work, Attention)
    parts = (
        f"batch {work.batch:,}",
        f"{work.q_heads}/{work.kv_heads} heads of {work.head_dim}"
        + f"/{work.v_head_dim}" * (work.v_head_dim != work.head_dim),
        "up to " * (work.tokens < work.batch * work.q_len) + counted(work.q_len, "new token"),
        "up to " * (len(work.sequences) > 1) + counted(work.kv_len, "key"),
        f"window {work.window:,}" if work.window else "causal" * work.causal,
        work.dtype + f" with its cache in {work.kv_dtype}" * (work.kv_dtype != work.dtype),
    )
    return f"This {estimate.impl} {work.phase}", ", ".join(filter(None, parts))


def _show_occupancy(ask: Ask) -> None:
    block: Occupancy = ask()
    gpu = ask.keywords["gpu"]
    if block.blocks_per_sm:
        limits = listed([LIMITS[limit] for limit in block.limiter.split("+")])
        held = f"holds {counted(block.blocks_per_sm, 'block')}, {block.occupancy:.1%} of its warps"
        say(f"An SM of {gpu.label} {held}, limited by {limits}{_one_more(ask, block)}.", style="bold")
    else:
        say(f"This cannot launch on {gpu.label}: {block.reason}.", style="bold")
    say()
    working.limits(block, gpu)


def _one_more(ask: Ask, block: Occupancy) -> str:
    roomier = remedies.room_for_one_more(ask, block)
    if roomier is None:
        return ""
    savings = [f"{roomier.regs} registers"] * (roomier.regs != block.regs)
    savings += [f"{size(roomier.smem_bytes)} of shared memory"] * (roomier.smem_bytes != block.smem_bytes)
    return f"; with {listed(savings)} it would hold {roomier.blocks_per_sm}"
