"""What a plan's like workers have in common: their limits, their memory, and the time of a step."""

from tilecast.errors import InputError
from tilecast.model.launch import ceil_div
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.description import Model
from tilecast.model.llm.footprint import Memory
from tilecast.model.llm.host import Host
from tilecast.model.llm.operations import Part, count_tokens, fullest_share
from tilecast.serving.server import _beside
from tilecast.serving.simulation.batch import Batch
from tilecast.serving.simulation.costs import Keys, costs_of
from tilecast.serving.simulation.plan import Plan


class Replica:
    repeats = True  # like decode steps may advance together

    def __init__(self, plan: Plan, deployment: Deployment, longest: int, prefills_only: bool = False) -> None:
        self.plan, self.deployment, self.prefills_only = plan, deployment, prefills_only
        self.host, self._costs = Host.of(deployment, plan.draft), costs_of(deployment)
        self.repeats &= deployment.pp == 1
        # Each group of data-parallel attention has budgets of its own.
        groups, budget = deployment.attention_groups, deployment.budget
        self.chunk_size, self.q_len = plan.chunk_size or budget.chunk_size, 1 + plan.draft_len
        self.step_tokens = groups * self.chunk_size
        self.max_seqs = groups * min(plan.max_seqs or budget.max_seqs, max(1, self.chunk_size // self.q_len))

        drafter = _beside(deployment, plan.draft) if isinstance(plan.draft, Model) else None
        self._draft_costs = costs_of(drafter) if drafter else None
        self.memory = Memory(deployment, 1, longest, Memory(drafter, 1, longest) if drafter else None)
        if not self.memory.fits:
            raise InputError(_no_room(self.memory, "prefill_tp" if prefills_only else "tp"))

        engine, gpu = deployment.engine, deployment.gpu
        layer_us, self._sequence_us = (
            engine.host_us(gpu, cost) + gpu.measured.launch_us if engine else 0.0
            for cost in ("layer_us", "sequence_us")
        )
        self._fixed_us = deployment.model.layers * layer_us + plan.step_overhead_us

    @property
    def capacity(self) -> int:
        """Bytes of cache. The groups of data-parallel attention are pooled."""
        return self.memory.pool_bytes * self.deployment.attention_groups

    def decodes(self, batch: Batch) -> list[Part]:
        return [Part("decode", len(batch.members), self.q_len, round(batch.context) + self.q_len - 1)]

    def step(self, prompts: list[Part], decodes: list[Part], keys: Keys) -> tuple[float, float, float, float]:
        """Seconds to prepare it, to launch it and to run it; and its joules beyond the idle power."""
        host, groups = self.host, self.deployment.attention_groups
        gpu_us, microjoules, launches = self._costs.step(prompts, decodes, keys, host.padded)
        if self.plan.draft:
            draft_us = self._draft_us(prompts, decodes, keys)
            gpu_us, microjoules = gpu_us + draft_us, microjoules * (1 + draft_us / gpu_us)
        parts = prompts + decodes
        sequences = ceil_div(sum([part.batch for part in parts]), groups)
        tokens = count_tokens(fullest_share(parts, groups))
        launch_us = host.launch_us(tokens, bool(prompts), launches, self.plan.draft_len)
        gpu_us += self._fixed_us + sequences * self._sequence_us
        joules = microjoules * self.deployment.stage_gpus / 1e6
        return host.prepare_us(sequences) / 1e6, launch_us / 1e6, gpu_us / 1e6, joules

    def _draft_us(self, prompts: list[Part], decodes: list[Part], keys: Keys) -> float:
        """A draft model reads each prompt too. A draft that is a share of a step only decodes."""
        costs, padded = self._draft_costs or self._costs, self.host.padded
        share = 1.0 if isinstance(self.plan.draft, Model) else self.plan.draft or 0.0
        plain = [part._replace(q_len=1) for part in decodes]
        time_us = share * self.plan.draft_len * costs.step([], plain, keys, padded).time_us if plain else 0.0
        return time_us + (
            costs.step(prompts, [], keys, padded).time_us if prompts and self._draft_costs else 0.0
        )


def _no_room(memory: Memory, tp: str) -> str:
    deployment = memory.deployment
    place = f"{deployment.gpu.title} at {deployment.layout}"
    if memory.max_context < 2:
        return f"{deployment.model.name} does not fit on {place}; raise `{tp}`, or narrow `weight_dtype`"
    return (
        f"the longest request has {memory.context:,} tokens, but the cache on {place} holds "
        f"{memory.max_context:,}; raise `{tp}`, narrow `kv_dtype`, or shorten the requests"
    )
