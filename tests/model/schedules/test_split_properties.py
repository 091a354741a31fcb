"""Seeded properties that every library's splits must have."""

import random

import pytest

from tilecast import attention, mla

HEADS = [(32, 8, 128), (8, 1, 128), (32, 32, 64), (16, 8, 256)]
LIBRARIES = [
    *[("h100", impl, None) for impl in ("fa2", "fa3", "fa4", "cudnn", "flashinfer", "triton")],
    *[("h100", "fa3", "vllm"), ("a100", "fa2", None), ("a100", "fa3", "sglang"), ("b200", "fa4", None)],
    *[("mi300x", "aiter", None), ("mi210", "ck", None)],
]


def shapes(seed, count):
    draw = random.Random(seed)
    for _ in range(count):
        heads = dict(zip(("q_heads", "kv_heads", "head_dim"), draw.choice(HEADS), strict=True))
        batch, kv_len = 2 ** draw.randint(0, 8), draw.randint(300, 2 ** draw.randint(9, 16))
        uneven = {"kv_lens": [kv_len, 300, 300 + kv_len // 3]}
        even = {"batch": batch, "kv_len": kv_len}
        yield (
            heads | draw.choice([even, even, uneven]) | {"q_len": draw.choice([1, 1, 4, 32]), "causal": True}
        )


def assert_best_is_never_beaten(ask, **call):
    best_us = ask(**call, split_policy="best").time_us
    rivals = [{}, *({"splits": count} for count in (1, 2, 3, 5, 8, 13, 32, 100))]
    rivals += [{"split_policy": policy} for policy in ("fa2", "fa3", "sequence-aware")]
    assert [rival for rival in rivals if ask(**call, **rival).time_us < best_us * (1 - 1e-9)] == [], call


def test_best_also_weighs_splits_on_a_grid_of_many_waves():
    call = {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "batch": 256, "kv_len": 16384}
    assert_best_is_never_beaten(attention, gpu="a100", **call)


@pytest.mark.parametrize(("gpu", "impl", "engine"), LIBRARIES)
def test_no_count_and_no_rule_beats_best(gpu, impl, engine):
    for shape in shapes(0, 8):
        assert_best_is_never_beaten(attention, gpu=gpu, impl=impl, engine=engine, **shape)


@pytest.mark.parametrize("impl", ["fa3", "flashmla", "flashinfer", "triton"])
def test_nor_in_mla(impl):
    for shape in shapes(1, 5):
        lengths = {name: shape.get(name) for name in ("batch", "q_len", "kv_len", "kv_lens")}
        assert_best_is_never_beaten(mla, gpu="h100", impl=impl, q_heads=shape["q_heads"], **lengths)


def test_fp8_splits_where_the_generic_kernel_stands_in():
    call = {"gpu": "l40s", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "kv_len": 16384, "q_len": 32}
    narrow, wide = (attention(**call, causal=True, dtype=dtype) for dtype in ("fp8", "bf16"))
    assert narrow.impl == "triton" and narrow.main.launch.splits > 1 and narrow.time_us <= wide.time_us


@pytest.mark.parametrize("gpu", ["h100", "l40s", "rtx-4090", "b200", "mi300x"])
@pytest.mark.parametrize("narrow", [{"dtype": "fp8"}, {"kv_dtype": "fp8"}], ids=["products", "cache"])
def test_a_narrower_type_is_never_much_slower(gpu, narrow):
    prefills = [shape | {"q_len": 256} for shape in shapes(3, 10)]
    for shape in [*shapes(2, 30), *prefills]:
        # FA3's wider fp8 tile can put a short sequence under its four steps, below which it never splits.
        limit_us = 1.25 * attention(gpu=gpu, **shape).time_us + 2
        assert attention(gpu=gpu, **shape, **narrow).time_us < limit_us, shape


def test_fa4_splits_on_blackwell_alone():
    call = {"impl": "fa4", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "kv_len": 32768}
    assert [attention(gpu=gpu, **call).main.launch.splits for gpu in ("h100", "b200")] == [1, 18]  # 148 // 8
