"""How an engine accounts for memory: the [memory] and [layouts] tables of its file."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from tilecast.errors import InputError
from tilecast.hw_profiles.constants import Table
from tilecast.hw_profiles.schema import Bytes, Count

Size = Annotated[Bytes, Field(ge=0)]
Whole = Annotated[Count, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]


class GraphTier(Table):
    min_hbm_capacity: Size = 0
    sequences: Whole  # in the largest decode graph
    wide_sequences: Whole  # the same, from TP 4
    prefill_bytes: Size  # of all the prefill graphs


class Reserve(Table):
    """What an engine sets aside for activations and graphs, from which its default fraction follows."""

    base_bytes: Size
    token_bytes: Size  # of the largest step
    gpu_bytes: Size  # of the replica
    sequence_bytes: Size  # of the largest decode graph
    dp_sequence_bytes: Size  # the same, for each rank of DP attention
    latent_prefill_bytes: Size  # MLA's prefill graphs
    graphs: tuple[GraphTier, ...] = Field(min_length=1)  # the first that the GPU matches, or else the last
    vision_factor: Share = 1  # on the fraction, for a tower of 24 layers that are 1,024 wide
    rocm_long_context: Whole = 0  # on ROCm, a model whose limit is above this
    rocm_factor: Share = 1  # has its fraction multiplied by this


class Runner(Table):
    """What the start-up's trial step holds. The first entry that names the model's type, or none, applies."""

    model_types: tuple[str, ...] = ()
    logit_copies: Whole = 0  # in fp32, beside the head's own output
    counts_graphs: bool = False


class EngineMemory(Table):
    fraction: Share | None = None
    fraction_of_free: bool = False  # it is the share of what the model leaves, and not of the capacity
    reserve: Reserve | None = None  # in its place. Activations and graphs then lie outside the fraction.
    driver_bytes: Size = 0  # of the capacity that NVIDIA's driver reports, what CUDA never sees
    outside_torch_bytes: Size = 0
    collective_bytes: Size = 0  # more of the same, once GPUs share a layer over fast links
    graph_layer_bytes: Size = 0  # of all the CUDA graphs, per layer
    runners: tuple[Runner, ...] = ()
    latent_workspace_tokens: Whole = 0  # cached tokens whose K and V an MLA prefill expands at once
    indexer_workspace_contexts: Whole = 0  # whole contexts of keys that an indexer gathers at once
    rope_value_bytes: Whole = 0  # in the table of every position's sines and cosines
    mxfp4_multiples: tuple[Whole, Whole] = (0, 0)  # to which such experts' hidden size and width are padded

    packs_sparse_cache: bool = False  # indexers' keys are always fp8, and fp8 rows keep their scales
    window_pool: Share | None = (
        None  # window layers' tokens over full layers'; without it they share one pool
    )
    whole_windows: dict[str, tuple[str, ...]] = Field(
        default_factory=dict
    )  # by default `impl`, types with no such pool
    groups_layers: bool = False  # a shared pool serves equal groups of layers, so each kind is padded
    narrow_state: bool = False  # recurrent state has the model's type, unless the checkpoint says otherwise
    state_pool: Annotated[float, Field(ge=0, le=1e3)] = (
        0  # its own pool's size over the cache's, if it has one
    )
    state_slots: Annotated[Count, Field(gt=0)] = 1  # that a running sequence takes there

    @model_validator(mode="after")
    def _has_one_default(self) -> Self:
        if (self.fraction is None) == (self.reserve is None):
            raise InputError("give either a fraction or a [memory.reserve] table")
        return self


class Layouts(Table):
    """Which ways of splitting a model the engine starts with."""

    splits_scale_groups: bool = (
        True  # a GPU's share of a matrix may end inside a group of values with one scale
    )
    uneven_experts: bool = True  # EP need not divide the experts
    tp_within_ep: bool = True  # experts that EP deals out may also be split by TP
