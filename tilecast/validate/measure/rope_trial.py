"""The trial that rotates a new token's query and key, appends to the cache, and attends."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilecast.hw_profiles import Gpu
from tilecast.model.predict import predict
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Elementwise
from tilecast.validate.measure import library
from tilecast.validate.measure.stopwatch import Call, Draw, Tensor
from tilecast.validate.measure.trials import AttentionTrial

ROPE_BASE = 10000


@dataclass(frozen=True, kw_only=True)
class RopeTrial(AttentionTrial):
    fused: bool

    @classmethod
    def of(cls, decode: AttentionTrial, fused: bool) -> "RopeTrial":
        return cls(**vars(decode), fused=fused)

    def predicted_us(self, gpu: Gpu) -> float:
        token_bytes = 2 * self.batch * (self.q_heads + 2 * self.kv_heads) * self.head_dim
        rope = Elementwise("rope", self.batch, token_bytes, token_bytes)
        return super().predicted_us(gpu) + (0 if self.fused else predict(rope, gpu, KernelChoice()).time_us)

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        k_new, v_new = (draw(self.batch, 1, self.kv_heads, self.head_dim, dtype=self.dtype) for _ in "kv")
        return *super().inputs(draw), k_new, v_new

    def bind(self, *inputs: Tensor) -> Call:
        q, k, v, k_new, v_new = inputs
        cos, sin = (q.float().new_tensor(values) for values in self._turns())
        if not self.is_own:
            return lambda: library.fa2_with_rope(q, k_new, v_new, k.clone(), v.clone(), cos, sin)
        from tilecast import kernels

        return lambda: kernels.rope_attention(q, k_new, v_new, k, v, cos, sin, fused=self.fused)

    def exact(self, *inputs: Any) -> Any:
        from tilecast.kernels.reference import rope

        q, k, v, k_new, v_new = inputs
        k[:, -1:], v[:, -1:] = rope(k_new, *self._turns()), v_new
        return super().exact(rope(q, *self._turns()), k, v)

    def _turns(self) -> tuple[Any, Any]:
        angles = (self.kv_len - 1) * ROPE_BASE ** (-np.arange(0, self.head_dim, 2) / self.head_dim)
        return np.cos(angles), np.sin(angles)
