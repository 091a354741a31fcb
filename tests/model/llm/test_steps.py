import pytest

import tilecast
from tilecast import InputError, decode, prefill


def operation(step, name):
    (found,) = (op for op in step.operations if op.name == name)
    return found


def work(step, name):
    return operation(step, name).estimate.workload


def test_a_dense_step_launches_what_the_recorded_ones_did():
    step = decode("llama-3.1-8b", gpu="h100", context=512, impl="fa2")
    assert [(op.name, op.count) for op in step.operations] == [
        ("add and norm", 64),
        ("QKV projection", 32),
        ("RoPE and KV append", 32),
        ("attention", 32),
        ("output projection", 32),
        ("gate and up projection", 32),
        ("activation times up", 32),
        ("down projection", 32),
        ("last norm", 1),
        ("head", 1),
    ]
    assert step.time_us == pytest.approx(6127, rel=0.1)  # as measured
    assert (step.bound, step.impl, step.fits) == ("hbm", "fa2", True)


def test_decode_reads_each_kv_head_once():
    step = decode("llama-3.1-8b", gpu="h100", context=4096)
    assert work(step, "attention").kv_bytes == 16_777_216  # 4,096 x 8 heads x 2 x 128 x 2 bytes


def test_prefill_runs_every_token_but_the_head_on_the_last():
    step = prefill("llama-3.1-8b", gpu="h100", context=4096)
    assert work(step, "activation times up").min_bytes == 352_321_536  # 3 x 4,096 x 14,336 x 2 bytes
    assert work(step, "head").m == 1
    matrices = 32 * 4096 * (6144 + 4096 + 3 * 14336)
    attention = 32 * 4 * 32 * 128 * 4096 * 4097 // 2
    assert step.flops == 2 * 4096 * matrices + attention + 2 * 128_256 * 4096
    assert step.bound == "tensor"


@pytest.mark.parametrize("name", tilecast.model_names())
def test_every_preset_answers_consistently(name):
    for gpu, engine in (("a100", None), ("h100", "vllm"), ("mi300x", "sglang")):
        for phase in (decode, prefill):
            step = phase(name, gpu=gpu, batch=2, context=9000, engine=engine)
            assert sum(op.time_us for op in step.operations) == pytest.approx(step.time_us)
            assert step.ideal_us < step.time_us
            assert step.low_us <= step.time_us <= step.high_us


def test_tensor_parallelism_splits_heads_and_adds_two_all_reduces_a_layer():
    step = decode("llama-3.1-70b", gpu="h100", tp=4, batch=16)
    assert (work(step, "attention").q_heads, work(step, "attention").kv_heads) == (16, 2)
    assert work(step, "down projection").k == 28672 // 4
    assert (operation(step, "all-reduce").count, work(step, "all-reduce").bytes) == (160, 16 * 8192 * 2)
    assert step.time_us < decode("llama-3.1-70b", gpu="h100", tp=2, batch=16).time_us


def test_a_pipeline_adds_only_its_sends():
    whole, staged = (decode("llama-3.1-70b", gpu="h100", pp=pp) for pp in (1, 4))
    send = operation(staged, "send to next stage")
    assert send.count == 3
    assert staged.time_us == pytest.approx(whole.time_us + send.time_us, rel=1e-3)


