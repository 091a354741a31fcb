"""The commands that answer one of Python's calls at each point of a sweep."""

from dataclasses import replace
from typing import Annotated

from tilecast.cli.options import View, output_option, sweeps
from tilecast.cli.render.respond import respond
from tilecast.model.schedules.choice import TILE_OPTIONS
from tilecast.tables import kinds
from tilecast.tables.sweeps import Sweep

Simulate = Annotated[
    bool, output_option("--simulate", help="Also run it block by block, through an LRU cache.")
]


@sweeps(kinds.ATTENTION.defaults)
def attention(sweep: Sweep, view: View, simulate: Simulate = False) -> None:
    """Predict one attention call: decode, prefill or backward.

    tilecast attention --batch 1,8,32 --q-heads 32 --kv-heads 8 --head-dim 128 --kv-len 8k
    """
    kind = kinds.SIMULATED if simulate else kinds.ATTENTION
    if sweep.axes.keys() & TILE_OPTIONS and not simulate:
        kind = replace(kind, leading=kind.leading.replace("bound", "bound smem_bytes regs occupancy"))
    respond(kind, sweep, view)


@sweeps(kinds.GEMM.defaults)
def gemm(sweep: Sweep, view: View) -> None:
    """Predict one GEMM of an m x k activation and an n x k weight.

    tilecast gemm --m 1..4k:x4 --n 14336 --k 4096
    """
    respond(kinds.GEMM, sweep, view)


@sweeps(kinds.OCCUPANCY.defaults)
def occupancy(sweep: Sweep, view: View) -> None:
    """Count the blocks that an SM holds at once, and say what limits them.

    tilecast occupancy --threads 128 --regs 168 --smem-bytes 64KiB
    """
    respond(kinds.OCCUPANCY, sweep, view)


@sweeps(kinds.DECODE.defaults)
def decode(sweep: Sweep, view: View) -> None:
    """Predict one decode step of a model, by operation.

    tilecast decode llama-3.1-8b --gpu a100,h100,mi300x --batch 8 --context 4k
    """
    respond(kinds.DECODE, sweep, view)


@sweeps(kinds.PREFILL.defaults)
def prefill(sweep: Sweep, view: View) -> None:
    """Predict one prefill step of a model, by operation.

    tilecast prefill llama-3.1-70b --tp 4 --context 1k..32k:x2
    """
    respond(kinds.PREFILL, sweep, view)


@sweeps(kinds.MEMORY.defaults)
def memory(sweep: Sweep, view: View) -> None:
    """Say whether a model fits, and the largest batch and context that do.

    tilecast memory llama-3.1-70b --tp 2,4,8 --batch 32 --context 8k
    """
    respond(kinds.MEMORY, sweep, view)


@sweeps(kinds.REQUESTS.defaults)
def generate(sweep: Sweep, view: View) -> None:
    """Predict whole requests: time to first token (TTFT), time per output token (TPOT) and throughput.

    tilecast generate llama-3.1-8b --batch 1..64:x4 --input-len 2k --output-len 256
    """
    kind = kinds.REQUESTS
    leading = kind.leading if "users" in sweep.axes else kind.leading.replace("gpus_needed", "")
    respond(replace(kind, leading=leading), sweep, view)
