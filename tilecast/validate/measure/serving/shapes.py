"""A seeded sample of the batches that servers run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tilecast.hw_profiles import Gpu
from tilecast.validate.measure.serving.trials import BatchTrial, MlaTrial, ServingTrial
from tilecast.validate.measure.shapes import ALL_HEADS, MOST_BYTES, MOST_FLOPS, Sampler

Heads = tuple[int, int, int]

# FlashInfer compiles for minutes at each head dim and type, so it gets one of each.
HEADS_OF_128 = tuple(heads for heads in ALL_HEADS if heads[2] == 128)
MLA_HEADS = (8, 16, 32, 64, 128)
LENGTH_SIGMA = 0.7  # of the logarithms of one batch's lengths


class BatchSampler(Sampler):
    def __init__(self, seed: int, layouts: tuple[Heads, ...] = ALL_HEADS) -> None:
        super().__init__(seed)
        self._layouts = layouts

    def even_decode(self, most_queries: int = 1, **kernel: Any) -> BatchTrial:
        q_len = self._random.randint(min(2, most_queries), most_queries)
        lengths = {"batch": self._size(1, 256), "q_len": q_len, "kv_len": self._size(128, 131072)}
        return self._trial("decode", causal=q_len > 1, **lengths | kernel)

    def uneven_decode(self, **kernel: Any) -> BatchTrial:
        return self._trial(
            "decode", kv_lens=self._lengths(self._size(2, 256), self._size(128, 32768)), **kernel
        )

    def even_prefill(self, cached: bool = False, **kernel: Any) -> BatchTrial:
        q_len, earlier = self._size(32 if cached else 128, 16384, 8), cached * self._size(512, 32768, 8)
        causal = cached or "engine" in kernel or self._random.random() < 0.6
        return self._trial(
            "prefill", batch=self._size(1, 32), q_len=q_len, kv_len=q_len + earlier, causal=causal, **kernel
        )

    def packed_prefill(self, **kernel: Any) -> BatchTrial:
        lengths = self._lengths(self._size(2, 64), self._size(64, 4096))
        return self._trial("prefill", kv_lens=lengths, causal=True, **kernel)

    def mixed(self, **kernel: Any) -> BatchTrial:
        """Decodes, and then one to three prompts, some of them later chunks."""
        decodes = self._lengths(self._size(2, 256), self._size(256, 8192))
        prompts = [self._size(32, 4096) for _ in range(self._random.choice([1, 1, 2, 3]))]
        keys = [tokens + self._random.choice([0, 0, 2048, 8192]) for tokens in prompts]
        q_lens = (*[1] * len(decodes), *prompts)
        return self._trial("prefill", q_lens=q_lens, kv_lens=(*decodes, *keys), causal=True, **kernel)

    def windowed(self, draw: Callable[[], BatchTrial]) -> BatchTrial:
        while (
            trial := replace(draw(), causal=True, window=2 ** self._random.randint(7, 12))
        ).window >= trial.work.kv_len:
            pass
        return trial

    def mla(self, **kernel: Any) -> MlaTrial:
        lengths: dict[str, Any] = {
            "batch": self._size(1, 256),
            "q_len": self._random.choice([1, 1, 1, 2, 4]),
            "kv_len": self._size(256, 65536),
        }
        return MlaTrial(
            phase="decode", q_heads=self._random.choice(MLA_HEADS), page_size=64, **lengths | kernel
        )

    def _trial(self, phase: str, **fields: Any) -> BatchTrial:
        layouts = [
            heads for heads in self._layouts if fields["impl"] != "flashinfer" or heads in HEADS_OF_128
        ]
        q_heads, kv_heads, head_dim = self._random.choice(layouts)
        return BatchTrial(phase=phase, q_heads=q_heads, kv_heads=kv_heads, head_dim=head_dim, **fields)

    def _lengths(self, count: int, median: int) -> tuple[int, ...]:
        return tuple(2 + int(median * self._random.lognormvariate(0, LENGTH_SIGMA)) for _ in range(count))


def short(count: int, draw: Callable[[], ServingTrial]) -> list[ServingTrial]:
    """So many different trials that are short enough to time."""
    trials: dict[ServingTrial, None] = {}
    while len(trials) < count:
        work = (trial := draw()).work
        # An uneven batch that has no pages is padded to its longest sequence.
        cache_bytes = work.batch * work.kv_len * work.kv_heads * work.key_bytes
        if work.flops <= 2 * MOST_FLOPS and work.q_bytes + work.out_bytes + cache_bytes <= MOST_BYTES:
            trials[trial] = None
    return list(trials)


def serving_trials(gpu: Gpu, seed: int, each: int) -> list[ServingTrial]:
    """`each` shapes of every kind of batch in every library, whether or not it is installed."""
    sample = BatchSampler(seed)
    fa3, flashinfer, vllm = {"impl": "fa3"}, {"impl": "flashinfer"}, {"impl": "fa3", "engine": "vllm"}
    fp8, paged = {"dtype": "fp8", "kv_dtype": "fp8"}, {"page_size": 16}
    kinds: list[tuple[Callable[..., ServingTrial], list[dict[str, Any]]]] = [
        (sample.even_decode, [fa3, fa3 | fp8, flashinfer | paged, vllm, vllm | {"kv_dtype": "fp8"}]),
        (partial(sample.even_decode, 8), [fa3, vllm]),
        (sample.uneven_decode, [fa3, flashinfer | paged, vllm]),
        (sample.even_prefill, [fa3, fa3 | fp8, flashinfer, vllm]),
        (partial(sample.even_prefill, True), [fa3, flashinfer, vllm]),
        (sample.packed_prefill, [{"impl": "fa2"}, fa3, flashinfer]),
        (sample.mixed, [fa3 | {"splits": 1}, vllm]),
        (lambda **kernel: sample.windowed(partial(sample.mixed, **kernel)), [vllm]),
        (sample.mla, [flashinfer, vllm, vllm | {"impl": "flashmla"}]),
    ]
    trials = (
        trial
        for draw, kernels in kinds
        for kernel in kernels
        for trial in short(each, partial(draw, **kernel))
    )
    return [trial for trial in trials if trial.runs_on(gpu)]