def test_experts_with_tp_alone_are_split_and_it_says_so():
    step = decode("mixtral-8x7b", gpu="h100", tp=4)
    assert (work(step, "routed experts").inter, work(step, "routed experts").touched) == (14336 // 4, 2)
    assert "each split 4 ways" in step.notes[0]


def test_a_larger_batch_touches_more_experts():
    touched = work(decode("dbrx", gpu="mi300x", tp=2, batch=4), "routed experts").touched
    assert touched == pytest.approx(16 * (1 - (1 - 4 / 16) ** 4))


def test_dp_attention_keeps_whole_heads_and_sends_tokens_to_their_experts():
    step = decode("deepseek-v3", gpu="h200", tp=8, ep=8, dp_attention=True, batch=64)
    attention, experts = work(step, "latent attention"), work(step, "routed experts")
    assert (attention.batch, attention.q_heads) == (8, 128)
    assert (experts.tokens, experts.inter, experts.ep) == (64, 2048, 8)
    assert (operation(step, "all-to-all").count, work(step, "all-to-all").bytes) == (2 * 58, 8 * 8 * 7168 * 2)


def test_mla_is_absorbed_in_decode_and_expanded_in_prefill():
    absorbed = work(decode("deepseek-v3", gpu="h200", tp=8, context=1000), "latent attention")
    assert (absorbed.kv_bytes, absorbed.flops) == (1000 * 1152, 1000 * 2 * 16 * 1088)
    expanded = work(prefill("deepseek-v3", gpu="h200", tp=8, context=1000), "attention")
    assert (expanded.kv_heads, expanded.head_dim, expanded.v_head_dim) == (16, 192, 128)


def test_sparse_and_compressed_attention_read_few_rows():
    sparse = decode("deepseek-v3.2", gpu="h200", tp=8, context=65536)
    assert (work(sparse, "sparse latent attention").kv_len, work(sparse, "indexer scores").kv_len) == (
        2048,
        65536,
    )
    assert operation(sparse, "sparse latent attention").estimate.evidence == "extrapolated"
    compressed = decode("deepseek-v4-flash", gpu="h200", tp=4, context=65536)
    assert work(compressed, "compressed attention, 4:1").kv_len == 128 + 512
    assert work(compressed, "compressed attention, 128:1").kv_len == 128 + 65536 // 128


def test_a_query_sees_only_its_own_chunk():
    assert work(decode("llama-4-scout", gpu="h100", context=8192 + 100), "chunked attention").kv_len == 100
    step = prefill("llama-4-scout", gpu="h100", context=2 * 8192 + 100)
    assert work(step, "chunked attention").sequences == ((2, 8192, 8192), (1, 100, 100))


def test_fp8_is_weight_only_without_fp8_tensor_cores():
    on_a100, on_h100 = (decode("qwen3-32b-fp8", gpu=gpu) for gpu in ("a100", "h100"))
    for step, dtype in ((on_a100, "bf16"), (on_h100, "fp8")):
        assert (work(step, "down projection").dtype, work(step, "down projection").weight_dtype) == (
            dtype,
            "fp8",
        )
        assert work(step, "head").weight_dtype == "bf16"
    assert "weight-only" in on_a100.notes[0]


def test_an_engine_adds_fixed_costs_by_name():
    step = decode("llama-3.1-8b", gpu="h100", batch=5, engine="vLLM-0.14")
    fixed = {op.name: op.count for op in step.operations if op.group == "engine"}
    assert fixed == {"vllm fixed cost a layer": 32, "vllm fixed cost a sequence": 5}


def test_evidence_is_the_weakest_among_the_large_operations():
    step = decode("llama-3.1-8b", gpu=tilecast.load_gpu("h100", {"hbm_bandwidth": "2x"}), context=512)
    assert step.evidence == "extrapolated"
    assert "gate and up projection" in step.weakest
    assert "last norm" not in step.weakest


@pytest.mark.parametrize(
    ("model", "layout", "message"),
    [
        ("qwen2.5-7b", {"tp": 8}, "choose from 1, 2, 4, 28$"),
        ("llama-3.1-8b", {"tp": 0}, "`tp` must be at least 1"),
        ("llama-3.1-8b", {"ep": 2}, "no experts"),
        ("llama-3.1-8b", {"pp": 33}, "32 layers"),
        ("mixtral-8x7b", {"ep": 16}, "8 experts"),
        ("mixtral-8x7b", {"tp": 4, "ep": 3}, "multiple of the other"),
        ("gpt2", {"batch": 2**30, "context": 2**30}, "`batch` times `context`"),
    ],
)
def test_an_impossible_layout_is_refused(model, layout, message):
    with pytest.raises(InputError, match=message):
        decode(model, gpu="h100", **layout)


def test_a_misspelt_keyword_is_not_ignored():
    with pytest.raises(TypeError, match="kv_type"):
        decode("gpt2", gpu="h100", kv_type="fp8")
