"""What whole requests cost: the answer that `generate` gives and `compare` ranks."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from tilecast.hw_profiles import Accuracy, Evidence
from tilecast.model.evidence import unchecked
from tilecast.model.launch import ceil_div
from tilecast.model.llm.deployment import Deployment
from tilecast.model.llm.footprint import Memory
from tilecast.model.llm.host import Host
from tilecast.model.llm.step import Operation, Step, range_of, weakest_of
from tilecast.model.result import Result
from tilecast.model.timing.power import idle_watts
from tilecast.serving.requests import Requests
from tilecast.serving.speculation import Speculation

REQUESTS = "requests"  # beside the kernel families in a profile's accuracy, once its owner has timed some


def request_kind(deployment: Deployment) -> str:
    return (
        f"{deployment.model.name} in {deployment.engine.title}"
        if deployment.engine
        else deployment.model.name
    )


@dataclass(frozen=True)
class Generation(Result):
    """`batch` requests on one replica, from prompt to last token."""

    deployment: Deployment
    requests: Requests
    batch: int
    ttft_ms: float
    tpot_ms: float  # the mean time between a request's tokens
    max_gap_ms: float  # the longest
    wait_ms: float  # of ttft_ms, the wait for room in a step, where a budget holds prompts back
    prefill: Step  # a typical step of each phase
    decode: Step
    prefill_share: float  # of a request's time, what its own prompt and others' add to decoding
    speculation: Speculation | None
    memory: Memory = field(repr=False)
    price: float | None = None  # dollars a GPU-hour
    users: int | None = None
    prefill_step_share: float = 0.0  # of the time, spent in steps that hold a prompt
    streaming_share: float = 0.0  # of the time, what a front end that falls behind adds to the steps

    @property
    def input_len(self) -> int:
        return self.requests.input_len

    @property
    def output_len(self) -> int:
        return self.requests.output_len

    @property
    def mode(self) -> str:
        return self.requests.mode

    @property
    def chunk_size(self) -> int | None:
        return self.requests.chunk_size

    @property
    def latency_s(self) -> float:
        return (self.ttft_ms + (self.output_len - 1) * self.tpot_ms) / 1000

    @property
    def tokens_per_s(self) -> float:
        """Output tokens, from all GPUs of the replica."""
        return self.batch * self.output_len / self.latency_s

    @property
    def tokens_per_s_per_gpu(self) -> float:
        return self.tokens_per_s / self.deployment.gpus

    @property
    def tflops(self) -> float:
        """Of one GPU, on average over the typical steps."""
        return sum(share * step.tflops for step, share in self._busy_shares)

    @property
    def watts(self) -> float:
        """The same. The GPU idles through `step_overhead_us`."""
        idle_w = idle_watts(self.deployment.gpu)
        return idle_w + sum(share * (step.watts - idle_w) for step, share in self._busy_shares)

    @property
    def joules(self) -> float:
        """Of one GPU, for the whole batch."""
        return self.watts * self.latency_s

    @property
    def _busy_shares(self) -> list[tuple[Step, float]]:
        phases = (self.prefill, self.prefill_step_share), (self.decode, 1 - self.prefill_step_share)
        overhead_us, stepping = self.requests.step_overhead_us, 1 - self.streaming_share
        paced_us = Host.of(self.deployment).paced_us
        return [
            (step, stepping * share * step.time_us / (paced_us(step) + overhead_us)) for step, share in phases
        ]

    @property
    def cost_per_mtok(self) -> float | None:
        """Dollars a million output tokens."""
        return None if self.price is None else 1e6 * self.price / (3600 * self.tokens_per_s_per_gpu)

    @property
    def gpus_needed(self) -> int:
        """For `users` requests at once, in whole replicas."""
        return ceil_div(self.users or 1, self.batch) * self.deployment.gpus

    @property
    def overhead_ms(self) -> float:
        """Of a decode step, the engine's fixed costs, any wait for its host, and `step_overhead_us`."""
        engine_us = sum(op.time_us for op in self.decode.operations if op.group == "engine")
        engine_us += Host.of(self.deployment).paced_us(self.decode) - self.decode.time_us
        return (engine_us + self.requests.step_overhead_us) / 1000

    @property
    def fits(self) -> bool:
        return self.memory.fits

    @property
    def low(self) -> float:
        """With `high`, an 80% range, as factors on every time."""
        return self._whole.low if self._whole else range_of(self._shares)[0]

    @property
    def high(self) -> float:
        return self._whole.high if self._whole else range_of(self._shares)[1]

    @property
    def evidence(self) -> Evidence:
        return self._whole.evidence if self._whole else weakest_of(self._shares)[0]

    @property
    def weakest(self) -> tuple[str, ...]:
        """The operations that set `evidence`."""
        evidence, names = weakest_of(self._shares)
        if self.deployment.pp > 1 and self.evidence == "extrapolated":
            return "the pipeline", *(names if evidence == "extrapolated" else ())
        return names

    @property
    def _whole(self) -> Accuracy | None:
        """What says more than its operations do: a user's timings of requests, or an untimed pipeline."""
        gpu = self.deployment.gpu
        timed = gpu.accuracy.get(REQUESTS, {}).get(request_kind(self.deployment))
        return timed or (unchecked(gpu) if self.deployment.pp > 1 else None)

    @cached_property
    def _shares(self) -> list[Operation]:
        """The typical steps' operations, each with its share of the whole time in place of its own."""
        phases = (self.prefill, self.prefill_share), (self.decode, 1 - self.prefill_share)
        return [
            replace(op, time_us=share * op.time_us / step.time_us)
            for step, share in phases
            for op in step.operations
        ]
