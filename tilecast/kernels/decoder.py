"""A Llama- or Qwen-style model whose decode step is one CUDA graph of tilecast's own kernels."""

from collections.abc import Callable, Mapping
from typing import Any

from tilecast.errors import InputError, require_sizes
from tilecast.kernels import flat_gemm, layer_ops
from tilecast.kernels.calls import paged_attention
from tilecast.kernels.checks import capable_device
from tilecast.kernels.decoder_config import decoder_config
from tilecast.kernels.decoder_weights import load_weights
from tilecast.kernels.driver import Tensor
from tilecast.model.launch import ceil_div
from tilecast.model.llm.own_decoder import own_layer
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.own.linear import tiles_for
from tilecast.model.workloads import Gemm

PAGE_SIZE = 16


class Decoder:
    """Holds a model and its paged cache on the current GPU, for one batch of sequences at a time.

    `model` is a preset, a config.json or its folder, a Hugging Face id, or a transformers config.
    `weights` is a transformers state dict, which is copied. Without one, the weights are random.
    """

    def __init__(
        self,
        model: Any,
        weights: Mapping[str, Tensor] | None = None,
        max_batch: int = 4,
        max_context: int = 4096,
    ) -> None:
        require_sizes(max_batch=max_batch, max_context=max_context)
        self.model, self._eps, frequencies = decoder_config(model)
        self.max_batch, self.max_context = max_batch, max_context
        self._attention, _ = own_layer(self.model)
        import torch

        if not torch.cuda.is_available():
            raise InputError("the decoder needs an NVIDIA GPU, and torch sees none")
        self._device = device = torch.device("cuda", torch.cuda.current_device())
        self._gpu = capable_device(device.index).profile
        pages = max_batch * ceil_div(max_context, PAGE_SIZE)
        cache = (self.model.layers, 2, pages, PAGE_SIZE, self._attention.kv_heads, self._attention.head_dim)
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            try:
                self._weights = load_weights(self.model, weights, device)
                self._cache = self._weights.embedding.new_zeros(cache)
            except torch.OutOfMemoryError:
                raise InputError(
                    f"{self.model.name} does not fit in this GPU's free memory with a `max_batch` of "
                    f"{max_batch:,} and a `max_context` of {max_context:,}"
                ) from None
            # Sequences that grow together take their pages in turn, as they would from a server's free list.
            self._table = (
                torch.arange(pages, dtype=torch.int32, device=device).view(-1, max_batch).T.contiguous()
            )
            self._lengths = self._table.new_zeros(max_batch)
            self._tokens = self._table.new_zeros((max_batch, 1), dtype=torch.int64)
            self._host_tokens = torch.empty(max_batch, dtype=torch.int64, pin_memory=True)
        angles = torch.arange(max_context, device=device).outer(torch.from_numpy(frequencies).to(device))
        self._turns = torch.stack((angles.cos(), angles.sin()), 1).float()
        self._graphs: dict[int, tuple[Any, Tensor]] = {}
        self._batch = self._length = 0

    def prefill(self, tokens: Tensor) -> Tensor:
        """Starts new sequences with int64 [batch, length]. Returns their last logits, [batch, vocab]."""
        import torch

        self._require_tokens(tokens, "batch", "length")
        batch, length = tokens.shape
        if not (0 < batch <= self.max_batch and 0 < length <= self.max_context):
            raise InputError(
                f"`tokens` must be 1 to {self.max_batch:,} sequences (`max_batch`) of 1 to "
                f"{self.max_context:,} tokens (`max_context`), not {list(tokens.shape)}"
            )
        self._require_in_vocabulary(tokens)
        self._batch = 0  # the old sequences are gone even if this fails
        with (
            torch.cuda.device(self._device),
            torch.inference_mode(False),
            torch.autocast("cuda", enabled=False),
        ):
            if batch not in self._graphs:
                self._graphs[batch] = self._capture(batch)
            self._lengths.zero_()
            ids = tokens.to(self._device, torch.int64)
            logits = self._forward(ids, torch.nn.functional.linear, self._attend_to_prompt)
        self._batch, self._length = batch, length
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        """Appends int64 [batch], one token to each sequence. Returns their logits, [batch, vocab]."""
        import torch

        self._require_tokens(tokens, "batch")
        if not self._batch:
            raise InputError("there are no sequences to continue; call prefill first")
        if len(tokens) != self._batch:
            raise InputError(f"`tokens` must be [{self._batch}], as many as prefill had, not [{len(tokens)}]")
        if self._length == self.max_context:
            raise InputError(f"the sequences have reached `max_context`, {self.max_context:,} tokens")
        graph, logits = self._graphs[self._batch]
        # The tokens are checked while the step runs, so that the GPU never waits for the host.
        with torch.cuda.device(self._device):
            on_host = self._host_tokens[: self._batch].copy_(tokens, non_blocking=True)
            self._tokens[: self._batch, 0].copy_(tokens if tokens.is_cuda else on_host, non_blocking=True)
            copied = torch.cuda.current_stream().record_event()
            graph.replay()
            copied.synchronize()
        try:
            self._require_in_vocabulary(on_host)
        except InputError:
            self._lengths.fill_(self._length)
            raise
        self._length += 1
        return logits.clone()

    def _forward(
        self, tokens: Tensor, linear: Callable[..., Tensor], attend: Callable[..., Tensor]
    ) -> Tensor:
        (batch, length), weights, eps = tokens.shape, self._weights, self._eps
        indices = self._table[:batch], self._lengths[:batch]
        residual, x = layer_ops.embed(weights.embedding, tokens, indices[1]), None
        for layer, (k_pages, v_pages) in zip(weights.layers, self._cache, strict=True):
            # RoPE reads the lengths early, so nothing may overlap the kernel that advances them.
            x = layer_ops.add_norm(residual, x, layer.attention_gain, eps, overlap=x is not None)
            qkv = linear(x, layer.qkv).view(batch, length, -1, self._attention.head_dim)
            cache = k_pages, v_pages, *indices
            layer_ops.rope_and_cache(qkv, layer.qkv_bias, layer.qk_gains, self._turns, eps, *cache)
            x = linear(attend(qkv, *cache).reshape(batch * length, -1), layer.output)
            x = layer_ops.add_norm(residual, x, layer.mlp_gain, eps)
            x = linear(layer_ops.swiglu(linear(x, layer.gate_up)), layer.down)
        assert x is not None
        last = slice(length - 1, None, length)
        return linear(layer_ops.add_norm(residual[last], x[last], weights.last_gain, eps), weights.head)

    def _capture(self, batch: int) -> tuple[Any, Tensor]:
        import torch

        graph, step = torch.cuda.CUDAGraph(), (self._tokens[:batch], self._linear, self._attend_to_cache)
        self._lengths.zero_()
        self._forward(*step)  # compiles and loads the kernels, which cannot be captured
        with torch.cuda.graph(graph):
            return graph, self._forward(*step)

    def _linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """Always the flat GEMM: once it preloads, the dataflow's crossover from GEMV lies at one row."""
        out = x.new_empty((len(x), len(weight)))
        tiles = tiles_for("flat-double", Gemm(len(x), *weight.shape), self._gpu, KernelChoice())
        flat_gemm.run(x, weight, out, tiles, preload=True)
        return out

    def _attend_to_cache(self, qkv: Tensor, k_pages: Tensor, v_pages: Tensor, *indices: Tensor) -> Tensor:
        (table, lengths), q = indices, qkv[:, :, : self._attention.q_heads]
        return paged_attention(q, k_pages, v_pages, table, lengths, self._attention.window)

    def _attend_to_prompt(self, qkv: Tensor, *_: Tensor) -> Tensor:
        import torch

        q_heads, kv_heads, window = self._attention.q_heads, self._attention.kv_heads, self._attention.window
        q, *kv = qkv.transpose(1, 2).split((q_heads, kv_heads, kv_heads), 1)
        k, v = (x.repeat_interleave(q_heads // kv_heads, 1) for x in kv)
        length, mask = qkv.shape[1], None
        if 0 < window < length:
            mask = q.new_ones((length, length), dtype=torch.bool).tril().triu(1 - window)
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None
        ).transpose(1, 2)

    def _require_tokens(self, tokens: Any, *axes: str) -> None:
        if str(getattr(tokens, "dtype", "")) not in ("torch.int64", "torch.int32") or tokens.ndim != len(
            axes
        ):
            found = (
                f"{tokens.dtype} {list(tokens.shape)}" if hasattr(tokens, "dtype") else type(tokens).__name__
            )
            raise InputError(f"`tokens` must be a torch.int64 tensor of [{', '.join(axes)}], not {found}")

    def _require_in_vocabulary(self, tokens: Tensor) -> None:
        for token in map(int, tokens.aminmax()):
            if not 0 <= token < self.model.vocab:
                raise InputError(
                    f"`tokens` must lie from 0 to {self.model.vocab - 1:,}, and one is {token:,}"
                )
