"""The public call, with the arguments and defaults of the command of the same name."""

from collections.abc import Mapping
from typing import Any, Unpack

from tilecast.errors import InputError
from tilecast.hw_profiles import GpuLike
from tilecast.model.inputs.keywords import among, declared
from tilecast.model.llm.checkpoints.load import ModelLike
from tilecast.model.llm.deployment import Options, deploy
from tilecast.serving.requests import read_requests
from tilecast.serving.simulation.cluster import run
from tilecast.serving.simulation.plan import Plan
from tilecast.serving.simulation.result import Simulation
from tilecast.serving.simulation.traffic import TrafficOptions, read_traffic

DRAFT_LEN = 3


class SimulateOptions(Options, TrafficOptions, total=False):
    chunk_size: int | None
    max_seqs: int | None
    replicas: int | None
    prefill_replicas: int | None
    prefill_tp: int | None
    step_overhead_us: float | None
    draft: ModelLike | float | None
    draft_len: int | None
    acceptance: float | None


@declared(engine="vllm")
def simulate(model: ModelLike, *, gpu: GpuLike, **options: Unpack[SimulateOptions]) -> Simulation:
    """Simulate a server under traffic, step by step: TTFT, TPOT and inter-token latency (ITL), with tails."""
    given: dict[str, Any] = dict(options)
    return run(read_plan(model, gpu, given), read_traffic(**among(TrafficOptions, given)))


def read_plan(model: ModelLike, gpu: GpuLike, given: Mapping[str, Any]) -> Plan:
    layout, prefill = among(Options, given), None
    if given.get("prefill_replicas"):
        if "prefill_tp" in given:
            if "weight_bytes" in given and given["prefill_tp"] != given.get("tp", 1):
                raise InputError("`weight_bytes` is one GPU's, so `prefill_tp` cannot differ from `tp`")
            # Its experts are spread over its own GPUs, if the decode workers spread theirs.
            changes = {"tp": given["prefill_tp"], "ep": min(given.get("ep", 1), given["prefill_tp"])}
        prefill = deploy(model, gpu, **layout | (changes if "prefill_tp" in given else {}))
    elif "prefill_tp" in given:
        raise InputError("`prefill_tp` needs `prefill_replicas`, the number of workers that only prefill")
    speculation = read_requests(
        **{key: given[key] for key in given.keys() & {"draft", "draft_len", "acceptance"}}
    )
    return Plan(
        deploy(model, gpu, **layout),
        given.get("chunk_size"),
        given.get("max_seqs"),
        given.get("replicas", 1),
        prefill,
        given.get("prefill_replicas", 0),
        speculation.draft,
        0 if speculation.draft is None else speculation.draft_len or DRAFT_LEN,
        speculation.acceptance,
        given.get("step_overhead_us", 0.0),
    )
