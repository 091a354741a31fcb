"""The default memory fraction of an engine that derives it from what it sets aside, as SGLang does."""

from typing import TYPE_CHECKING

from tilecast.hw_profiles.engine_memory import Reserve
from tilecast.model.llm.layers import IndexedAttention

if TYPE_CHECKING:
    from tilecast.model.llm.deployment import Deployment

WIDE_TP = 4
REFERENCE_TOWER = 24 * 1024**2  # layers times the square of the hidden size
MOST_DP_RANKS = 8  # past a node the rule would leave no room for weights, so users set their own
LEAST_FRACTION = 0.01  # where the reserve is more than a small GPU has


def default_fraction(deployment: "Deployment", reserve: Reserve) -> float:
    model, capacity, groups = deployment.model, deployment.gpu.hbm_capacity, deployment.attention_groups
    tier = next((tier for tier in reserve.graphs if capacity >= tier.min_hbm_capacity), reserve.graphs[-1])
    sequences = tier.wide_sequences if deployment.stage_gpus >= WIDE_TP else tier.sequences
    latent = any(isinstance(kind, IndexedAttention) for kind in model.attention)
    held = (
        reserve.base_bytes
        + reserve.token_bytes * deployment.budget.chunk_size
        + reserve.gpu_bytes * deployment.gpus
        + sequences
        * (
            reserve.sequence_bytes
            + (min(groups, MOST_DP_RANKS) * reserve.dp_sequence_bytes if groups > 1 else 0)
        )
        + (reserve.latent_prefill_bytes if latent else tier.prefill_bytes)
    )
    fraction = 1 - held / capacity
    if model.vision and reserve.vision_factor < 1:
        larger = model.vision.layers * model.vision.hidden**2 / REFERENCE_TOWER - 1
        fraction *= reserve.vision_factor * min(max(1 - larger / 10, 0.8), 1.05)
    if deployment.gpu.has("rocm") and model.max_context > reserve.rocm_long_context:
        fraction *= reserve.rocm_factor
    return max(LEAST_FRACTION, round(min(fraction, 1), 3))
