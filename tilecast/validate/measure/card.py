"""The GPU in this machine. Commands reach torch only through a `Card`, so tests can stand in for it."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from tilecast import __version__
from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu, load_gpu
from tilecast.hw_profiles.architectures import ARCHITECTURES
from tilecast.validate.measure import rocm
from tilecast.validate.measure.microbenchmarks import Probed, probe
from tilecast.validate.measure.nsight import Counters, read_counters
from tilecast.validate.measure.power import Sustained, sustain
from tilecast.validate.measure.serving.trials import is_installed
from tilecast.validate.measure.stopwatch import Stopwatch, Tensor, Timing
from tilecast.validate.measure.trace import Launched, trace
from tilecast.validate.measure.trials import Trial

INSTALL = "pip install 'tilecast[gpu]'"
OPTIONAL_PACKAGES = ("numba-cuda", "flash-attn-3", "fa3-fwd", "flashinfer-python", "vllm")


class NoGpuError(InputError):
    """This machine has no GPU that tilecast can measure."""


class Card:
    rocm_impls: Mapping[str, str] = {}  # empty on CUDA

    def __init__(self) -> None:
        if find_spec("torch") is None:
            raise NoGpuError(f"torch is not installed ({INSTALL})")
        import torch

        if not torch.cuda.is_available():
            raise NoGpuError("torch sees no GPU")
        self.properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        self.name: str = self.properties.name
        if torch.version.hip:
            if self._gfx not in rocm.BY_TARGET:
                raise NoGpuError(f"{self.name} is {self._gfx}, not one of {', '.join(rocm.BY_TARGET)}")
            self.rocm_impls = rocm.impls()
        elif self.properties.major < 8:
            raise NoGpuError(f"{self.name} is older than Ampere")
        self.has_kernels = not self.is_rocm and find_spec("numba_cuda") is not None
        self.stopwatch = Stopwatch(eviction_bytes=rocm.EVICTION_BYTES) if self.is_rocm else Stopwatch()

    @property
    def is_rocm(self) -> bool:
        return bool(self.rocm_impls)

    @property
    def kernels_need(self) -> str:
        """What our own kernels lack, if the card does not have them."""
        return "an NVIDIA GPU" if self.is_rocm else f"numba-cuda ({INSTALL})"

    @property
    def _gfx(self) -> str:
        return str(self.properties.gcnArchName).partition(":")[0]  # features follow, as in gfx942:xnack-

    @property
    def versions(self) -> str:
        import torch

        installed = {
            (package.name or "").lower().replace("_", "-"): package.version
            for package in metadata.distributions()
        }
        major, rest = divmod(0 if self.is_rocm else torch.backends.cudnn.version() or 0, 10000)
        versions = {
            "torch": torch.__version__,
            "CUDA": torch.version.cuda,
            "ROCm": torch.version.hip,
            "cuDNN": major and f"{major}.{rest // 100}",
            "cuBLAS": installed.get("nvidia-cublas") or installed.get("nvidia-cublas-cu12"),
            **{package: installed.get(package) for package in OPTIONAL_PACKAGES},
            "tilecast": __version__,
        }
        return "; ".join([self.name, *(f"{name} {version}" for name, version in versions.items() if version)])

    def has(self, library: str) -> bool:
        return is_installed(library)

    def profile(self) -> Gpu | None:
        """The built-in profile of this card, if it has one."""
        try:
            return load_gpu(self.name)
        except InputError:
            return None

    def nearest_profile(self) -> Gpu:
        return self.profile() or load_gpu(ARCHITECTURES[self.architecture].reference_gpu)

    @property
    def architecture(self) -> str:
        if self.is_rocm:
            return rocm.BY_TARGET[self._gfx]
        version = [self.properties.major, self.properties.minor]
        firsts = {name: list(one.compute_capability) for name, one in ARCHITECTURES.items()}
        return max((first, name) for name, first in firsts.items() if first <= version)[1]

    def rated_figures(self) -> dict[str, float]:
        """What the driver reports, under a profile's names."""
        card = self.properties
        sizes = {"sms": card.multi_processor_count, "hbm_capacity": card.total_memory // 2**20 * 2**20}
        if self.is_rocm:  # its clocks and caches are not reported in the same terms
            return sizes
        return sizes | {
            "clock": 1e3 * card.clock_rate,
            "hbm_bandwidth": 2 * 1e3 * card.memory_clock_rate * card.memory_bus_width / 8,  # double data rate
            "l2_capacity": card.L2_cache_size,
            "smem_per_sm": card.shared_memory_per_multiprocessor,
            "max_warps_per_sm": card.max_threads_per_multi_processor // card.warp_size,
        }

    def probe(self, gpu: Gpu) -> Probed:
        return probe(self.stopwatch, gpu)

    def compile_kernels(self) -> None:
        """All the usual variants side by side, which is far quicker than each at its first use."""
        subprocess.run([sys.executable, "-m", "tilecast.kernels"], capture_output=True)

    def time(self, trial: Trial) -> Timing:
        return self.stopwatch.time(trial.prepare)

    def sustain(self, trial: Trial) -> Sustained:
        return sustain(self.stopwatch, trial.prepare)

    def trace(self, trials: Sequence[Trial]) -> list[Launched]:
        if self.is_rocm:  # its profiler does not report a launch in the same terms
            return []
        return trace([trial.prepare for trial in trials], self.stopwatch.pool)

    def counters(self, trials: Sequence[Trial]) -> list[Counters]:
        return read_counters(trials)

    def errors(self, trial: Trial) -> tuple[float, float]:
        """Our kernel's and the library's error against float64."""
        inputs = self._inputs(trial)
        exact = inputs[0].double().new_tensor(trial.exact(*(x.double().cpu().numpy() for x in inputs)))
        ours, theirs = _outputs(trial, inputs)
        return relative_error(ours, exact), relative_error(theirs, exact)

    def disagreement(self, trial: Trial) -> float:
        """How far our kernel is from the library, for shapes too large for the reference."""
        return relative_error(*_outputs(trial, self._inputs(trial)))

    def _inputs(self, trial: Trial) -> tuple[Tensor, ...]:
        self.stopwatch.pool.rewind()
        return trial.inputs(self.stopwatch.pool.draw)


def relative_error(result: Any, expected: Any) -> float:
    """The norm of the difference over that of `expected`; NaN if the result has one."""
    return float((result.float() - expected).norm() / expected.float().norm())


def _outputs(trial: Trial, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    theirs = trial.with_library().bind(*inputs)()
    # Freed at once, this memory becomes our output, so an element that is never written shows as NaN.
    theirs.new_full(theirs.shape, float("nan"))
    return trial.bind(*inputs)(), theirs
