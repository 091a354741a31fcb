import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilecast
from tilecast import InputError
from tilecast.hw_profiles import load_engine
from tilecast.model.predict import predict
from tilecast.model.schedules.choice import KernelChoice

LLAMA = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}


def call(gpu="h100", **arguments):
    return tilecast.attention(gpu=gpu, **{**LLAMA, **arguments})


def main(gpu="h100", **arguments):
    return call(gpu, **arguments).main.launch


@pytest.mark.parametrize(
    ("gpu", "impl"), [("h100", "fa3"), ("b200", "fa4"), ("mi300x", "aiter"), ("mi210", "ck")]
)
def test_each_architecture_has_its_default(gpu, impl):
    assert call(gpu, kv_len=4096).impl == impl


def test_an_impl_that_the_gpu_lacks_names_those_that_it_has():
    with pytest.raises(InputError, match=r"fa3 does not run on mi300x; choose from .*aiter, ck, triton"):
        call("mi300x", kv_len=4096, impl="fa3")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"impl": "fa3", "head_dim": 512}, "up to 256, not 512"),
        ({"impl": "fa3", "block_m": 64}, "`block_m` needs `impl` triton"),
        ({"impl": "fa3", "dtype": "fp8", "gpu": "a100"}, "no decode kernel in `dtype` fp8"),
        ({"impl": "fa1", "window": 128}, "fa1 has no `window`"),
        ({"impl": "flashinfer", "phase": "backward"}, "no backward"),
    ],
)
def test_libraries_refuse_what_they_were_not_built_for(arguments, message):
    with pytest.raises(InputError, match=message):
        call(kv_len=4096, **arguments)


@pytest.mark.parametrize(
    "arguments", [{"head_dim": 512}, {"dtype": "fp32"}, {"block_n": 32}, {"gpu": "a100", "dtype": "fp8"}]
)
def test_with_no_impl_named_the_generic_kernel_takes_the_rest(arguments):
    assert call(kv_len=4096, **arguments).impl == "triton"


class TestFa3:
    def test_prefill_is_one_persistent_block_an_sm(self):
        timed = call(q_len=4096, causal=True).main
        assert (timed.blocks, timed.launch.threads, timed.occupancy.blocks_per_sm) == (132, 384, 1)
        assert timed.launch.smem_bytes == 160 * 1024  # 2 x (128 x 128 + 2 x 128 x 256)
        assert timed.launch.step_count == 32 * (32 * 33 / 2)  # heads x a triangle of 32 tiles

    def test_decode_steps_over_176_keys_but_128_of_a_paged_cache(self):
        assert main(kv_len=4096).step_count == 8 * 24
        assert main(kv_len=4096, page_size=16).step_count == 8 * 32

    def test_an_uneven_batch_splits_only_its_long_sequence(self):
        launch = main(kv_lens=[32768] + [512] * 7, page_size=16)
        # The quota is ceil(1.1 x (256 + 7 x 4) x 8 / 132) = 19 steps, so 256 steps make 14 splits.
        assert (launch.splits, launch.block_count) == (14, 8 * (14 + 7))

    def test_the_sequence_aware_policy_gains_about_a_fifth_at_512_keys(self):
        shape = {"q_heads": 64, "kv_heads": 1, "kv_len": 512, "cache": "warm"}
        before, after = (call(**shape, split_policy=policy).time_us for policy in ("fa3", "sequence-aware"))
        assert 1.1 < before / after < 1.35  # its authors measured 1.21

    def test_no_forced_count_beats_the_best_policy(self):
        best = call(kv_len=8192, split_policy="best").time_us
        assert all(call(kv_len=8192, splits=splits).time_us >= 0.999 * best for splits in range(1, 65))

    def test_the_ampere_path_splits_with_a_tile_of_its_own(self):
        assert main("a100", impl="fa3", engine="sglang", kv_len=256).threads == 128
        assert main("a100", impl="fa3", engine="sglang", kv_len=4096).threads == 256


def test_fa4_emulates_a_quarter_of_blackwells_exponentials():
    assert main("b200", q_len=4096).step.exps == 0.75 * 256 * 128


def test_fa1_moves_its_output_once_for_each_key_tile():
    shape = {"batch": 64, "q_heads": 16, "kv_heads": 16, "head_dim": 64, "q_len": 1024}
    old, new = (call("a100", impl=impl, **shape) for impl in ("fa1", "fa2"))
    # Four tiles of 256 keys: three times an fp32 O and its row sums, then the result.
    rows = 64 * 16 * 1024
    assert old.traffic.hbm_write_bytes == pytest.approx(3 * rows * 65 * 4 + rows * 64 * 2)
    assert old.time_us > 1.2 * new.time_us


def test_flashinfer_cuts_an_uneven_batch_into_chunks_of_one_length():
    launch = main("a100", impl="flashinfer", kv_lens=[65536, 512, 512])
    # 216 slots hold 27 chunks of 8 heads: one for each short sequence, and 25 for the long one.
    assert (launch.splits, launch.block_count) == (25, 216)


class TestAmd:
    def test_decode_has_a_block_for_each_256_keys(self):
        launch = main("mi300x", batch=4, kv_len=1025)
        assert (launch.splits, launch.block_count) == (5, 4 * 8 * 5)

    def test_causal_assembly_blocks_pair_a_long_tile_with_a_short_one(self):
        launch = main("mi300x", q_len=1024, causal=True)
        # Tiles of 256 rows take 8, 16, 24 and 32 steps of 32 keys.
        assert (launch.block_count, launch.blocks[0].first_steps) == (32 * 2, 40)

    def test_aiter_leaves_other_head_dims_and_cached_prefixes_to_ck(self):
        assert main("mi300x", q_len=1024, head_dim=96).family == "ck"
        assert main("mi300x", q_len=1024, kv_len=4096, causal=True).family == "ck"


