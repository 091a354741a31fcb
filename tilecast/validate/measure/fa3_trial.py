"""FlashAttention-3 on one of our kernels' trials, for the papers' claims and the benchmarks."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from tilecast.validate.measure.serving.flash import fa3_interface
from tilecast.validate.measure.stopwatch import Call, Tensor
from tilecast.validate.measure.trials import AttentionTrial

Given = Literal["", "lengths", "metadata"]


@dataclass(frozen=True, kw_only=True)
class Fa3Trial(AttentionTrial):
    """A decode may be `given` the sequences' lengths, or those and scheduler metadata made beforehand.

    It is predicted as if given neither: the model has those calls only as the engines build them.
    """

    given: Given = ""

    @classmethod
    def of(cls, trial: AttentionTrial, given: Given = "") -> Self:
        return cls(**vars(replace(trial, impl="fa3")), given=given)

    @property
    def library(self) -> str:
        return "FlashAttention-3"

    def bind(self, *inputs: Tensor) -> Call:
        fa3, (q, k, v) = fa3_interface(), inputs
        if self.phase == "prefill":
            return lambda: fa3.flash_attn_func(q, k, v, causal=self.causal)
        options = {"causal": self.causal, "num_splits": self.splits or 0}
        import torch

        lengths = q.new_full((self.batch,), self.kv_len, dtype=torch.int32) if self.given else None
        if self.given == "metadata":
            shape = self.batch, self.q_len, self.kv_len, self.q_heads, self.kv_heads, self.head_dim
            options["scheduler_metadata"] = fa3.get_scheduler_metadata(*shape, lengths, q.dtype, **options)
        return lambda: fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, **options)
