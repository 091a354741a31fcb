"""The keys under which each typed result appears in CSV, and the nested detail that JSON adds."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from tilecast.explain.gap import gap, step_gap
from tilecast.explain.remedies import Ask, doublings
from tilecast.explain.verdicts import cause, experts_touched, longer_phase, step_cause
from tilecast.hw_profiles import Gpu
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Memory, Step
from tilecast.model.timing.occupancy import Occupancy
from tilecast.serving import Generation

if TYPE_CHECKING:
    from tilecast.model.simulation import SimulatedLaunch

Record = dict[str, Any]
Keys = Mapping[str, Callable[[Any], Any]]  # each key, and how to read it from a result


def _keys(names: str, of: str = "") -> Keys:
    return {name: attrgetter(f"{of}.{name}" if of else name) for name in names.split()}


def _speculation(key: str, run: Generation) -> Any:
    return run.speculation and getattr(run.speculation, key)


@lru_cache(maxsize=1)
def simulated(estimate: Estimate) -> "tuple[SimulatedLaunch, ...]":
    from tilecast.model.simulation import simulate

    return simulate(estimate)


TIME = _keys("time_us low_us high_us ideal_us bound evidence flops")
TRAFFIC = _keys("hbm_read_bytes hbm_write_bytes l2_bytes sram_bytes l2_hit_rate", of="traffic")
WEAKEST: Keys = {"weakest": lambda result: "; ".join(result.weakest)}  # the operations that set `evidence`
CANNOT_LAUNCH = _keys("threads regs smem_bytes occupancy reason")
KERNEL: Keys = {
    **TIME,
    **TRAFFIC,
    **_keys("blocks waves", of="main"),
    **_keys("threads regs smem_bytes splits", of="main.launch"),
    **_keys("occupancy reason", of="main.occupancy"),
}
LAUNCH: Keys = {
    **_keys("kernel threads regs smem_bytes splits", of="launch"),
    **_keys("time_us blocks waves busy_sms"),
    **_keys("blocks_per_sm occupancy limiter", of="occupancy"),
    **TRAFFIC,
}
SIMULATION: Keys = {
    "simulated_us": lambda estimate: (
        estimate.throttle_us + estimate.host_us + sum(one.time_us for one in simulated(estimate))
    ),
    "simulated_hbm_read_bytes": lambda estimate: sum(
        one.traffic.hbm_read_bytes for one in simulated(estimate)
    ),
}
OCCUPANCY = _keys("blocks_per_sm occupancy limiter reason")
STEP: Keys = {
    **_keys("phase"),
    **TIME,
    **WEAKEST,
    **_keys("tokens_per_s fits"),
    **TRAFFIC,
    "experts_touched": experts_touched,
    "reason": lambda _: None,
}
_ONE_CALL = {**_keys("time_us ideal_us flops"), **_keys("min_bytes", of="workload"), **TRAFFIC}
OPERATION: Keys = {
    **_keys("name group count time_us"),
    **_keys("impl bound evidence", of="estimate"),
    "each": lambda operation: read(_ONE_CALL, operation.estimate),
}
MEMORY = _keys(
    "parameters weight_bytes kv_bytes fits max_batch max_context capacity_bytes reserve_bytes "
    "activation_bytes state_bytes kv_space_bytes free_bytes kv_bytes_per_token token_capacity"
)
REQUESTS: Keys = {
    **_keys("layout", of="deployment"),
    **_keys("fits ttft_ms tpot_ms max_gap_ms overhead_ms latency_s"),
    "low_s": lambda run: run.low * run.latency_s,
    "high_s": lambda run: run.high * run.latency_s,
    **_keys("tokens_per_s tokens_per_s_per_gpu cost_per_mtok gpus_needed evidence"),
    **WEAKEST,
    "bound": lambda run: longer_phase(run).bound,
    **{
        key: partial(_speculation, key)
        for key in ("speedup", "tokens_per_step", "best_draft_len", "break_even_acceptance", "verify_bound")
    },
}
CHOICE = _keys("meets_targets break_even_price reason")


def read(keys: Keys, result: Any) -> Record:
    return {key: _plain(key, read(result)) for key, read in keys.items()}


def _plain(key: str, value: Any) -> Any:
    """Counts of bytes and FLOPs are whole, and empty text is no value."""
    if isinstance(value, float) and key.endswith(("bytes", "flops")):
        return round(value)
    return None if value == "" else value


def kernel_detail(estimate: Estimate) -> Record:
    return {
        "busy_us": estimate.busy_us._asdict(),
        "launches": [read(LAUNCH, timed) for timed in estimate.launches],
    }


def occupancy_detail(occupancy: Occupancy) -> Record:
    return {"limits": occupancy.limits._asdict()}


def step_detail(step: Step) -> Record:
    operations = [read(OPERATION, operation) for operation in step.operations]
    return {"busy_us": step.busy_us._asdict(), "operations": operations, "notes": list(step.notes)}


def memory_detail(memory: Memory) -> Record:
    return {"fixes": [fix.replace("`", "") for fix in memory.fixes], "notes": list(memory.notes)}


def requests_detail(run: Generation) -> Record:
    steps = {"prefill": run.prefill, "decode": run.decode}
    detail = {name: read(TIME, step) | step_detail(step) for name, step in steps.items()}
    return {**detail, "memory": read(MEMORY, run.memory), "notes": list(run.notes)}


def working(ask: Ask, gpu: Gpu) -> Record:
    """What --explain adds. For whole requests, the gap is that of a step of the longer phase."""
    result = ask()
    timed = longer_phase(result) if isinstance(result, Generation) else result
    if isinstance(timed, Step):
        why, terms = step_cause(timed), step_gap(timed)
    else:
        why, terms = cause(timed), gap(timed)
    speedups = {one.change: one.speedup for one in doublings(ask, gpu)}
    return {"cause": why, "gap_us": dict(terms), "speedup_if_doubled": speedups}
