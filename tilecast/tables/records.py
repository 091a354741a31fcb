"""The keys under which each typed result appears in CSV and JSON."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

Record = dict[str, Any]


def _keys(names: str, of: str = "") -> dict[str, Callable[[Any], Any]]:
    return {name: attrgetter(f"{of}.{name}" if of else name) for name in names.split()}


TIME = _keys("time_us low_us high_us ideal_us bound evidence flops")
TRAFFIC = _keys("hbm_read_bytes hbm_write_bytes l2_bytes sram_bytes l2_hit_rate", of="traffic")
MAIN_LAUNCH = (
    _keys("blocks waves", of="main")
    | _keys("threads regs smem_bytes splits", of="main.launch")
    | _keys("occupancy", of="main.occupancy")
)
KERNEL = TIME | TRAFFIC | MAIN_LAUNCH
OCCUPANCY = _keys("blocks_per_sm occupancy limiter reason")
