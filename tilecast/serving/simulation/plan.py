"""What serves the traffic: replicas of a deployment, their budgets, and any separate prefill workers."""

from dataclasses import dataclass

from tilecast.errors import InputError
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.description import Model

MAX_REPLICAS = 1024


@dataclass(frozen=True)
class Plan:
    deployment: Deployment  # of each replica. With `prefill`, those only decode
    chunk_size: int | None = None  # by default the engine's, as `max_seqs` is
    max_seqs: int | None = None
    replicas: int = 1
    prefill: Deployment | None = None
    prefill_replicas: int = 0
    draft: Model | float | None = None
    draft_len: int = 0
    acceptance: float = 0.0
    step_overhead_us: float = 0.0

    def __post_init__(self) -> None:
        for name in ("replicas", "prefill_replicas"):
            if getattr(self, name) > MAX_REPLICAS:
                raise InputError(f"`{name}` must be at most {MAX_REPLICAS:,}")
        if self.chunk_size and self.chunk_size <= self.draft_len:
            raise InputError(f"`chunk_size` must be above `draft_len`, {self.draft_len}, to hold one decode")

    @property
    def gpus(self) -> int:
        prefill_gpus = self.prefill_replicas * (self.prefill or self.deployment).gpus
        return self.replicas * self.deployment.gpus + prefill_gpus
