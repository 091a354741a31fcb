"""The papers' claims. Each is a ratio of two costs, which the model and a GPU can both supply."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilecast.validate.measure.decoder_trials import NormTrial, StepTrial
from tilecast.validate.measure.fa3_trial import Fa3Trial
from tilecast.validate.measure.rope_trial import RopeTrial
from tilecast.validate.measure.shapes import LAYERS
from tilecast.validate.measure.trials import Trial, decode, gemm, prefill

Cost: TypeAlias = Callable[[Trial], float]
Side: TypeAlias = Trial | Callable[[Cost], float]

FLASHDECODING_PP_GPUS = ("rtx-3090", "mi210", "rx-7900-xtx")
DATAFLOWS = ("gemv", "flat", "flat-double", "cublas")
LLAMA2_HEADS = (32, 32, 128)


@dataclass(frozen=True)
class Claim:
    """`before` costs `published` times as much as `after`."""

    title: str
    before: Side
    after: Side
    published: float | tuple[float, float] | None = None  # the ratio, or both costs
    quantity: str = "time_us"  # or hbm_bytes


@dataclass(frozen=True)
class Topic:
    title: str
    gpu: str  # the paper's
    notes: str
    claims: Sequence[Claim]
    other_gpus: Sequence[str] = ()


def topics() -> list[Topic]:
    return [_tiling(), _flashdecoding(), _flashdecoding_pp(), _sequence_aware(), _fusion()]


def _tiling() -> Topic:
    def claims() -> Iterator[Claim]:
        for shape, batch, heads, length, size_bytes, speedup in (
            ("1 head, 4,096 tokens", 1, 1, 4096, (203_423_744, 2_097_152), None),
            ("batch 64, 16 heads, 1,024 tokens", 64, 16, 1024, 40.3 / 4.4, 41.7 / 7.3),
        ):
            unfused = prefill("unfused", batch, (heads, heads, 64), length, dtype="fp16")
            fused = replace(unfused, impl="fa2")
            yield Claim(f"HBM bytes: {shape}", unfused, fused, size_bytes, "hbm_bytes")
            yield Claim(f"Time: {shape}", unfused, fused, speedup)

    notes = (
        "Unfused attention over FlashAttention-2, forward, in fp16 with heads of 64 (arXiv:2205.14135). "
        "The one-head figure is a count: 203,423,744 bytes if nothing stays in L2, against Q, K, V and the "
        "output once. The paper's batch of 64 ran forward and backward, with its first kernel. Our bytes "
        "are as Nsight Compute counts them: each kernel starts from a flushed L2, and writes that stay in L2 "
        "do not count."
    )
    return Topic("Tiling", "a100-sxm-40gb", notes, list(claims()))


def _flashdecoding() -> Topic:
    published_us = {
        (256, 256): (390.5, 63.4),
        (64, 1024): (364.8, 77.7),
        (16, 4096): (401.7, 57.0),
        (4, 16384): (582.7, 58.2),
        (1, 65536): (2300.6, 64.4),
        (1, 131072): (4592.2, 106.6),
    }
    library, ours = [], []
    for (batch, keys), times_us in published_us.items():
        split, shape = decode("split-kv", batch, (16, 2, 128), keys, dtype="fp16"), f"{batch} x {keys:,}"
        fa2 = split.with_library()
        library.append(Claim(f"FA2 then over now: {shape}", replace(fa2, splits=1, q_len=2), fa2, times_us))
        ours.append(Claim(f"Our kernel unsplit over split: {shape}", replace(split, splits=1), split))

    notes = (
        "Decode of batch x keys, in fp16 with 16 query and 2 KV heads of 128 "
        "(pytorch.org/blog/flash-decoding). FA2 as it was then is today's with no splits, and with a second "
        "query token, which turns its GQA packing off. Our kernel packs heads either way, so its rows are "
        "the gain of splitting alone."
    )
    return Topic("FlashDecoding", "a100-sxm-80gb", notes, library + ours)


def _flashdecoding_pp() -> Topic:
    llama = LAYERS["Llama2-7B"]

    def claims() -> Iterator[Claim]:
        for batch in (1, 8):
            online = decode("split-kv", batch, LLAMA2_HEADS, 1024)
            title = f"Online softmax over unified maximum, batch {batch}"
            yield Claim(title, online, replace(online, impl="unified-max"), 1 / (1 - 0.188))
        padded = _products(llama, 8, "flat-double", block_m=64, block_n=16)
        yield Claim("M = 8 padded to 64 over padded to 8", padded, _products(llama, 8, "flat-double"), 2.0)
        for n in (1024, 32768):
            single, double = (gemm(impl, 8, (n, 4096)) for impl in ("flat", "flat-double"))
            yield Claim(f"One buffer over two, M = 8, N = {n:,}", single, double)
        for impl, name, m, published in (
            ("cublas", "cuBLAS", 1, 1 / 0.8215),
            ("gemv", "GEMV", 4, 1 / 0.4975),
        ):
            for model in ("Llama2-7B", "Llama2-13B", "OPT-6.7B", "ChatGLM2-6B"):
                static, best = _products(LAYERS[model], m, impl), _products(LAYERS[model], m, *DATAFLOWS)
                title = f"Always {name} over the best, M = {m}, {model}"
                yield Claim(title, static, best, published if model == "Llama2-7B" else None)
        yield Claim("All together: a layer's products and attention", _plain_layer, _improved_layer)
        plain = StepTrial(impl="fa2", model="llama-2-7b", context=1024)
        yield Claim("All together: a whole step", plain, replace(plain, impl="own"), 1.37)
        yield Claim("The same, with each weight preloaded", plain, replace(plain, impl="own", preload=True))

    notes = (
        "arXiv:2311.01282, on Llama2-7B with 1,024 keys unless a row names another model. The paper puts "
        "the online softmax's rescaling at 18.8% of attention, and the loss from padding at over 50%. "
        "Products are summed over a layer's four weight shapes, and the best is the fastest of GEMV, flat "
        "GEMM and cuBLAS on each. The last three rows are at batch 1. The first sets FA2 and cuBLAS against "
        "all three ideas. The others set them against our decoder's paged attention and products, with the "
        "same small kernels on both sides. That attention keeps the online softmax, which is no slower, and "
        "preloading is our own addition. "
        "The paper's speed-ups over Hugging Face, up to 4.86, are host overhead, which we cannot test: "
        "every time here is GPU time."
    )
    return Topic("FlashDecoding++", "a100-sxm-80gb", notes, list(claims()), FLASHDECODING_PP_GPUS)


def _products(
    weights: Sequence[tuple[int, int]], m: int, *impls: str, **tiles: int
) -> Callable[[Cost], float]:
    """Each weight's product by the fastest of `impls`, summed."""
    return lambda cost: sum(min(cost(gemm(impl, m, weight, **tiles)) for impl in impls) for weight in weights)


