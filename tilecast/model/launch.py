"""What a schedule hands to timing: a kernel launch, described by its work and never by its time."""

import math
from typing import Literal, NamedTuple


class Work(NamedTuple):
    """What one block asks of its SM's pipes."""

    tensor_flops: float = 0.0  # as issued, so padding counts
    vector_flops: float = 0.0
    exps: float = 0.0
    sram_bytes: float = 0.0


class Blocks(NamedTuple):
    """A run of `length` blocks that the launch holds `copies` times, say once for each head.

    Their main loops take from `first_steps` to `last_steps` steps, changing steadily along the run.
    """

    length: int
    first_steps: float
    last_steps: float
    copies: int = 1
    masked_steps: float = 0.0  # of each block's steps, those that apply a mask

    @classmethod
    def alike(cls, count: int, steps: float, masked_steps: float = 0.0) -> "Blocks":
        return cls(1, steps, steps, count, masked_steps)


class Sharing(NamedTuple):
    """Which blocks read the same piece of an operand, such as a KV head or a panel of a weight.

    In launch order, `run` blocks in a row share a piece. `cycle` pieces take turns like that, for `rounds`
    rounds, and then the next `cycle` pieces do. The default gives each block a piece of its own.
    """

    run: float = 1
    cycle: float = 1
    rounds: float = 1
    swizzled: bool = False  # blocks are renumbered so that neighbours share a partition of L2
    lockstep: bool = False  # the blocks of a run start at the same end of their piece, and keep the same pace
    tapers: bool = False  # each round reads a shorter start of its piece, as under a causal mask


class Operand(NamedTuple):
    """A tensor that a launch reads or writes.

    An `input` starts in HBM unless the cache is warm, and an `output` ends there. `scratch` is written
    for the next launch, which reads it as `fresh`; both stay in cache if they fit.
    """

    name: str
    role: Literal["input", "output", "scratch", "fresh"]
    bytes: float
    visits: float = 1.0  # times that an average byte crosses between L2 and an SM
    sharing: Sharing = Sharing()


class Launch(NamedTuple):
    kernel: str  # as users read it, such as "flash forward"
    family: str  # names its constants: hw_profiles/kernels/<family>.toml
    threads: int
    regs: int
    smem_bytes: int
    blocks: tuple[Blocks, ...]
    operands: tuple[Operand, ...]
    step: Work = Work()  # one step of a block's main loop
    prologue_epilogue: Work = Work()  # a block's prologue and epilogue together
    dtype: str = "bf16"  # of the matrix products
    splits: int = 1
    stages: int = 2  # buffers for a step's loads; with 1, loading and work take turns
    run_bytes: float = math.inf  # of neighbouring addresses that a block has in flight
    tile_bytes: float = 0.0  # where a step takes as long to load a padded tile as a full one
    zero_fill_bytes: float = 0.0  # of padding in all: SRAM traffic, but no slower than copies of real rows
    clipped_bytes: float = 0.0  # in a step, beyond a tensor's edge: the copy engine fills them slowly
    long_code_share: float = 0.0  # of the blocks, those that run more code than the instruction cache holds
    persistent: bool = False  # one block a slot draws tiles from a queue; `blocks` then counts the tiles
    longest_first: bool = False
    auxiliary: bool = False  # serves the main launch, as a combine or a cache write does
    link_bytes: float = 0.0  # sent by this GPU to its peers
    link_hops: int = 0  # exchanges that wait for one another
    link_gpus: int = 1
    network_bytes: float = 0.0  # sent to other nodes, at the same time
    network_bandwidth: float = 1.0
    load_waits: float = 0.0  # trips to memory in each step that no buffer hides
    serial_share: float = 0.0  # of the overlap of products and softmax, what a block cannot give itself
    spills: int = 0  # registers that each thread keeps in local memory
    # Set if the tiles are taken strictly in order. For each run, the tiles that read the same K and V.
    queue: tuple[float, ...] = ()
    async_stores: bool = False  # a persistent block starts its next tile while TMA stores the last
    lookups: float = 0  # loads that a block waits for in turn before it starts, such as a length or a page

    def on(self, blocks: tuple[Blocks, ...], operands: tuple[Operand, ...]) -> "Launch":
        """The same kernel on another grid. It is three times as quick as `_replace`."""
        return Launch._make((*self[:5], blocks, operands, *self[7:]))

    @property
    def block_count(self) -> int:
        return sum(run.length * run.copies for run in self.blocks)

    @property
    def step_count(self) -> float:
        return sum(run.length * run.copies * (run.first_steps + run.last_steps) for run in self.blocks) / 2


# The launches of one call, in order. A schedule may offer several plans, of which timing takes the fastest.
Plan = tuple[Launch, ...]


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(size: int, granule: int) -> int:
    return ceil_div(size, granule) * granule


def next_power_of_two(size: int) -> int:
    """The least that holds `size`."""
    return 1 << (size - 1).bit_length()


# In Python 3.11 `max` and `min` take four times as long as these, and a step needs hundreds of them.
def larger(first: float, second: float) -> float:
    return first if first >= second else second


def smaller(first: float, second: float) -> float:
    return first if first <= second else second
