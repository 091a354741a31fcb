"""The keys under which each typed result appears in CSV, and the nested detail that JSON adds."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from tilecast.model.estimate import Estimate, TimedLaunch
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


def cannot_launch(block: Occupancy) -> Record:
    return read(_keys("threads regs smem_bytes occupancy reason"), block)


def _launch(timed: TimedLaunch) -> Record:
    keys = _keys("kernel", of="launch") | _keys("time_us busy_sms") | LAUNCH | TRAFFIC
    return read(keys | _keys("blocks_per_sm limiter", of="occupancy"), timed)
