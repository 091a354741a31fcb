"""What sequences hold on one GPU: caches, in the engine's records and pools, and recurrent state."""

from collections import Counter
from typing import NamedTuple

from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import round_up
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.layers import CompressedAttention, GroupedAttention, Layer, LinearAttention, Rows

EVEN_ENOUGH = 1.5  # kinds whose counts are within this ratio are each one group


class Pool(NamedTuple):
    """Rows of one shape, with their bytes summed over the stage's layers."""

    rows: Rows
    row_bytes: float


class Cache(NamedTuple):
    pools: tuple[Pool, ...]
    state_bytes: int  # of a sequence
    step_tokens: int  # of a prompt, which window layers hold beyond their window until the step ends
    gathered: Pool  # the workspace into which an indexer copies its keys

    def workspace_bytes(self, context: int) -> int:
        return round(self.gathered.row_bytes * self.gathered.rows.held(context))

    def sequence_bytes(self, context: int) -> int:
        return round(sum(row_bytes * rows.held(context) for rows, row_bytes in self.pools))

    def step_bytes(self, context: int) -> int:
        """Held once, whatever the batch."""
        windows = (pool for pool in self.pools if 0 < pool.rows.window < context)
        return round(sum(size * min(self.step_tokens, context - rows.window) for rows, size in windows))


def cache_of(deployment: Deployment) -> Cache:
    rules, tp = deployment.memory_rules, deployment.attention_tp
    padding = _padding(deployment) if rules.groups_layers else {}
    pools, state_bytes = [], 0.0
    for kind in deployment.model.attention:
        layers = kind.layers * padding.get(_shape(kind, tp), 1) * deployment.stage_share
        state_bytes += layers * deployment.state_bytes(kind)
        for rows in kind.cache(tp):
            size = layers * _row_bytes(deployment, rows)
            if rows.window and rules.window_pool and isinstance(kind, GroupedAttention):
                rows, size = rows._replace(window=0), size * window_share(deployment)
            pools.append(Pool(rows, size))
    keys = next((pool.rows for pool in pools if pool.rows.indexer), Rows(0))
    gathered = Pool(keys, rules.indexer_workspace_contexts * keys.packed_fp8_bytes)
    step_tokens = deployment.budget.chunk_size if rules.groups_layers else 0
    return Cache(tuple(pools), round(state_bytes), step_tokens, gathered)


def window_share(deployment: Deployment) -> float:
    """Where window layers have a pool of fixed size, the share of the full layers' tokens that it holds."""
    rules, model = deployment.memory_rules, deployment.model
    mixed = any(not rows.window for kind in model.attention for rows in kind.cache(1))
    whole = model.model_type in rules.whole_windows.get(deployment.impl or deployment.gpu.arch.attention, ())
    return rules.window_pool if rules.window_pool and mixed and not whole else 1.0


def _row_bytes(deployment: Deployment, rows: Rows) -> float:
    fp8 = rows.indexer or deployment.kv_dtype == "fp8"
    if fp8 and rows.packed_fp8_bytes and deployment.memory_rules.packs_sparse_cache:
        return rows.packed_fp8_bytes
    return rows.values * ELEMENT_BYTES[deployment.kv_dtype]


def _shape(kind: Layer, tp: int) -> object:
    """What layers must have in common to share a group, or None for those that need none."""
    if isinstance(kind, LinearAttention):
        return "state"
    return None if isinstance(kind, CompressedAttention) else kind.cache(tp)[:1] or None


def _padding(deployment: Deployment) -> dict[object, float]:
    """For each shape, its layers once they are padded to whole groups, over those that the model has."""
    counts = Counter[object]()
    for kind in deployment.model.attention:
        if shape := _shape(kind, deployment.attention_tp):
            counts[shape] += kind.layers
    fewest, most = min(counts.values(), default=1), max(counts.values(), default=1)
    group = most if most < EVEN_ENOUGH * fewest else fewest
    return {shape: round_up(count, group) / count for shape, count in counts.items()}
