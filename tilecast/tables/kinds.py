"""The kinds of question: for each, its marker column, the call that answers it and the keys of its result."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Unpack

from tilecast import serving
from tilecast.errors import require_choice
from tilecast.explain import results
from tilecast.explain.results import Keys, Record
from tilecast.hw_profiles import Gpu
from tilecast.model import calls, llm
from tilecast.model.estimate import Estimate
from tilecast.model.inputs.keywords import REQUIRED, defaults_of
from tilecast.model.llm.calls import StepOptions
from tilecast.model.timing.occupancy import Occupancy
from tilecast.tables.sweeps import Point

GIVEN = ("regs", "smem_bytes")  # where one of these is also a result, the input's column is given_NAME
_KERNEL = "time_us bound impl splits evidence waves blocks low_us hbm_read_bytes ideal_us watts"
_STEP = "time_us tokens_per_s bound fits experts_touched low_us evidence hbm_read_bytes ideal_us impl watts"
_MEMORY = "max_batch fits max_context weight_bytes kv_bytes free_bytes token_capacity"
_REQUESTS = (
    "tokens_per_s ttft_ms tpot_ms cost_per_mtok gpus_needed fits speedup best_draft_len "
    "break_even_acceptance verify_bound max_gap_ms bound evidence latency_s"
)
_SERVER = (
    "ttft_p99_ms itl_p99_ms tokens_per_s sustained ttft_ms tpot_ms latency_s preemptions prefix_hit_rate"
)


@dataclass(frozen=True)
class Kind:
    name: str
    marker: str
    call: Callable[..., Any]
    results: Keys = field(default_factory=lambda: results.KERNEL)
    leading: str = _KERNEL  # the keys that a terminal shows, the most important first

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return defaults_of(self.call)

    @cached_property
    def columns(self) -> dict[str, str]:
        """Each input's column."""
        return {name: "given_" * (name in GIVEN and name in self.results) + name for name in self.defaults}

    @cached_property
    def required(self) -> list[str]:
        return [name for name, default in self.defaults.items() if default is REQUIRED]

    @cached_property
    def blank(self) -> Record:
        """Every input at its default, and every result empty."""
        return dict.fromkeys([*self.defaults, *self.results, *self.columns.values()]) | {
            name: default for name, default in self.defaults.items() if default is not REQUIRED
        }

    @property
    def best_first(self) -> str:
        """What --top ranks by when there is no --sort."""
        key = self.leading.split()[0]
        return key if key.endswith(("_us", "_ms")) else f"-{key}"

    def ask(self, point: Point) -> Any:
        return self.call(gpu=point.gpu, **point.arguments)

    def settled(self, result: Any) -> Record:
        """The inputs whose default depends on the question, as the model settled them."""
        deployment = getattr(result, "deployment", None)
        settled: Record = {"model": deployment.model.name} if deployment else {}
        parts = (getattr(result, part, None) for part in ("workload", "speculation", "decode"))
        for source in filter(None, (deployment, *parts, result)):
            for name in self._open:
                if isinstance(value := getattr(source, name, None), str | int | float):
                    settled[name] = value
        return settled

    @cached_property
    def _open(self) -> list[str]:
        return [name for name, default in self.defaults.items() if default is None]


def _step(model: str, *, gpu: Gpu, phase: str = "decode", **options: Unpack[StepOptions]) -> llm.Step:
    require_choice("phase", phase, ("decode", "prefill"))
    return (llm.decode if phase == "decode" else llm.prefill)(model, gpu=gpu, **options)


MLA = Kind("MLA", "latent_dim", calls.mla)
ATTENTION = Kind("attention", "q_heads", calls.attention)
SIMULATED = replace(
    ATTENTION,
    marker="simulated_hbm_read_bytes",
    results={**results.KERNEL, **results.SIMULATION},
    leading="time_us simulated_us hbm_read_bytes simulated_hbm_read_bytes bound impl splits evidence waves",
)
MOE = Kind("MoE layers", "experts", calls.experts)
COLLECTIVE = Kind("collectives", "op", calls.collective)
REQUESTS = Kind("requests", "input_len", serving.generate, results.REQUESTS, _REQUESTS)
SERVER = Kind("simulations", "trace", serving.simulate, results.SERVER, _SERVER)
MEMORY = Kind("memory", "kv_space_bytes", llm.memory, results.MEMORY, _MEMORY)
STEP = Kind("model steps", "model", _step, results.STEP, _STEP)
DECODE, PREFILL = replace(STEP, call=llm.decode), replace(STEP, call=llm.prefill)
GEMM = Kind("GEMM", "m", calls.gemm)
OCCUPANCY = Kind(
    "occupancy", "threads", calls.occupancy, results.OCCUPANCY, "occupancy blocks_per_sm limiter"
)

# A table is of the first kind whose marker column it has.
KINDS = (MLA, SIMULATED, ATTENTION, MOE, COLLECTIVE, SERVER, REQUESTS, MEMORY, STEP, GEMM, OCCUPANCY)
BY_CALL = {kind.call: kind for kind in (*KINDS, DECODE, PREFILL) if kind not in (SIMULATED, STEP)}
BY_RESULT = {
    Estimate: ATTENTION,
    Occupancy: OCCUPANCY,
    llm.Step: STEP,
    llm.Memory: MEMORY,
    serving.Generation: REQUESTS,
    serving.Simulation: SERVER,
}
