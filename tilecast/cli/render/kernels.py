"""One kernel call, or one block's occupancy, at the terminal."""

from inspect import signature

from tilecast.cli.render import summary, working
from tilecast.cli.render.columns import label
from tilecast.cli.render.terminal import say
from tilecast.explain import remedies, verdicts
from tilecast.model.estimate import Estimate
from tilecast.model.timing.core import TimedLaunch
from tilecast.model.timing.occupancy import Occupancy
from tilecast.model.workloads import Attention, Gemm
from tilecast.readable import counted, duration, listed, size

LIMITS = {"warps": "warp slots", "regs": "registers", "smem": "shared memory", "blocks": "block slots"}


def show(estimate: Estimate) -> None:
    name, shape = described(estimate)
    opening = f"{name} on {estimate.gpu.label} takes {duration(estimate.time_us)}"
    summary.say_verdict(opening, verdicts.cause(estimate), remedies.remedy(estimate))
    say()
    summary.print_facts(
        shape=shape,
        time=summary.time_fact(estimate),
        rate=summary.rate_fact(estimate),
        power=summary.power_fact(estimate, estimate.gpu),
        launch=_launch_fact(estimate.main),
        traffic=summary.traffic_fact(estimate.traffic),
        evidence=summary.evidence_fact(estimate.evidence),
    )


def _launch_fact(main: TimedLaunch) -> str:
    splits = f" ({main.launch.splits} splits)" if main.launch.splits > 1 else ""
    grid = f"{counted(main.blocks, 'block')}{splits} of {main.launch.threads} threads"
    held = f"{counted(main.occupancy.blocks_per_sm, 'block')} per SM"
    spills = f"; each thread spills about {counted(main.launch.spills, 'register')}" * bool(
        main.launch.spills
    )
    return f"{grid} in {main.waves:,.2f} waves; {held}, {main.occupancy.occupancy:.1%} occupancy{spills}"


def described(estimate: Estimate) -> tuple[str, str]:
    """What ran, and its shape."""
    work = estimate.workload
    if not isinstance(work, Attention):
        sizes = {name: getattr(work, name) for name in signature(type(work)).parameters}
        kind = "GEMM" if isinstance(work, Gemm) else "call"
        return f"This {estimate.impl} {kind}", label(
            sizes, [name for name in sizes if sizes[name] is not None]
        )
    parts = (
        f"batch {work.batch:,}",
        f"{work.q_heads}/{work.kv_heads} heads of {work.head_dim}"
        + f"/{work.v_head_dim}" * (work.v_head_dim != work.head_dim),
        "up to " * (work.tokens < work.batch * work.q_len) + counted(work.q_len, "new token"),
        "up to " * (len(work.sequences) > 1) + counted(work.kv_len, "key"),
        f"window {work.window:,}" if work.window else "causal" * work.causal,
        "a block mask" * bool(work.block_mask),
        f"{work.shared_prefix:,} of them shared" * bool(work.shared_prefix),
        work.dtype + f" with its cache in {work.kv_dtype}" * (work.kv_dtype != work.dtype),
    )
    return f"This {estimate.impl} {work.phase}", ", ".join(filter(None, parts))


def show_occupancy(block: Occupancy) -> None:
    gpu = block.gpu
    if block.blocks_per_sm:
        limits = listed([LIMITS[limit] for limit in block.limiter.split("+")])
        held = f"holds {counted(block.blocks_per_sm, 'block')}, {block.occupancy:.1%} of its warps"
        say(f"An SM of {gpu.label} {held}, limited by {limits}{_one_more(block)}.", style="bold")
    else:
        say(f"This cannot launch on {gpu.label}: {block.reason}.", style="bold")
    say()
    working.limits(block)


def _one_more(block: Occupancy) -> str:
    roomier = remedies.room_for_one_more(block)
    if roomier is None:
        return ""
    savings = [f"{roomier.regs} registers"] * (roomier.regs != block.regs)
    savings += [f"{size(roomier.smem_bytes)} of shared memory"] * (roomier.smem_bytes != block.smem_bytes)
    return f"; with {listed(savings)} it would hold {roomier.blocks_per_sm}"
