import random
from collections import Counter
from statistics import mean

import pytest

import tilecast
from tilecast import InputError
from tilecast.model.workloads import Experts

DEEPSEEK = {"hidden": 7168, "inter": 2048, "experts": 256, "topk": 8}
QWEN = {"hidden": 2048, "inter": 768, "experts": 128, "topk": 8}


@pytest.mark.parametrize(("tokens", "touched"), [(1, 8), (8, 57.4), (32, 163.3), (128, 251.6)])
def test_uniform_routing_touches_the_expected_experts(tokens, touched):
    # 256 x (1 - (1 - 8 / 256) ^ tokens)
    assert Experts(tokens, **DEEPSEEK).touched == pytest.approx(touched, abs=0.05)


def test_balanced_routing_deals_tokens_in_turn():
    assert Experts(8, **DEEPSEEK, routing="balanced").touched == 64
    # 520 x 8 rows leave 64 experts with 17 and 192 with 16: two tiles of 16 rows, or one.
    assert Experts(520, **DEEPSEEK, routing="balanced").row_tiles(16) == 64 * 2 + 192


def test_skew_touches_fewer_experts():
    touched = [Experts(32, **QWEN, routing=name).touched for name in ("power_law_1.01", "random", "balanced")]
    assert 8 < touched[0] < touched[1] < touched[2] == 128


@pytest.mark.parametrize(("tokens", "block_m"), [(40, 16), (250, 16), (1000, 64), (3000, 32)])
def test_padding_matches_tokens_routed_at_random(tokens, block_m):
    draw, trials, tiles = random.Random(0), 5, 0
    for _ in range(trials):
        rows = [0] * 128
        for _ in range(tokens):
            for expert in draw.sample(range(128), 8):
                rows[expert] += 1
        tiles += sum(-(-count // block_m) for count in rows)
    assert Experts(tokens, **QWEN).row_tiles(block_m) == pytest.approx(tiles / trials, rel=0.04)


def test_one_token_reads_only_its_experts():
    estimate = tilecast.experts(gpu="h100", tokens=1, **QWEN)
    assert estimate.traffic.hbm_read_bytes == pytest.approx(8 * 3 * 2048 * 768 * 2, rel=0.01)
    assert estimate.flops == 2 * 8 * 3 * 2048 * 768


def test_tp_narrows_the_experts_and_ep_shares_them_out():
    def layer(**split):
        return tilecast.experts(gpu="h100", tokens=512, routing="balanced", **QWEN, **split).workload

    assert layer(tp=4).weight_bytes == layer(ep=4).weight_bytes == layer().weight_bytes / 4
    assert (layer(tp=4).rows, layer(ep=4).rows) == (512 * 8, 512 * 2)


@pytest.mark.parametrize(("tokens", "ep"), [(4, 8), (32, 2), (32, 8), (64, 32)])
def test_expert_parallelism_waits_for_the_busiest_gpu(tokens, ep):
    draw, busiest = random.Random(0), []
    for _ in range(100):
        touched = {expert for _ in range(tokens) for expert in draw.sample(range(256), 8)}
        busiest.append(max(Counter(expert % ep for expert in touched).values()))
    assert Experts(tokens, **DEEPSEEK, ep=ep).touched == pytest.approx(mean(busiest), rel=0.06)


@pytest.mark.parametrize(("gpu", "tuned_from_tp"), [("h100", 2), ("h200", 1)])
def test_sglang_falls_back_to_small_tiles_where_it_ships_no_tuned_ones(gpu, tuned_from_tp):
    mixtral = {"tokens": 4096, "hidden": 4096, "inter": 14336, "experts": 8, "topk": 2}
    for tp in (1, 2):
        family = tilecast.experts(gpu=gpu, **mixtral, tp=tp, engine="sglang").main.launch.family
        assert family == ("experts" if tp >= tuned_from_tp else "experts-untuned")


@pytest.mark.parametrize(
    ("tokens", "tile"), [(32, (16, 64)), (64, (32, 64)), (96, (32, 128)), (512, (64, 128)), (513, (128, 128))]
)
def test_vllms_tile_follows_the_tokens(tokens, tile):
    up = tilecast.experts(gpu="h100", tokens=tokens, routing="balanced", engine="vllm", **QWEN).main.launch
    # Each of the 128 experts has one tile of rows, and the results leave through shared memory in fp32.
    assert (up.block_count, up.prologue_epilogue.sram_bytes) == (
        128 * 2 * 768 // tile[1],
        8 * tile[0] * tile[1],
    )


@pytest.mark.parametrize("gpu", tilecast.gpu_names())
@pytest.mark.parametrize("routing", ["uniform", "balanced", "power_law_1.01", "power_law_2"])
def test_no_layer_beats_the_ideal(gpu, routing):
    draw = random.Random(0)
    for _ in range(15):
        tokens, hidden, inter, experts = (round(2 ** draw.uniform(0, most)) for most in (22, 14, 14, 9))
        options = {"topk": draw.randint(1, experts), "ep": draw.randint(1, experts), "routing": routing}
        options["weight_dtype"] = draw.choice(["bf16", "fp8", "fp4"])
        shape = {"tokens": tokens, "hidden": hidden, "inter": inter, "experts": experts}
        estimate = tilecast.experts(gpu=gpu, **shape, **options)
        assert estimate.ideal_us <= estimate.time_us < float("inf"), (shape, options)
        assert 1 <= estimate.workload.touched <= experts + 1e-9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"topk": 129}, "`topk` .* cannot exceed `experts`"),
        ({"ep": 256}, "`ep` .* cannot exceed `experts`"),
        ({"tp": 0}, "`tp` must be at least 1"),
        ({"routing": "balance"}, "did you mean balanced"),
        ({"impl": "aiter"}, "does not run on h100-sxm; choose from triton"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        tilecast.experts(gpu="h100", tokens=4, **(QWEN | change))
