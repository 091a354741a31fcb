"""What would help: the same question, asked again with one thing changed."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu, load_gpu
from tilecast.model.dtypes import ELEMENT_BYTES, has_tensor_cores
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Deployment, Step
from tilecast.model.timing.occupancy import Occupancy
from tilecast.model.workloads import Attention, Gemm
from tilecast.readable import counted
from tilecast.serving import Generation

Changes = Mapping[str, Mapping[str, Any]]  # arguments to change, under the words for that change

WORTHWHILE = 1.15  # a smaller speed-up is within the error of most predictions
LIBRARIES = ("fa2", "fa3", "fa4", "cudnn", "flashinfer", "aiter", "ck")
DOUBLED = (
    "hbm_bandwidth",
    "tensor_rate",
    "sms",
    "clock",
    "exps_per_clock",
    "vector_rate",
    "sram_bandwidth",
    "l2_bandwidth",
    "l2_capacity",
    "smem_per_sm",
    "register_file",
    "llc_bandwidth",
    "link_bandwidth",
    "pcie_bandwidth",
)


class WhatIf(NamedTuple):
    change: str
    speedup: float
    result: Any

    def __str__(self) -> str:
        return f"{self.change} would be {self.speedup:.1f} times faster"


def remedy(estimate: Estimate) -> WhatIf | None:
    """The change most worth making: one that keeps the maths, or else a narrower format."""
    # Two libraries' errors do not cancel, so the other must win even at the slow end of its range.
    surest = sorted(_tried(estimate, _libraries(estimate)), key=lambda other: other.result.high_us)[:1]
    sure = [other for other in surest if other.result.high_us < estimate.time_us]
    same_maths = _best([*_tried(estimate, {**_splits(estimate), **_cascades(estimate)}), *sure])
    return same_maths or _best(_tried(estimate, _formats(estimate)))


def step_remedy(step: Step | Generation) -> WhatIf | None:
    """The narrower format that helps most, or else twice the GPUs."""
    narrower = _best(_tried(step, _model_formats(step.deployment)))
    return narrower or _best(_tried(step, _wider(step.deployment)))


def doublings(result: Estimate | Step | Generation) -> list[WhatIf]:
    """What twice each hardware figure would buy, the most first. `change` is the figure's name."""
    gpu = gpu_of(result)
    changes = {name: {"gpu": load_gpu(gpu, {name: "2x"})} for name in DOUBLED if getattr(gpu, name)}
    return sorted(_tried(result, changes), key=lambda what_if: -what_if.speedup)


def room_for_one_more(block: Occupancy) -> Occupancy | None:
    """The block with the least cut to its registers and shared memory that lets an SM hold more of them."""
    if not block.question or {"warps", "blocks"} & set(block.limiter.split("+")):
        return None
    changes = {}
    for limit, name in (("regs", "regs"), ("smem", "smem_bytes")):
        if getattr(block.limits, limit) == block.blocks_per_sm:

            def binds(amount: int, limit: str = limit, name: str = name) -> bool:
                return bool(getattr(block.asked_again(**{name: amount}).limits, limit) <= block.blocks_per_sm)

            changes[name] = bisect_left(range(1, getattr(block, name)), True, key=binds)
    return block.asked_again(**changes) if all(changes.values()) else None


def gpu_of(result: Estimate | Step | Generation) -> Gpu:
    return result.gpu if isinstance(result, Estimate) else result.deployment.gpu


def time_us(result: Estimate | Step | Generation) -> float:
    return 1e6 * result.latency_s if isinstance(result, Generation) else result.time_us


def _tried(result: Any, changes: Changes) -> Iterator[WhatIf]:
    for change, arguments in changes.items():
        try:
            changed = result.asked_again(**arguments)
        except InputError:  # this GPU or kernel cannot do that
            continue
        yield WhatIf(change, time_us(result) / time_us(changed), changed)


def _best(what_ifs: Iterable[WhatIf]) -> WhatIf | None:
    best = max(what_ifs, key=lambda what_if: what_if.speedup, default=None)
    return best if best and best.speedup >= WORTHWHILE else None


def _splits(estimate: Estimate) -> Changes:
    work, main = estimate.workload, estimate.main
    if not isinstance(work, Attention) or work.phase == "backward":
        return {}
    one_wave = estimate.gpu.sms * main.launch.splits // main.launch.block_count
    counts = sorted({2**power for power in range(8)} | {min(max(one_wave, 1), 128)})
    return {counted(count, "split"): {"splits": count, "split_policy": None} for count in counts}


def _cascades(estimate: Estimate) -> Changes:
    if isinstance(estimate.workload, Attention) and estimate.workload.shared_prefix:
        return {"one call with no cascade": {"shared_prefix": 0, "impl": estimate.impl}}
    return {}


def _libraries(estimate: Estimate) -> Changes:
    if not isinstance(estimate.workload, Attention):
        return {}
    return {name: {"impl": name} for name in LIBRARIES if name != estimate.impl}


def _formats(estimate: Estimate) -> Changes:
    work, streaming = estimate.workload, estimate.bound == "hbm"
    if isinstance(work, Attention) and streaming and ELEMENT_BYTES[work.kv_dtype] > 1:
        return {"an fp8 KV cache": {"kv_dtype": "fp8"}}
    if isinstance(work, Gemm) and streaming and ELEMENT_BYTES[work.weight_dtype] > 1:
        return {"fp8 weights": {"weight_dtype": "fp8"}}
    if work.flops and ELEMENT_BYTES[work.dtype] > 1 and has_tensor_cores(estimate.gpu, "fp8"):
        return {"fp8": {"dtype": "fp8"}}
    return {}


def _model_formats(deployment: Deployment) -> Changes:
    changes = {
        "fp8 weights": ("weight_dtype", deployment.expert_dtype),
        "an fp8 KV cache": ("kv_dtype", deployment.kv_dtype),
    }
    return {words: {name: "fp8"} for words, (name, dtype) in changes.items() if ELEMENT_BYTES[dtype] > 1}


def _wider(deployment: Deployment) -> Changes:
    tp = 2 * deployment.tp
    return {f"TP {tp}": {"tp": tp}} if tp <= deployment.gpu.link_gpus else {}
