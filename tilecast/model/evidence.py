"""Which timings vouch for a call: those of its kernel, engine, GPU and kind of shape, and no others."""

from tilecast.hw_profiles import Accuracy, Evidence, Gpu
from tilecast.hw_profiles.engine import ENGINES, builtin_engine
from tilecast.hw_profiles.families import extrapolated
from tilecast.model.launch import Launch
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention, HostWork, Workload

WEAKEST_FIRST: tuple[Evidence, ...] = ("extrapolated", "published", "measured")
# Whole requests check host costs only in sum, so this is a judgement: engines' releases differ as much.
HOST_RANGE = {"low": 0.6, "high": 2.0}


def kind_of(work: Workload, launch: Launch, choice: KernelChoice) -> str:
    """What a family's accuracy is kept under. Engines call one attention kernel in different ways."""
    if not isinstance(work, Attention):
        return work.kind
    several = work.phase == "decode" and work.q_len > 1
    kind = "spilling " * bool(launch.spills) + "multi-token " * several + work.kind
    if engine := choice.engine:
        alike = (name for name in ENGINES if builtin_engine(name).attention == engine.attention)
        return f"{kind} in {engine.name if engine.name in ENGINES else next(alike, engine.name)}"
    return f"paged {kind}" if choice.page_size else kind


def unchecked(gpu: Gpu) -> Accuracy:
    return extrapolated("kernel" if gpu.accuracy else "gpu")


def accuracy_of(work: Workload, gpu: Gpu, impl: str, launch: Launch, choice: KernelChoice) -> Accuracy:
    if isinstance(work, HostWork):
        checked = gpu.accuracy and gpu.name in work.engine.host.checked_on
        return Accuracy(evidence="published" if checked else "extrapolated", **HOST_RANGE)
    kinds = gpu.accuracy.get(launch.family, {})
    timed = kinds.get(kind_of(work, launch, choice))
    if not isinstance(work, Attention):
        return timed or unchecked(gpu)
    if timed and impl in timed.impls and work.head_dim in timed.head_dims:
        return timed
    # Release 0.1.0's files do not say what was timed, so they vouch for the whole kind.
    whole = timed or kinds.get(work.kind)
    return whole if whole and not whole.impls else unchecked(gpu)