def _layer(cost: Cost, attention: str, *products: str) -> float:
    qkv, output, up, down = LAYERS["Llama2-7B"]
    weights = (qkv, output, (2 * up[0], up[1]), down)  # an engine fuses gate and up
    return cost(decode(attention, 1, LLAMA2_HEADS, 1024)) + _products(weights, 1, *products)(cost)


def _plain_layer(cost: Cost) -> float:
    return _layer(cost, "fa2", "cublas")


def _improved_layer(cost: Cost) -> float:
    return _layer(cost, "unified-max", *DATAFLOWS)


def _sequence_aware() -> Topic:
    shapes = [(kv_heads, keys) for kv_heads in (1, 2, 8) for keys in (128, 256, 384, 512, 2048, 4096)]
    elsewhere = [shape for shape in shapes if shape not in ((1, 512), (2, 512))]

    def total(policy: str) -> Side:
        trials = [
            decode("split-kv", 1, (64, heads, 128), keys, split_policy=policy) for heads, keys in elsewhere
        ]
        return lambda cost: sum(map(cost, trials))

    def claims() -> Iterator[Claim]:
        for kv_heads, published_us in ((1, (13.72, 11.37)), (2, (13.52, 10.93))):
            ours = [decode("split-kv", 1, (64, kv_heads, 128), 512, splits=splits) for splits in (1, 3)]
            for kernel, (whole, split), published in (
                ("FA3 with scheduler metadata", [Fa3Trial.of(t, "metadata") for t in ours], published_us),
                ("FA3 with lengths, no metadata", [Fa3Trial.of(t, "lengths") for t in ours], None),
                ("FA3 with neither", [Fa3Trial.of(t) for t in ours], None),
                ("our kernel", ours, None),
            ):
                yield Claim(f"1 split over 3, 64/{kv_heads} heads: {kernel}", whole, split, published)
        title = f"FA3's rule over the patched one, {len(elsewhere)} other shapes: our kernel"
        yield Claim(title, total("fa3"), total("sequence-aware"), 1.0)

    notes = (
        "arXiv:2604.00028, from the authors' repository: batch 1, 512 keys, heads of 128. They computed "
        "FlashAttention-3's scheduler metadata beforehand. A call that gives the sequences' lengths without "
        "it launches a kernel to compute it. All three FA3 calls are predicted as the one with neither, and "
        "are measured only where FA3 is installed; here it was the `fa3-fwd` 0.0.3 wheel. Our kernel gains "
        "nothing, as it already splits the keys among a block's warps."
    )
    return Topic("The sequence-aware split", "h100-sxm", notes, list(claims()))


def _fusion() -> Topic:
    def claims() -> Iterator[Claim]:
        for batch, keys in ((1, 1024), (32, 4096)):
            apart, fused = (
                RopeTrial.of(decode("split-kv", batch, (32, 8, 128), keys), on) for on in (False, True)
            )
            yield Claim(f"RoPE apart over fused into decode: batch {batch}, {keys:,} keys", apart, fused)
        for tokens in (1, 4096):
            two, one = (NormTrial(tokens=tokens, width=4096, fused=on) for on in (False, True))
            yield Claim(f"Add, then norm, over one kernel: {tokens:,} x 4,096", two, one)

    notes = "No published figure. RoPE is on 32/8 heads of 128. The norm is our decoder's."
    return Topic("Fusion", "a100-sxm-80gb", notes, list(claims()))
