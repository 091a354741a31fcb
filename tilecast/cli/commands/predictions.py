"""The commands that answer one of Python's calls at each point of a sweep."""

from dataclasses import replace
from typing import Annotated, Any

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
        kind = replace(kind, leading=kind.leading.replace("bound", "bound smem_bytes regs spills occupancy"))
    respond(kind, sweep, view)


def _command(kind: kinds.Kind, example: str) -> Any:
    """One with no flags of its own. Its summary is the call's."""

    def command(sweep: Sweep, view: View) -> None:
        leading = kind.leading if "users" in sweep.axes else kind.leading.replace(" gpus_needed", "")
        respond(replace(kind, leading=leading), sweep, view)

    summary = str(kind.call.__doc__).partition("\n")[0]
    command.__doc__ = f"{summary}\n\ntilecast {kind.call.__name__} {example}"
    return sweeps(kind.defaults)(command)


mla = _command(kinds.MLA, "--batch 1,8,32 --q-heads 128 --kv-len 8k --impl fa3,flashmla,flashinfer")
gemm = _command(kinds.GEMM, "--m 1..4k:x4 --n 14336 --k 4096")
occupancy = _command(kinds.OCCUPANCY, "--threads 128 --regs 168 --smem-bytes 64KiB")
decode = _command(kinds.DECODE, "llama-3.1-8b --gpu a100,h100,mi300x --batch 8 --context 4k")
prefill = _command(kinds.PREFILL, "llama-3.1-70b --tp 4 --context 1k..32k:x2")
memory = _command(kinds.MEMORY, "llama-3.1-70b --tp 2,4,8 --batch 32 --context 8k")
generate = _command(kinds.REQUESTS, "llama-3.1-8b --batch 1..64:x4 --input-len 2k --output-len 256")