class TestMla:
    def test_the_cached_row_is_read_once_for_all_heads(self):
        estimate = tilecast.mla(gpu="h100", batch=132, q_heads=16, kv_len=8192)
        assert estimate.flops == 2 * 132 * 16 * 8192 * (576 + 512)
        assert estimate.traffic.hbm_read_bytes == pytest.approx(132 * 8192 * 1152, rel=0.02)

    @pytest.mark.parametrize("gpu", tilecast.gpu_names())
    def test_every_gpu_has_a_kernel(self, gpu):
        estimate = tilecast.mla(gpu=gpu, q_heads=128, kv_lens=[300, 20000])
        assert estimate.ideal_us < estimate.time_us < math.inf


class TestEngines:
    @pytest.mark.parametrize(
        ("gpu", "engine", "q_len", "impl"),
        [
            ("a100", "vllm", 1, "fa2"),
            ("a100", "SGLang-0.5.10", 1, "flashinfer"),
            ("h100", "vllm", 1, "fa3"),
            ("mi300x", "vllm", 1, "aiter"),
            ("mi300x", "vllm", 1024, "triton"),
        ],
    )
    def test_each_picks_its_backend(self, gpu, engine, q_len, impl):
        assert call(gpu, engine=engine, q_len=q_len, kv_len=1024).impl == impl

    def test_the_whole_call_writes_the_cache(self):
        launches = {timed.launch.kernel: timed for timed in call(engine="sglang", kv_len=4096).launches}
        assert list(launches) == ["KV write", "tile scheduler", "split-KV forward", "combine"]
        assert launches["KV write"].traffic.l2_bytes == 2 * 8 * 256 * 2  # one token, read and written

    def test_a_model_step_pays_no_graph_replay_for_each_call(self):
        alone = call(engine="vllm", kv_len=4096)
        in_graph = predict(
            alone.workload, alone.gpu, KernelChoice(engine=load_engine("vllm"), in_model_graph=True)
        )
        assert in_graph.launches == alone.launches
        assert in_graph.time_us == pytest.approx(alone.time_us - alone.host_us) and alone.host_us > 1

    @pytest.mark.parametrize(("batch", "kv_heads", "copies"), [(4, 8, 3), (1, 8, 1), (4, 1, 1), (4, 32, 0)])
    def test_fa2_copies_to_regroup_query_heads(self, batch, kv_heads, copies):
        launches = call("a100", engine="vllm", kv_len=4096, batch=batch, kv_heads=kv_heads).launches
        assert [timed.launch.kernel for timed in launches].count("head regrouping") == copies

    def test_fa2_never_splits_a_decode_that_it_has_not_regrouped(self):
        assert main("a100", engine="vllm", kv_len=65536, q_heads=2, kv_heads=2).splits == 1
        assert main("a100", engine="vllm", kv_len=65536, q_heads=4, kv_heads=2).splits > 1

    def test_vllms_graphs_allow_32_splits_however_short_the_keys(self):
        one_head = {"q_heads": 8, "kv_heads": 1}
        assert main(engine="vllm", kv_len=131072, **one_head).splits == 32
        assert main(engine="vllm", kv_len=512, **one_head).splits == 4
        assert main(engine="sglang", kv_len=512, **one_head).splits == 1

    def test_an_fp8_cache_makes_hoppers_kernel_fp8(self):
        assert main(engine="sglang", kv_len=4096, kv_dtype="fp8").dtype == "fp8"
        assert main(kv_len=4096, kv_dtype="fp8").dtype == "bf16"

    def test_they_run_no_backward_pass(self):
        with pytest.raises(InputError, match="no backward"):
            call(engine="vllm", phase="backward", kv_len=1024)


KERNELS = [
    *[("h100", impl) for impl in ("fa1", "fa3", "fa4", "flashinfer", "triton")],
    *[("l40s", impl) for impl in ("fa1", "fa3", "flashinfer", "triton")],
    *[("mi300x", impl) for impl in ("aiter", "ck", "triton")],
    *[(gpu, None) for gpu in ("a100", "b200", "rx-7900-xtx")],
]
LENGTHS = st.sampled_from([1, 2, 7, 129, 1000, 4096, 70000, 2**24])


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    kernel=st.sampled_from(KERNELS),
    kv_lens=st.lists(LENGTHS, min_size=1, max_size=3),
    q_len=LENGTHS,
    heads=st.sampled_from([(1, 1), (32, 8), (71, 1), (12, 12)]),
    dims=st.sampled_from([(8, 8), (64, 64), (80, 80), (128, 128), (192, 128), (256, 256)]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "causal": st.just(True),
            "window": st.sampled_from([1, 1024]),
            "phase": st.just("backward"),
            "dtype": st.just("fp8"),
            "kv_dtype": st.just("fp8"),
            "page_size": st.sampled_from([1, 256]),
            "engine": st.sampled_from(["vllm", "sglang"]),
            "splits": st.sampled_from([1, 5]),
        },
    ),
)
def test_every_call_is_refused_or_respects_the_hardware(kernel, kv_lens, q_len, heads, dims, options):
    shape = dict(zip(("q_heads", "kv_heads", "head_dim", "v_head_dim"), heads + dims, strict=True))
    try:
        estimate = call(
            kernel[0], impl=kernel[1], kv_lens=kv_lens, q_len=min(q_len, *kv_lens), **shape, **options
        )
    except InputError as refusal:
        assert refusal.inputs, "a refusal names the argument to change"
        return
    work = estimate.workload
    assert estimate.ideal_us <= estimate.time_us < math.inf
    assert estimate.traffic.hbm_read_bytes >= 0.999 * (work.q_bytes + work.kv_bytes)
