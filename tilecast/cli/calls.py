"""The commands for one kernel call."""

from tilecast.cli.options import View, sweeps
from tilecast.tables.kinds import ATTENTION
from tilecast.tables.sweep import Sweep


@sweeps(ATTENTION.defaults)
def attention(sweep: Sweep, view: View) -> None:
    """Predict one attention call."""
    for point in sweep:
        print(point.arguments, ATTENTION.call(gpu=point.gpu, **point.arguments).time_us)
