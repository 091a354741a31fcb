"""SMs against time for one launch, from the block-by-block simulation."""

import math
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tilecast.model.estimate import Estimate
from tilecast.plots import style
from tilecast.readable import TIME_UNITS, counted, percent

if TYPE_CHECKING:
    from tilecast.model.simulation import Timeline

COLUMNS = 1400  # of the picture, across the launch's time
MAX_ROWS = 4096
IDLE, EVEN, ODD, LAST = range(4)
SHADES = style.FAINT, style.colour(0), style.colour(5), style.colour(4)


@style.styled()
def timeline(estimate: Estimate, *, title: str = "SMs against time", subtitle: str = "") -> Figure:
    """When each block of the main launch runs, and where. An SM's row has a lane for each resident block."""
    from tilecast.model.simulation import timeline_of

    gpu, main = estimate.gpu, estimate.main
    blocks = timeline_of(main.launch, gpu)
    lanes = min(main.occupancy.blocks_per_sm, math.ceil(len(blocks.sm) / gpu.sms))
    picture = _picture(blocks, gpu.sms, lanes)
    idle = (picture.reshape(gpu.sms, lanes, -1) == IDLE).all(axis=1).mean()
    facts = (
        f"The {main.launch.kernel}: {counted(len(blocks.sm), 'block')} on {counted(gpu.sms, 'SM')}, "
        f"{main.occupancy.blocks_per_sm} at once on each, in {main.waves:,.2f} waves. "
        f"SMs are idle for {percent(idle)} of the time."
    )
    figure, [axes] = style.frame(title, f"{subtitle}\n{facts}", size=(7.6, 4.8))
    unit, scale = style.unit_for([end_us := blocks.end_us.max()], TIME_UNITS)
    colours = (255 * np.array([to_rgb(shade) for shade in SHADES])).astype(np.uint8)
    rows = colours[picture[:: math.ceil(len(picture) / MAX_ROWS)]]
    axes.imshow(rows, extent=(0, end_us / scale, gpu.sms, 0), aspect="auto", interpolation="antialiased")
    axes.grid(False)
    style.plain_axis(axes.xaxis, 8)
    style.plain_axis(axes.yaxis, 7, whole=True)
    style.name_axes([axes], f"time ({unit})", "SM")
    names = "idle", "a block", "the next block", "the last wave"
    return style.finish(figure, {names[kind]: Patch(color=SHADES[kind]) for kind in np.unique(picture)})


def _picture(blocks: "Timeline", sms: int, lanes: int) -> np.ndarray:
    """What each lane of each SM holds at each moment. A block takes the lane that came free first."""
    order = np.argsort(blocks.start_us, kind="stable")
    spans = np.round(np.column_stack([blocks.start_us, blocks.end_us]) * COLUMNS / blocks.end_us.max())
    last_wave = (len(order) - 1) // (sms * lanes) * sms * lanes or len(order)
    picture = np.full((sms, lanes, COLUMNS), IDLE, np.uint8)
    free_at, turns = [[0] * lanes for _ in range(sms)], [[0] * lanes for _ in range(sms)]
    for place, (sm, start, end) in enumerate(np.column_stack([blocks.sm, spans])[order].astype(int).tolist()):
        lane = free_at[sm].index(min(free_at[sm]))
        picture[sm, lane, start:end] = LAST if place >= last_wave else EVEN + turns[sm][lane] % 2
        free_at[sm][lane] = end
        turns[sm][lane] += 1
    return picture.reshape(sms * lanes, COLUMNS)
