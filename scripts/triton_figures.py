"""Compile examples/triton_flash.py for each GPU generation, and write the compiler's figures as test vectors.

    python scripts/triton_figures.py > tests/model/schedules/triton_figures.csv

It needs Triton 3.9, and neither a GPU nor tilecast. Most tiles stop once shared memory is allocated, which
takes a tenth of a second. A sample goes on to machine code, for its registers and spills.
"""

import argparse
import csv
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from multiprocessing import Pool
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import amd, ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import triton_flash

TARGETS = {
    "a100": GPUTarget("cuda", 80, 32),
    "rtx-4090": GPUTarget("cuda", 89, 32),
    "h100": GPUTarget("cuda", 90, 32),
    "b200": GPUTarget("cuda", 100, 32),
    "mi300x": GPUTarget("hip", "gfx942", 64),
    "mi210": GPUTarget("hip", "gfx90a", 64),
    "rx-7900-xtx": GPUTarget("hip", "gfx1100", 32),
}
PTX_VERSION = 87
SUMS = ("LogSums", "RowSums")


class Tile(NamedTuple):
    gpu: str
    phase: str
    dtype: str
    head_dim: int
    block_m: int
    block_n: int
    stages: int
    warps: int
    causal: int


def tiles(gpu: str, seed: int) -> Iterator[tuple[Tile, bool]]:
    """The usual tiles, then random ones. Each says whether it goes on to machine code."""
    draw = random.Random(f"{gpu} {seed}")
    usual = list(product((64, 128, 256), (64, 128), (32, 64, 128), (1, 2, 3), (4, 8)))
    wide = list(
        product((32, 64, 128, 256), (16, 32, 64, 128, 256), (16, 32, 64, 128), (1, 2, 3, 4), (2, 4, 8, 16))
    )
    backward = list(product((64, 128, 256), (16, 32, 64, 128), (32, 64, 128), (1, 2, 3), (4, 8)))
    for phase, dtype, sizes, assembled in (
        ("prefill", "bf16", usual, 0.2),
        ("prefill", "bf16", draw.sample(wide, 100), 0.1),
        ("prefill", "fp32", draw.sample(wide, 12), 0),
        ("backward", "bf16", draw.sample(backward, 60), 0.15),
    ):
        for size in sizes:
            tile = Tile(gpu, phase, dtype, *size, draw.randrange(2))
            # A tile that spills thousands of registers takes minutes to assemble, as most do on RDNA.
            modest = max(tile.block_m, tile.block_n) * tile.head_dim <= 4096 * tile.warps
            modest &= TARGETS[gpu].arch != "gfx1100"
            yield tile, draw.random() < assembled and modest


def source_of(tile: Tile) -> ASTSource:
    """With the alignments that a launch would find."""
    kernel = triton_flash.backward if tile.phase == "backward" else triton_flash.forward
    constants = {
        "HEAD_DIM": tile.head_dim,
        "CAUSAL": tile.causal,
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
    }
    types = {name: f"*{tile.dtype}" if name[0].isupper() else "i32" for name in kernel.arg_names}
    types |= {name: "*fp32" for name in SUMS if name in types} | dict.fromkeys(constants, "constexpr")
    known = [one.num for one in kernel.params if not (one.is_constexpr or one.do_not_specialize)]
    return ASTSource(kernel, types, constants, {(index,): [["tt.divisibility", 16]] for index in known})


def smem_bytes(tile: Tile, options: dict[str, int]) -> int:
    """Triton's own stages up to its GPU dialect, and then only the pass that allocates."""
    target, source, context = TARGETS[tile.gpu], source_of(tile), ir.context()
    backend, stages = make_backend(target), {}
    parsed = backend.parse_options(options)
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, parsed, source.language)
    module = source.make_ir(
        target, parsed, backend.get_codegen_implementation(parsed), backend.get_module_map(), context
    )
    for stage in ("ttir", "ttgir"):
        module = stages[stage](module, {})
    manager = ir.pass_manager(context)
    passes.convert.add_scf_to_cf(manager)
    if target.backend == "cuda":
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, PTX_VERSION)
    else:
        amd.passes.ttgpuir.add_allocate_shared_memory(manager, target.arch)
    manager.run(module, "allocate")
    return module.get_int_attr("ttg.shared")


def assembled(tile: Tile, options: dict[str, int]) -> tuple[int, int, int]:
    """Shared memory, and a thread's registers and spilled words."""
    kernel = triton.compile(source_of(tile), TARGETS[tile.gpu], options)
    if "amdgcn" in kernel.asm:
        report, names = kernel.asm["amdgcn"], (".vgpr_count", ".private_segment_fixed_size")
    else:
        with tempfile.NamedTemporaryFile() as cubin:
            Path(cubin.name).write_bytes(kernel.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            report, names = subprocess.check_output(command, text=True), ("REG", "STACK")
    regs, stack_bytes = (int(re.findall(rf"{name}:\s*(\d+)", report)[0]) for name in names)
    return kernel.metadata.shared, regs, stack_bytes // 4


def row_of(job: tuple[Tile, bool]) -> list[Any]:
    tile, whole = job
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return [*tile, *(assembled(tile, options) if whole else (smem_bytes(tile, options), "", ""))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gpus", nargs="*", default=list(TARGETS))
    parser.add_argument("--seed", type=int, default=0, help="another one draws other tiles")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--smem-only", action="store_true")
    asked = parser.parse_args()
    jobs = [
        (tile, whole and not asked.smem_only) for gpu in asked.gpus for tile, whole in tiles(gpu, asked.seed)
    ]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*Tile._fields, "smem_bytes", "regs", "spills"])
    with Pool(asked.processes) as pool:
        writer.writerows(pool.imap(row_of, jobs))


if __name__ == "__main__":
    main()
