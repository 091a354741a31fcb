"""A trial is one call that can be both predicted and run: a row of a table before it has a time."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, Self

from tilecast.hw_profiles import Gpu
from tilecast.model import calls
from tilecast.model.estimate import Estimate
from tilecast.model.predict import predict
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Gemm
from tilecast.validate.measure import library
from tilecast.validate.measure.stopwatch import Call, Draw, Tensor

LIBRARIES = ("fa2", "fa3", "flashinfer", "flashmla", "cudnn", "unfused", "cublas")


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Its fields are columns of the tables that `predict` reads."""

    table: ClassVar[str]
    library_impl: ClassVar[str]

    impl: str
    dtype: str = "bf16"
    block_m: int | None = None
    block_n: int | None = None

    def predict(self, gpu: Gpu) -> Estimate:
        raise NotImplementedError

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def bind(self, *inputs: Tensor) -> Call:
        """The call that runs on these inputs."""
        raise NotImplementedError

    def exact(self, *inputs: Any) -> Any:
        """The right answer for these NumPy inputs."""
        raise NotImplementedError

    def predicted_us(self, gpu: Gpu) -> float:
        return self.predict(gpu).time_us

    def prepare(self, draw: Draw) -> Call:
        return self.bind(*self.inputs(draw))

    def runs_on(self, gpu: Gpu) -> bool:
        if self.impl == "wgmma":
            return gpu.has("wgmma")
        return self.dtype != "fp8" or gpu.fp8_speedup > 0

    def with_library(self) -> Self:
        """The same work, done by the library."""
        return replace(self, impl=self.library_impl, block_m=None, block_n=None)

    @property
    def library(self) -> str:
        """What must be installed to run it, beside our own kernels."""
        return "torch"

    @property
    def is_own(self) -> bool:
        return self.impl not in LIBRARIES

    @property
    def tiles(self) -> tuple[int, int] | None:
        return (self.block_m, self.block_n) if self.block_m and self.block_n else None

    @property
    def cells(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.cells.items() if value)


@dataclass(frozen=True, kw_only=True)
class AttentionTrial(Trial):
    table = "attention"
    library_impl = "fa2"

    phase: str
    batch: int
    q_heads: int
    kv_heads: int
    head_dim: int
    q_len: int
    kv_len: int
    causal: bool = False
    window: int = 0
    splits: int | None = None
    split_policy: str | None = None

    def predict(self, gpu: Gpu) -> Estimate:
        return calls.attention(
            gpu=gpu, **{each.name: getattr(self, each.name) for each in fields(AttentionTrial)}
        )

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        query, key = (self.q_len, self.q_heads), (self.kv_len, self.kv_heads)
        axes = [query, key, key, query] if self.phase == "backward" else [query, key, key]
        order = -1 if self.impl == "unfused" else 1
        return tuple(draw(self.batch, *pair[::order], self.head_dim, dtype=self.dtype) for pair in axes)

    def bind(self, *inputs: Tensor) -> Call:
        q, k, v, *gradient = inputs
        if gradient and self.impl == "cudnn":
            return library.cudnn_backward(gradient[0], q, k, v, self.causal)
        if gradient:
            return library.fa2_backward(gradient[0], q, k, v, self.causal, self.window)
        if self.impl == "fa2" and self.splits == 1:
            return library.fa2_unsplit(q, k, v, self.causal)
        if self.impl == "fa2":
            return lambda: library.fa2(q, k, v, self.causal, self.window)
        if self.impl == "cudnn":
            return lambda: library.cudnn(q, k, v, self.causal)
        if self.impl == "unfused":
            return lambda: library.unfused(q, k, v)
        from tilecast import kernels

        splits = self.splits or self.split_policy
        return lambda: kernels.attention(q, k, v, self.causal, self.impl, self.tiles, splits)

    def exact(self, *inputs: Any) -> Any:
        from tilecast.kernels import reference

        q, k, v = inputs
        return reference.attention(q, k, v, self.causal)

    def with_library(self) -> Self:
        return replace(super().with_library(), splits=None, split_policy=None)

    @property
    def cells(self) -> dict[str, Any]:
        return asdict(self) | {"causal": int(self.causal), "kv_dtype": self.dtype}


@dataclass(frozen=True, kw_only=True)
class GemmTrial(Trial):
    table = "gemm"
    library_impl = "cublas"

    m: int
    n: int
    k: int

    def predict(self, gpu: Gpu) -> Estimate:
        choice = KernelChoice(self.impl, block_m=self.block_m, block_n=self.block_n)
        return predict(Gemm(self.m, self.n, self.k, self.dtype, self.dtype), gpu, choice)

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        return draw(self.m, self.k, dtype=self.dtype), draw(self.n, self.k, dtype=self.dtype)

    def bind(self, *inputs: Tensor) -> Call:
        x, weight = inputs
        if self.dtype == "fp8":
            return library.cublas_fp8(x, weight)
        if self.impl == "cublas":
            return lambda: library.cublas(x, weight)
        from tilecast import kernels

        return lambda: kernels.linear(x, weight, self.impl, self.tiles)

    def exact(self, *inputs: Any) -> Any:
        from tilecast.kernels import reference

        return reference.linear(*inputs)


def decode(
    impl: str, batch: int, heads: tuple[int, int, int], kv_len: int, q_len: int = 1, **more: Any
) -> AttentionTrial:
    """`heads` is the query heads, the KV heads and their width."""
    return prefill(
        impl, batch, heads, q_len, **{"phase": "decode", "causal": q_len > 1, "kv_len": kv_len} | more
    )


def prefill(impl: str, batch: int, heads: tuple[int, int, int], q_len: int, **more: Any) -> AttentionTrial:
    q_heads, kv_heads, head_dim = heads
    more.setdefault("phase", "prefill")
    more.setdefault("kv_len", q_len)
    return AttentionTrial(
        impl=impl, batch=batch, q_heads=q_heads, kv_heads=kv_heads, head_dim=head_dim, q_len=q_len, **more
    )


def gemm(impl: str, m: int, weight: tuple[int, int], **more: Any) -> GemmTrial:
    """`weight` is n and k."""
    return GemmTrial(impl=impl, m=m, n=weight[0], k=weight[1], **more)
