"""Turn a numba.cuda function into PTX and machine code, with no GPU, and keep the result on disk."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias, get_type_hints

from tilecast.kernels.language import cuda

Capability: TypeAlias = tuple[int, int]

HOPPER = (9, 0)
PTX_TYPES = {"bf16": "bf16", "fp16": "f16"}
TENSOR_MAP_BYTES = 128


@dataclass(frozen=True)
class Kernel:
    """One variant of a kernel: a function closed over its tile sizes, and what a block of it needs."""

    function: Callable[..., None]
    variant: tuple[Any, ...]  # what the function is closed over
    threads: int
    smem_bytes: int = 0  # dynamic shared memory
    blocks_per_sm: int = 1  # the assembler leaves registers for this many
    tensor_maps: int = 0  # passed by value ahead of the arguments, which numba cannot express

    @property
    def name(self) -> str:
        return self.function.__name__

    @functools.cached_property
    def signature(self) -> tuple[Any, ...]:
        hints = get_type_hints(self.function, include_extras=True)
        return tuple(hint.__metadata__[0] for name, hint in hints.items() if name != "return")


@dataclass(frozen=True)
class Binary:
    """Machine code, and the assembler's report on it."""

    cubin: bytes
    report: str

    @property
    def regs(self) -> int:
        return self._figure(r"Used (\d+) registers")

    @property
    def static_smem_bytes(self) -> int:
        return self._figure(r"(\d+) bytes smem")

    @property
    def stack_bytes(self) -> int:
        """Local memory a thread: spilled registers, and arrays that did not stay in registers."""
        return self._figure(r"(\d+) bytes stack frame")

    def _figure(self, pattern: str) -> int:
        return int(found[1]) if (found := re.search(pattern, self.report)) else 0


def to_ptx(kernel: Kernel, dtype: str, capability: Capability) -> str:
    """The kernel's PTX for one 16-bit type and one GPU."""
    ptx = _compile(kernel, capability)
    maps = f".param .align 64 .b8 tensor_maps[{kernel.tensor_maps * TENSOR_MAP_BYTES}],"
    ptx = re.sub(r"\.entry \w+\(", f".entry {kernel.name}({maps if kernel.tensor_maps else ''}", ptx)
    ptx = re.sub(r"\.target \w+", f".target {_architecture(capability)}", ptx)
    if capability < HOPPER:
        ptx = re.sub(r"griddepcontrol\.\w+;", "", ptx)
    return ptx.replace("HALF", PTX_TYPES[dtype])


def assemble(ptx: str, capability: Capability) -> Binary:
    """Runs ptxas. numba's linker would compile for separate linking, which disables `setmaxnreg`."""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [_ptxas(), "-v", f"-arch={_architecture(capability)}", "-o", str(cubin), str(source)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"{command[0]} refused the PTX:\n{result.stderr}")
        return Binary(cubin.read_bytes(), result.stdout + result.stderr)


def cached_cubin(kernel: Kernel, dtype: str, capability: Capability) -> bytes:
    """The kernel's machine code. Compiling takes seconds, so it is kept in the user's cache folder."""
    identity = (_toolchain(), kernel.variant, kernel.threads, kernel.blocks_per_sm, dtype, capability)
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilecast"
    path = folder / f"{kernel.name}-{digest}.cubin"
    with contextlib.suppress(OSError):
        return path.read_bytes()
    cubin = assemble(to_ptx(kernel, dtype, capability), capability).cubin
    with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(cubin)
        Path(draft.name).replace(path)
    return cubin


@functools.cache
def _compile(kernel: Kernel, capability: Capability) -> str:
    bounds, ask_gpu = (kernel.threads, kernel.blocks_per_sm), cuda.dispatcher.get_current_device
    # numba asks the machine's GPU what to compile device functions for, and there may be none.
    cuda.dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    try:
        ptx, _ = cuda.compile_ptx(kernel.function, kernel.signature, cc=capability, launch_bounds=bounds)
    finally:
        cuda.dispatcher.get_current_device = ask_gpu
    return str(ptx)


@functools.cache
def _toolchain() -> tuple[Any, ...]:
    """Everything but the variant that decides the machine code."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest(), version("numba-cuda"), Path(_ptxas()).stat().st_size


@functools.cache
def _ptxas() -> str:
    """Looked for where numba looks for its compiler, so that their versions match: wheels come first."""
    roots = [Path(entry, "nvidia", "cu13") for entry in sys.path]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    folders = os.pathsep.join(str(root / "bin") for root in (*roots, Path("/usr/local/cuda")))
    if found := shutil.which("ptxas", path=folders) or shutil.which("ptxas"):
        return found
    raise RuntimeError("ptxas, CUDA's assembler, was not found: pip install 'tilecast[gpu]'")


def _architecture(capability: Capability) -> str:
    return "sm_90a" if capability == HOPPER else "sm_{}{}".format(*capability)
