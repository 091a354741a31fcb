"""The keys under which each typed result appears in CSV, and the nested detail that JSON adds."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from tilecast.model.estimate import Estimate, TimedLaunch
from tilecast.model.explain import longer_phase
from tilecast.model.llm import Generation, Memory, Step
from tilecast.model.occupancy import Occupancy

Record = dict[str, Any]
Keys = Mapping[str, Callable[[Any], Any]]  # each key, and how to read it from a result


def _keys(names: str, of: str = "") -> dict[str, Callable[[Any], Any]]:
    return {name: attrgetter(f"{of}.{name}" if of else name) for name in names.split()}


TIME = _keys("time_us low_us high_us ideal_us bound evidence flops")
TRAFFIC = _keys("hbm_read_bytes hbm_write_bytes l2_bytes sram_bytes l2_hit_rate", of="traffic")
LAUNCH = (
    _keys("blocks waves")
    | _keys("threads regs smem_bytes splits", of="launch")
    | _keys("occupancy", of="occupancy")
)
KERNEL = (
    TIME
    | TRAFFIC
    | {key: lambda estimate, read=read: read(estimate.main) for key, read in LAUNCH.items()}
    | {"reason": lambda _: None}  # why a tile cannot launch
)
STEP = (
    _keys("phase")
    | TIME
    | _keys("tokens_per_s fits")
    | TRAFFIC
    | {"weakest": lambda step: "; ".join(step.weakest)}  # the operations that set `evidence`
)
MEMORY = _keys(
    "parameters weight_bytes kv_bytes fits max_batch max_context capacity_bytes reserve_bytes activation_bytes "
    "state_bytes kv_space_bytes free_bytes kv_bytes_per_token token_capacity"
)
REQUESTS = (
    _keys("fits ttft_ms tpot_ms latency_s tokens_per_s cost_per_mtok gpus_needed max_gap_ms overhead_ms")
    | _keys("tokens_per_s_per_gpu")
    | {"low_s": lambda run: run.low * run.latency_s, "high_s": lambda run: run.high * run.latency_s}
    | {"bound": lambda run: longer_phase(run).bound, "evidence": attrgetter("evidence")}
    | {"weakest": STEP["weakest"]}
    | _keys("layout", of="deployment")
    | {
        key: lambda run, key=key: run.speculation and getattr(run.speculation, key)
        for key in ("speedup", "tokens_per_step", "best_draft_len", "break_even_acceptance")
    }
)
CHOICE = _keys("meets_targets break_even_price reason")
OCCUPANCY = _keys("blocks_per_sm occupancy limiter reason")


def read(keys: Keys, result: Any) -> Record:
    return {key: plain(key, read(result)) for key, read in keys.items()}


def plain(key: str, value: Any) -> Any:
    """Counts of bytes and FLOPs are whole, and empty text is no value."""
    if isinstance(value, float) and key.endswith(("bytes", "flops")):
        return round(value)
    return None if value == "" else value


def kernel_detail(estimate: Estimate) -> Record:
    return {
        "busy_us": estimate.busy_us._asdict(),
        "launches": [_launch(timed) for timed in estimate.launches],
    }


def occupancy_detail(occupancy: Occupancy) -> Record:
    return {"limits": occupancy.limits._asdict()}


def step_detail(step: Step) -> Record:
    keys = _keys("name group count time_us") | _keys("impl bound evidence", of="estimate")
    operations = [read(keys, operation) for operation in step.operations]
    return {"busy_us": step.busy_us._asdict(), "operations": operations, "notes": list(step.notes)}


def memory_detail(memory: Memory) -> Record:
    return {"fixes": [fix.replace("`", "") for fix in memory.fixes], "notes": list(memory.notes)}


def requests_detail(run: Generation) -> Record:
    steps = {"prefill": run.prefill, "decode": run.decode}
    return {name: read(TIME, step) | step_detail(step) for name, step in steps.items()} | {
        "memory": read(MEMORY, run.memory),
        "notes": list(run.notes),
    }


def cannot_launch(block: Occupancy) -> Record:
    return read(_keys("threads regs smem_bytes occupancy reason"), block)


def _launch(timed: TimedLaunch) -> Record:
    keys = _keys("kernel", of="launch") | _keys("time_us busy_sms") | LAUNCH | TRAFFIC
    return read(keys | _keys("blocks_per_sm limiter", of="occupancy"), timed)
