"""The fitted constants of a GPU, a kernel family and a host. Each field's limits are its physical bounds."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tilecast.errors import unknown

Evidence = Literal["measured", "published", "extrapolated"]


class Table(BaseModel):
    """A table of a profile: immutable, finite, and with no stray key."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _no_stray_key(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and (stray := keys.keys() - cls.model_fields.keys()):
            raise unknown("key", min(stray), cls.model_fields)
        return keys


def _within(low: float, high: float, meaning: str, default: Any = ..., prior: float | None = None) -> Any:
    """`prior` is a round guess at any kernel or GPU, from which every refit starts. Else the default is."""
    extra = {"prior": default if prior is None else prior}
    return Field(default, ge=low, le=high, description=meaning, json_schema_extra=extra)


class Measured(Table):
    """What a GPU achieves. Rates are fractions of rated ones, so they move with an override."""

    hbm_efficiency: float = _within(0.3, 1, "streaming reads over rated HBM bandwidth", prior=0.9)
    l2_efficiency: float = _within(0.1, 1, "L2 reads by all SMs at once over rated L2 bandwidth", prior=0.6)
    llc_efficiency: float = _within(0.1, 1, "reads over the last-level cache's rated bandwidth", 0.5)
    tensor_efficiency: float = _within(
        0.2, 1, "share of the rated tensor rate that power allows in a burst", prior=0.9
    )
    sustained_efficiency: float = _within(0.2, 1, "the same, under a load that lasts", prior=0.7)
    burst_ms: float = _within(0.5, 100, "the longest call that the power limit spares when repeated", 3.0)
    hbm_power_share: float = _within(0, 1, "power of HBM at full rate over that of the tensor cores", 0.4)
    vector_power_share: float = _within(0, 1, "the same for CUDA cores that are busy", 0.2)
    idle_power: float = _within(
        0, 0.5, "share of the TDP that is drawn with no work, at the boost clock", 0.17
    )
    fabric_power: float = _within(0, 1, "share that the chip adds to take in HBM's rated bandwidth", 0.3)
    l2_power: float = _within(0, 2, "share that L2 adds at its rated bandwidth", 0.5)
    sram_power: float = _within(0, 2, "share that shared memory adds at its rated bandwidth", 0.6)
    padding_energy: float = _within(
        0, 1, "energy of a FLOP on a tile's padding over that of a useful one", 0.3
    )
    hbm_latency_us: float = _within(0.05, 2, "one dependent load from HBM")
    l2_latency_us: float = _within(0.02, 1, "one dependent load from L2")
    launch_us: float = _within(0.3, 10, "from one kernel's end to the next one's start, in a graph")


# These move no time that the power limit spares.
POWER_ONLY = {"sustained_efficiency", "burst_ms", "vector_power_share", "padding_energy"} | {
    name for name in Measured.model_fields if name.endswith("_power")
}


class KernelConstants(Table):
    """How well one kernel family uses a GPU. A family fits only those that its file lists.

    Waiting for memory is not among them: that follows from the GPU's own two latencies.
    """

    tensor_efficiency: float = _within(0.1, 1, "share of an SM's tensor rate that it reaches", 1.0, 0.8)
    vector_efficiency: float = _within(0.05, 1, "the same for exponentials and CUDA cores", 1.0, 0.7)
    sram_efficiency: float = _within(0.2, 1, "the same for shared memory", 1.0, 0.8)
    hbm_efficiency: float = _within(0.2, 1, "share of the GPU's streaming rate that it reaches", 1.0, 0.9)
    page_miss_loss: float = _within(0, 0.5, "HBM rate lost on runs far shorter than a DRAM page", 0.0, 0.1)
    fetch_efficiency: float = _within(0.05, 1, "share of an SM's L2 port that one block can fill", 1.0, 0.5)
    clipped_cost: float = _within(
        0, 10, "a stall for rows beyond a tensor's edge, over real rows' fetch", 0.0, 2
    )
    overlap: float = _within(0, 1, "share of the less busy pipes' time hidden behind the busiest", 1.0, 0.7)
    step_cycles: float = _within(0, 2e4, "a step's chain of instructions that wait for one another", 0.0, 1e3)
    block_cycles: float = _within(0, 8e4, "the same, in a block's prologue and epilogue", 0.0, 2e3)
    mask_cycles: float = _within(0, 1, "SM cycles that masking adds to each score of a tile", 0.0, 0.05)
    code_fetches: float = _within(0, 3e3, "trips to L2 for code that overflows the SM's cache", 0.0, 100)
    launch_overlap: float = _within(0, 1, "share of the launch gap that an early start hides", 0.0, 0.5)
    setup_us: float = _within(0, 100, "paid once a launch, beyond the GPU's launch gap", 0.0, 3)
    link_efficiency: float = _within(0.1, 1, "share of the rated link bandwidth that carries data", 1.0, 0.6)
    hop_latency_us: float = _within(0, 200, "one exchange between GPUs", 0.0, 2)


class HostCosts(Table):
    """An engine's host. The GPU waits for the first three, beyond its own launch gap; the rest overlap it."""

    layer_us: float | None = _within(0, 400, "in a step, for each layer", None, 10)
    sequence_us: float | None = _within(0, 120, "in a step, for each sequence", None, 20)
    graph_launch_us: float | None = _within(0, 120, "launching a lone attention call's graph", None, 2)
    step_us: float | None = _within(0, 5e4, "scheduling a step and preparing its inputs", None, 1500)
    schedule_us: float | None = _within(0, 1e3, "the same, for each of its sequences", None, 10)
    piecewise_layer_us: float | None = _within(0, 5e3, "a layer's graph, and attention outside it", None, 300)
    eager_step_us: float | None = _within(0, 5e4, "starting a step that has no graph", None, 3000)
    eager_launch_us: float | None = _within(0, 1e3, "launching one kernel with no graph", None, 50)
    eager_experts_us: float | None = _within(0, 1e4, "dispatching an expert layer with no graph", None, 500)
    draft_us: float | None = _within(0, 5e4, "a draft model's inputs and sampling, each pass", None, 2000)
    request_us: float | None = _within(0, 1e5, "the front end's work on each request", None, 1000)
    prompt_token_us: float | None = _within(
        0, 100, "the same for each prompt token, as its reply starts", None, 1
    )
    reply_us: float | None = _within(0, 1e4, "the same for each streamed piece of a reply", None, 50)
    transit_us: float | None = _within(0, 1e5, "a request's trips between processes", None, 3000)
    crowding_us: float | None = _within(0, 1e4, "added to those by each reply on a busy loop", None, 250)


class Accuracy(Table):
    """Whose timings checked a prediction, and the 10th and 90th percentile of measured over predicted."""

    evidence: Evidence
    low: float = Field(gt=0, le=1)
    high: float = Field(ge=1)
    # Attention's timings vouch only for the libraries and head dims that they ran.
    impls: tuple[str, ...] = ()
    head_dims: tuple[int, ...] = ()
