"""What the figures read from predictions: bytes by level, and the question."""

from tilecast.explain.checkpoints import weights_fact
from tilecast.model.resources import Traffic
from tilecast.readable import counted, listed
from tilecast.serving import Comparison

LEVELS = ("HBM", "L2", "SRAM")
GROUPS = {
    "matmul": "GEMMs",
    "attention": "attention",
    "experts": "experts",
    "elementwise": "element-wise",
    "communication": "communication",
    "engine": "engine",
}


def level_bytes(traffic: Traffic) -> dict[str, float]:
    return dict(zip(LEVELS, (traffic.hbm_bytes, traffic.l2_bytes, traffic.sram_bytes), strict=True))


def question(comparison: Comparison) -> str:
    """What was asked, in one line."""
    run = comparison.choices[0].best
    limits = {"TTFT": comparison.max_ttft_ms, "TPOT": comparison.max_tpot_ms}
    targets = [f"{ms:,g} ms {what}" for what, ms in limits.items() if ms]
    parts = [
        f"{comparison.model.name} with {weights_fact(run.deployment)}",
        f"{run.input_len:,} tokens in and {run.output_len:,} out",
        f"at most {listed(targets)}" if targets else "no latency target",
        f"{counted(comparison.users, 'user')} at once" if comparison.users else "",
    ]
    return "; ".join(filter(None, parts)) + "."
