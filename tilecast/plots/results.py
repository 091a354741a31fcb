"""What the figures read from predictions: bytes by level, and the question."""

from tilecast.explain.checkpoints import weights_fact
from tilecast.explain.fleets import load_fact
from tilecast.model.resources import Traffic
from tilecast.readable import counted, listed
from tilecast.serving import Comparison
from tilecast.serving.comparison import targets_of

LEVELS = ("HBM", "L2", "SRAM")
# Places in the palette. The colours that a roofline gives to levels of memory come last.
GPU_ORDER = (1, 2, 6, 4, 5, 7, 3, 0)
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


def gpu_indices(comparison: Comparison) -> list[int]:
    """Each choice's colour and marker. They go by its name, so that no price changes them."""
    labels = sorted(choice.gpu.label for choice in comparison.choices)
    places = [labels.index(choice.gpu.label) for choice in comparison.choices]
    return [place - place % len(GPU_ORDER) + GPU_ORDER[place % len(GPU_ORDER)] for place in places]


def question(comparison: Comparison) -> str:
    """What was asked, in one line."""
    run = comparison.choices[0].best
    targets = [f"{ms:,g} ms {what}" for what, ms in targets_of(comparison).limits_ms.items()]
    at = f" at p{trials.percentile:g}" if (trials := comparison.trials) else ""
    parts = [
        f"{comparison.model.name} with {weights_fact(run.deployment)}",
        load_fact(comparison) if trials else f"{run.input_len:,} tokens in and {run.output_len:,} out",
        f"at most {listed(targets)}{at}" if targets else "no latency target",
        f"{counted(comparison.users, 'user')} at once" if comparison.users else "",
    ]
    return "; ".join(filter(None, parts)) + "."
