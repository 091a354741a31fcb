import pytest

from tilecast import InputError, memory

GIB = 2**30


@pytest.mark.parametrize(
    ("model", "token_bytes"),
    [
        ("llama-2-7b", 524_288),  # 32 layers x 2 x 32 heads x 128 x 2 bytes
        ("qwen3-32b-fp8", 262_144),  # 64 x 2 x 8 x 128 x 2: fp8 weights leave the cache in 16 bits
        ("deepseek-v3", 70_272),  # 61 x (512 + 64) x 2
        ("qwen3-next-80b-a3b", 24_576),  # 12 of 48 layers x 2 x 2 x 256 x 2
    ],
)
def test_cache_bytes_a_token(model, token_bytes):
    assert memory(model, gpu="h100", batch=3, context=1000).kv_bytes == 3000 * token_bytes


def test_recurrent_state_is_apart():
    # 36 layers: 32 heads of 128 x 128 in fp32, and 4 taps of 8,192 channels in bf16.
    state = 36 * (32 * 128 * 128 * 4 + 4 * 8192 * 2)
    assert memory("qwen3-next-80b-a3b", gpu="mi300x", batch=2).state_bytes == 2 * state


def test_tensor_parallelism_divides_the_cache_until_heads_run_out():
    def token_bytes(model, **layout):
        return memory(model, gpu="h100", batch=16, context=1, **layout).kv_bytes // 16

    assert [token_bytes("llama-3.1-70b", tp=tp) for tp in (1, 4, 8, 16)] == [327_680, 81_920, 40_960, 40_960]
    assert token_bytes("llama-3.1-70b", pp=4) == 81_920
    assert token_bytes("deepseek-v3", tp=8) == 70_272
    assert token_bytes("deepseek-v3", tp=8, dp_attention=True) == 70_272 // 8
    assert "4 copies" in memory("deepseek-v3", gpu="h200", tp=4).notes[-1]


def test_weights_by_type():
    tables = 2 * 32000 * 4096
    matrices = 32 * (4 * 4096 * 4096 + 3 * 4096 * 11008)
    norms = 65 * 4096

    def weights(model, **options):
        return memory(model, gpu="a100", **options).weight_bytes - 2 * (tables + norms)

    assert weights("llama-2-7b") == weights("llama-2-7b-awq", weight_dtype="bf16") == 2 * matrices
    assert weights("llama-2-7b", dtype="fp8") == matrices
    assert weights("llama-2-7b-awq") == matrices // 2 + matrices // 128 * 2.5  # a scale and a zero a group


def test_experts_weigh_the_same_split_either_way():
    by_tp, by_ep = (memory("mixtral-8x7b", gpu="h100", tp=4, ep=ep).weight_bytes for ep in (1, 4))
    assert by_tp == by_ep == pytest.approx(2 * 46.7e9 / 4, rel=0.001)


@pytest.mark.parametrize(
    "model", ["llama-2-13b", "mistral-7b", "gemma-2-9b", "gpt-oss-20b", "deepseek-v2-lite"]
)
@pytest.mark.parametrize("context", [100, 30_000])
def test_the_figures_of_one_answer_agree(model, context):
    answer = memory(model, gpu="a100", context=context, batch=2)
    parts = answer.reserve_bytes + answer.weight_bytes + answer.activation_bytes + answer.state_bytes
    assert parts + answer.kv_space_bytes == answer.capacity_bytes
    assert answer.kv_bytes == pytest.approx(2 * context * answer.kv_bytes_per_token)
    assert answer.token_capacity == pytest.approx(answer.kv_space_bytes / answer.kv_bytes_per_token, abs=1)
    assert answer.max_batch == answer.token_capacity // context


@pytest.mark.parametrize("model", ["llama-3.1-8b", "gemma-3-27b", "qwen3-next-80b-a3b", "deepseek-v4-flash"])
def test_the_largest_batch_and_context_just_fit(model):
    def fits(batch, context):
        return memory(model, gpu="mi300x", tp=2, batch=batch, context=context).fits

    answer = memory(model, gpu="mi300x", tp=2, batch=40, context=20_000)
    assert fits(answer.max_batch, 20_000) and not fits(answer.max_batch + 1, 20_000)
    assert fits(40, answer.max_context) and not fits(40, answer.max_context + 1)


def test_with_a_window_on_every_layer_only_the_model_limits_the_context():
    assert memory("mistral-7b", gpu="h100").max_context == 32_768


def test_users_of_one_gpu():
    # 90% of 80 GiB, less 26.0 GB of weights and 0.85 GB of activations, over 4,096 x 819,200 bytes.
    assert memory("llama-2-13b", gpu="a100", context=4096).max_batch == 15


def test_a_measured_weight_size_and_the_cheapest_fix():
    options = {"gpu": "h100", "tp": 8, "weight_dtype": "fp8", "context": 131_072}
    assert memory("llama-3.1-405b", **options).fits
    measured = memory("llama-3.1-405b", weight_bytes=65 * GIB, **options)
    assert (measured.weight_bytes, measured.fits) == (65 * GIB, False)
    assert measured.fixes[0] == "raise `memory_fraction` to 0.95"
    assert measured.fixes[-1] == "use 16 GPUs: `tp` 8 `pp` 2"
    assert memory("llama-3.1-405b", weight_bytes=65 * GIB, memory_fraction=0.95, **options).fixes == ()


def test_weights_that_do_not_fit_leave_no_room():
    answer = memory("llama-3.1-70b", gpu="h100")
    assert (answer.fits, answer.max_batch, answer.max_context, answer.token_capacity) == (False, 0, 0, 0)
    assert answer.fixes[-1] == "use 2 GPUs: `tp` 2"


def test_a_context_past_the_limit_warns_and_answers():
    assert memory("gpt2", gpu="h100").warnings == ()
    assert "limit of 1,024" in memory("gpt2", gpu="h100", context=2048).warnings[0]


@pytest.mark.parametrize(
    "options",
    [{"memory_fraction": 0}, {"memory_fraction": 90}, {"weight_bytes": -1}, {"batch": 0}, {"context": 0}],
)
def test_bad_input_names_its_argument(options):
    with pytest.raises(InputError) as refusal:
        memory("gpt2", gpu="h100", **options)
    assert refusal.value.inputs == list(options)
