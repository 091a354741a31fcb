"""Trials of the decoder: a whole step, and its norm with the add before it."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from tilecast.hw_profiles import Gpu
from tilecast.model import llm
from tilecast.model.predict import predict
from tilecast.model.schedules import OWN
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Elementwise
from tilecast.validate.measure import library
from tilecast.validate.measure.stopwatch import Call, Draw, Tensor
from tilecast.validate.measure.trials import Trial

_decoders: WeakValueDictionary[Trial, Any] = WeakValueDictionary()  # a trial's launches share one


@dataclass(frozen=True, kw_only=True)
class NormTrial(Trial):
    """Adds to the residual stream and takes its RMSNorm, in one launch or two."""

    impl: str = OWN
    tokens: int
    width: int
    fused: bool

    def predicted_us(self, gpu: Gpu) -> float:
        tensor_bytes = 2 * self.tokens * self.width
        # Each launch's tensors read and written, and whether it sums rows.
        passes = [(2, 2, True)] if self.fused else [(2, 1, False), (1, 1, True)]
        works = (
            Elementwise("pass", self.tokens, reads * tensor_bytes, writes * tensor_bytes, reduces=reduces)
            for reads, writes, reduces in passes
        )
        return sum(predict(work, gpu, KernelChoice(OWN)).time_us for work in works)

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        return draw(self.tokens, self.width).clone(), draw(self.tokens, self.width), draw(1, self.width)

    def bind(self, *inputs: Tensor) -> Call:
        from tilecast.kernels.layer_ops import add_norm

        residual, x, gain = inputs
        launches = [(x, gain)] if self.fused else [(x, None), (None, gain)]
        return lambda: [add_norm(residual, *launch, 1e-5) for launch in launches]


@dataclass(frozen=True, kw_only=True)
class StepTrial(Trial):
    """One sequence's decode step on our decoder. An `impl` of fa2 swaps FA2 and cuBLAS into it."""

    model: str
    context: int
    preload: bool = False  # each GEMM loads its weight under the kernels before it, as the decoder's do

    def predicted_us(self, gpu: Gpu) -> float:
        step = llm.decode(self.model, gpu=gpu, batch=1, context=self.context, impl=self.impl)
        if self.preload or not self.is_own:
            return step.time_us
        return sum(
            op.count * predict(op.estimate.workload, gpu, KernelChoice("flat-double")).time_us
            if op.group == "matmul"
            else op.time_us
            for op in step.operations
        )

    def prepare(self, draw: Draw) -> Call:
        from tilecast import kernels

        if (decoder := _decoders.get(self)) is None:
            decoder = _decoders[self] = kernels.Decoder(self.model, None, 1, self.context)
            skip_to(decoder, 1, self.context)

        def fa2(qkv: Tensor, *pages: Tensor) -> Tensor:
            k, v = (x.flatten(0, 1)[None, : self.context] for x in pages[:2])  # one sequence's are in order
            return library.fa2(qkv[:, :, : -2 * k.shape[2]], k, v, False)

        ours = decoder._linear if self.preload else kernels.linear
        linear, attend = (ours, decoder._attend_to_cache) if self.is_own else (library.cublas, fa2)

        def step() -> Tensor:
            decoder._lengths.fill_(self.context - 1)
            return decoder._forward(decoder._tokens, linear, attend)

        return step


def skip_to(decoder: Any, batch: int, length: int) -> None:
    """Gives a decoder sequences of `length` tokens with a random cache, sparing the time of a prefill."""
    import torch

    decoder.prefill(torch.zeros((batch, 1), dtype=torch.int64))
    decoder._cache.normal_()
    decoder._lengths.fill_(length)
    decoder._length = length
