"""What an engine's host does beside the GPU: it takes requests in, and schedules and launches each step."""

from typing import NamedTuple

from tilecast.hw_profiles.engine import Scheduler
from tilecast.model.launch import ceil_div, round_up
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.description import Model
from tilecast.model.llm.operations import count_tokens, fullest_share
from tilecast.model.llm.step import Step

MERGED_REPLIES = 128  # vLLM hands over a larger step in slices, and streams between them


class Host(NamedTuple):
    """One deployment's costs. Those that the GPU always waits for are in a step's own time instead."""

    scheduler: Scheduler
    layers: int  # of one pipeline stage, since each stage has a process of its own
    expert_layers: float  # a shared expert runs uncompiled inside its layer too, so it counts as another
    stage_share: float
    fronts: int  # vLLM starts a front end for each group of data-parallel attention
    step_us: float = 0.0
    schedule_us: float = 0.0
    piecewise_layer_us: float = 0.0
    eager_step_us: float = 0.0
    eager_launch_us: float = 0.0
    eager_experts_us: float = 0.0
    draft_us: float = 0.0  # here the whole of a pass, its layers included
    request_us: float = 0.0
    prompt_token_us: float = 0.0
    reply_us: float = 0.0
    transit_us: float = 0.0
    crowding_us: float = 0.0

    @classmethod
    def of(cls, deployment: Deployment, draft: Model | float | None = None) -> "Host":
        model, engine, share = deployment.model, deployment.engine, deployment.stage_share
        shape = (
            ceil_div(model.layers, deployment.pp),
            share * sum(moe.layers * (1 + bool(moe.shared_width)) for moe in model.mixtures),
            share,
            deployment.attention_groups,
        )
        if not engine:
            return cls(Scheduler(runs_ahead=False, graph_tokens=0), *shape)
        costs = [engine.host_us(deployment.gpu, name) for name in cls._field_defaults]
        host = cls(engine.scheduler, *shape, *costs)
        if not (isinstance(draft, Model) and host.scheduler.piecewise_drafts):
            return host._replace(draft_us=0.0)
        waiting = host.scheduler.model_copy(update={"runs_ahead": False})
        return host._replace(
            scheduler=waiting, draft_us=host.draft_us + draft.layers * host.piecewise_layer_us
        )

    def in_graph(self, tokens: int, prompts: bool) -> bool:
        return tokens <= self.scheduler.graph_tokens and (self.scheduler.piecewise or not prompts)

    def padded(self, tokens: int, prompts: bool = False) -> int:
        """Graphs are captured for 1, 2 and 4 tokens, then for every 8 up to 256, and then for every 16."""
        if tokens <= 2 or not self.in_graph(tokens, prompts):
            return tokens
        return round_up(tokens, 4 if tokens <= 4 else 8 if tokens <= 256 else 16)

    def prepare_us(self, sequences: int) -> float:
        """Before a step's first kernel."""
        return self.step_us + sequences * self.schedule_us

    def launch_us(self, tokens: int, prompts: bool, launches: float, drafts: int) -> float:
        """From its first kernel to its last. Attention over prompts is not captured, and cuts the graph."""
        if self.in_graph(tokens, prompts):
            own_us = self.layers * self.piecewise_layer_us if prompts else 0.0
        else:
            kernels_us = self.stage_share * launches * self.eager_launch_us
            own_us = self.eager_step_us + kernels_us + self.expert_layers * self.eager_experts_us
        return own_us + drafts * self.draft_us

    def paced_us(self, step: Step, drafts: int = 0, drafting_us: float = 0.0) -> float:
        """From one such step to the next. Launching overlaps the GPU; preparing does if it runs ahead."""
        own = fullest_share(step.parts, step.deployment.attention_groups)
        launches = sum(op.count * len(op.estimate.launches) for op in step.operations)
        prompts = any(part.phase == "prefill" for part in step.parts)
        prepare_us = self.prepare_us(sum(part.batch for part in own))
        launch_us = self.launch_us(count_tokens(own), prompts, launches, drafts)
        gpu_us = step.time_us + drafting_us
        if self.scheduler.runs_ahead:
            return max(gpu_us, prepare_us + launch_us)
        return prepare_us + max(gpu_us, launch_us)

    def merges(self, replies: int) -> bool:
        """Whether a front end that falls behind sends several steps' tokens as one piece."""
        return replies <= MERGED_REPLIES * self.fronts

    def streaming_us(self, requests: int, input_len: int, pieces: float) -> float:
        """The front ends' time to serve these at once. No request of a closed loop can end sooner."""
        replies_us = self.reply_us * (1 if self.merges(requests) else pieces)
        return requests * (self.request_us + input_len * self.prompt_token_us + replies_us) / self.fronts

    def front_us(self, input_len: int) -> float:
        """What the front end adds to a lone request's TTFT. It reads the prompt to start detokenising."""
        return self.transit_us + self.request_us + self.reply_us + input_len * self.prompt_token_us
