import csv
import gzip
import io
import json
import pickle

import pytest

import tilecast
from tilecast import InputError
from tilecast.cli.app import run
from tilecast.model.workloads import Sequences
from tilecast.tables.profiles.names import short_name

MM = "aten::mm", [4096, 1024], [1024, 2048]
Q, KV = [2, 1024, 16, 128], [2, 1024, 4, 128]


@pytest.fixture(scope="module")
def llama(samples):
    return tilecast.diagnose(samples / "llama.json.gz", on="mi300x,a100")


@pytest.fixture(scope="module")
def operations(samples):
    return tilecast.diagnose(samples / "operations.json.gz")


def found(diagnosis, op, shape):
    [one] = [one for one in diagnosis.findings if (one.measured.op, one.measured.work.shape) == (op, shape)]
    return one


def only_work(trace):
    [one] = tilecast.diagnose(trace.saved()).findings
    return one.measured.work


@pytest.mark.parametrize("name", ["llama", "operations", "compiled", "compiled-graph"])
def test_the_rows_add_up_to_the_trace(samples, name):
    path = samples / f"{name}.json.gz"
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    rows = tilecast.diagnose(path).rows
    on_the_gpu = sum(event["dur"] for event in events if event["cat"] != "cpu_op")
    assert sum(row["measured_time_us"] for row in rows) == pytest.approx(on_the_gpu)
    assert all(row["cause"] for row in rows)


def test_a_model_is_mostly_predicted_and_ranked_by_what_could_be_won(llama):
    rows = [row for row in llama.rows if row["gpu"] == "h200"]
    first = rows[0]
    assert (first["op"], first["shape"], first["calls"]) == ("aten::mm", "m8192 n14336 k4096 bf16", 4)
    # 4 calls x 2 x 8,192 x 14,336 x 4,096 FLOPs at 989.4 TFLOP/s.
    assert first["ideal_us"] == pytest.approx(3890, rel=1e-3)
    assert first["time_us"] == pytest.approx(first["measured_time_us"], rel=0.25)
    won = [max(0, row["measured_time_us"] - row["ideal_us"]) for row in rows if row["ideal_us"]]
    assert won == sorted(won, reverse=True)
    assert sum(row["measured_time_us"] for row in rows if row["time_us"]) > 0.9 * llama.measured_time_us


def test_other_gpus_get_the_same_rows_with_no_measurement(llama):
    by_gpu = {gpu: [row for row in llama.rows if row["gpu"] == gpu] for gpu in ("h200", "a100-sxm-80gb")}
    here, there = by_gpu.values()
    assert [row["shape"] for row in here] == [row["shape"] for row in there]
    assert {row["measured_time_us"] for row in there} == {None}
    assert there[0]["ideal_us"] == pytest.approx(here[0]["ideal_us"] * 989.4 / 311.9, rel=1e-3)
    assert any(row["impl"] == "aiter" for row in llama.rows)  # though the trace ran cuDNN


def test_it_behaves_like_other_results(llama):
    assert len(repr(llama)) < 100
    assert llama.to_dict() == llama.rows[0]
    assert "MI300X" in llama.explain()
    assert pickle.loads(pickle.dumps(llama)).rows == llama.rows


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("aten::addmm", "m4096 n8192 k4096 bf16"),
        ("aten::bmm", "64 x m2048 n128 k2048 fp32"),
        ("aten::addmv_", "m8192 n1 k4096 bf16"),
        ("aten::_scaled_mm", "m4096 n8192 k4096 fp8"),
        ("aten::_scaled_mm_v2", "m4096 n8192 k4096 fp8"),
        *[
            (f"aten::_{library}_attention_{way}", f"b4 h16/16 q2048 kv2048 d128 bf16{mask}")
            for library in ("flash", "cudnn")
            for way in ("forward", "backward")
            for mask in ("", " causal")
        ],
        ("fa3_fwd::fwd", "b4 h16/16 q2048 kv2048 d128 bf16 causal"),
        ("aten::native_layer_norm", "16384x4096 bf16"),
        ("aten::_softmax", "4x16x2048x2048 fp32"),
        ("aten::copy_", "16384x4096 bf16"),
        ("aten::copy_", "16384x4096 fp32/bf16 unvectorised"),
        ("aten::fill_", "16384x4096 bf16"),
        ("aten::gt", "16384x4096 bf16"),
        ("aten::sum", "16384x4096 fp32 over [0]"),
    ],
)
def test_each_kind_of_operation_is_read_as_the_work_that_it_did(operations, op, shape):
    """A misread argument would be out by a factor of two or more."""
    one = found(operations, op, shape)
    assert one.ideal_us < one.measured_time_us
    assert 0.6 < one.time_us / one.measured_time_us < 1.6


@pytest.mark.parametrize(
    ("op", "shape", "cause"),
    [
        (
            "aten::_efficient_attention_backward",
            "b4 h16/16 q2048 kv2048 d128 bf16 causal",
            "memory-efficient",
        ),
        (
            "aten::_cudnn_attention_forward",
            "b4 h16/16 q2048 kv2048 d128 bf16 masked",
            "without a mask tensor",
        ),
        ("aten::copy_", "4096x4096 bf16 DtoH", "at 1.54 GB/s; pinned"),
        ("aten::cudnn_convolution", "32x64x56x56, 64x64x3x3 bf16", "not modelled"),
        ("silu_kernel", "", "CUDA graph"),
    ],
)
def test_what_is_not_modelled_has_a_cause_and_no_time(operations, op, shape, cause):
    one = found(operations, op, shape)
    assert one.time_us is None
    assert cause in one.cause


def test_a_compiled_graph_is_listed_by_its_kernels(samples):
    rows = tilecast.diagnose(samples / "compiled-graph.json.gz").rows
    [gemms] = [row for row in rows if row["op"].startswith("nvjet")]
    assert (gemms["calls"], gemms["time_us"]) == (2, None)
    fused = [row for row in tilecast.diagnose(samples / "compiled.json.gz").rows if "triton_" in row["op"]]
    assert len(fused) == 3
    assert all(0 < row["ideal_us"] < row["measured_time_us"] for row in fused)


def test_idle_time_is_that_of_each_gpu_when_none_of_its_streams_runs(trace):
    for device, start, length in (
        (0, 0, 100),
        (0, 20, 30),
        (0, 90, 60),
        (0, 200, 10),
        (1, 500, 5),
        (1, 512, 5),
    ):
        trace.kernel(ts=start, dur=length, device=device)
    diagnosis = tilecast.diagnose(trace.saved())
    # The first GPU waits from 150 to 200, and the second from 505 to 512.
    assert (diagnosis.measured_time_us, diagnosis.busy_us, diagnosis.idle_us) == (210, 170, 57)
    assert "The 2 GPUs were also idle for 57.0 µs" in diagnosis.explain()


def test_attention_owns_its_nested_helpers_but_not_a_copy(trace):
    flash = trace.op("flash_attn::_flash_attn_forward", Q, KV, KV, "0.", "0.1", "True", "255", ts=0, dur=50)
    trace.kernel(flash, dur=80)
    trace.kernel(trace.op("aten::fill_", [64], "0", ts=5), dur=2)
    trace.kernel(trace.op("aten::copy_", Q, Q, ts=8), dur=7)
    trace.kernel(trace.op("aten::fill_", [64], "0", ts=60), dur=3)
    rows = tilecast.diagnose(trace.saved()).rows
    assert [(row["op"], row["calls"], row["measured_time_us"]) for row in rows] == [
        ("flash_attn::_flash_attn_forward", 1, 82),
        ("aten::copy_", 1, 7),
        ("aten::fill_", 1, 3),
    ]
    assert rows[0]["shape"] == "b2 h16/4 q1024 kv1024 d128 bf16 causal window 256"


def test_a_packed_backward_pass_keeps_its_tokens_and_its_longest_sequence(trace):
    q, kv, ends = [5000, 16, 128], [5000, 4, 128], [4]
    arguments = q, q, kv, kv, *[None] * 5, ends, ends, "3000", "3000", "0.", "0.1", "True", "-1"
    trace.kernel(trace.op("flash_attn::_flash_attn_varlen_backward", *arguments))
    work = only_work(trace)
    assert work.workload.sequences == (Sequences(1, 3000, 3000), Sequences(2, 1000, 1000))
    assert (work.workload.phase, work.workload.causal, work.stand_in) == ("backward", True, True)


@pytest.mark.parametrize(
    ("arguments", "dtype", "kernel", "shape"),
    [
        (("aten::linear", [4, 512, 1024], [2048, 1024]), "c10::Half", "gemm", "m2048 n2048 k1024 fp16"),
        (("aten::_grouped_mm", [8192, 64], [8, 64, 256]), "c10::BFloat16", "gemm", "8 x m1024 n256 k64 bf16"),
        (MM, "float", "sm90_xmma_gemm_f32f32_tf32f32_f32", "m4096 n2048 k1024 tf32"),
    ],
)
def test_other_gemms(trace, arguments, dtype, kernel, shape):
    trace.kernel(trace.op(*arguments, dtype=dtype), kernel)
    assert only_work(trace).shape == shape


def test_an_unaligned_gemm_says_what_padding_would_win(trace):
    kernel = "void cutlass::Kernel2<cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_tn_align1>(Params)"
    trace.kernel(trace.op("aten::mm", [8192, 1024], [1024, 50257]), kernel, 9550)
    [row] = tilecast.diagnose(trace.saved()).rows
    assert row["time_us"] is None
    assert row["headroom_us"] > 8000
    assert "multiples of 8 it would take" in row["cause"]


def test_an_optimisers_lists_take_their_type_from_the_kernel(trace):
    tensors = [[1024, 4096], [4096]]
    kernel = "void multi_tensor_apply_kernel<TensorListScalarListMetadata<float, 3>, Op<c10::BFloat16, 3>>()"
    trace.kernel(trace.op("aten::_foreach_addcdiv_", tensors, tensors, tensors, dtype="TensorList"), kernel)
    work = only_work(trace).workload
    assert (work.read_bytes, work.write_bytes) == (3 * 2 * 1025 * 4096, 2 * 1025 * 4096)


@pytest.mark.parametrize("arguments", [([0, 8], [8, 8]), ([8],), ("1", "2"), ([2**40, 2**40], [2**40, 8])])
def test_arguments_that_make_no_sense_leave_a_row_unpredicted(trace, arguments):
    trace.kernel(trace.op("aten::mm", *arguments))
    [row] = tilecast.diagnose(trace.saved()).rows
    assert (row["measured_time_us"], row["time_us"]) == (100, None)


@pytest.mark.parametrize("name", ["AMD Instinct MI300X VF", ""])
def test_a_rocm_trace_is_matched_by_its_name_or_its_figures(trace, name):
    trace.kernel(trace.op(*MM), "Cijk_Alik_Bljk_BBS_BH", device=2)
    device = {"id": 0, "name": name, "numSms": 304, "totalGlobalMem": 206141652992}
    diagnosis = tilecast.diagnose(trace.saved([device]))
    assert (diagnosis.rows[0]["gpu"], diagnosis.rows[0]["impl"]) == ("mi300x", "hipblaslt")
    assert bool(diagnosis.notes) == (not name)


def test_an_unknown_gpu_is_still_ranked_and_can_be_named(trace):
    trace.kernel(trace.op(*MM))
    path = trace.saved([{"id": 0, "name": "Tesla T4", "numSms": 40, "totalGlobalMem": 2**34}])
    unknown = tilecast.diagnose(path, on=["h100"])
    assert "'Tesla T4', is not known" in unknown.warnings[0]
    assert [bool(row["time_us"]) for row in unknown.rows] == [False, True]
    assert "H100 SXM" in unknown.explain()
    assert tilecast.diagnose(path, gpu="l40s").rows[0]["time_us"]


def test_without_shapes_it_ranks_by_time_and_says_how_to_record_them(trace):
    for name, length in ("aten::add", 5), ("aten::mm", 30), ("aten::add", 6):
        trace.kernel(trace.op(name), dur=length)
    diagnosis = tilecast.diagnose(trace.saved())
    assert [(row["op"], row["calls"]) for row in diagnosis.rows] == [("aten::mm", 1), ("aten::add", 2)]
    assert "record_shapes=True" in diagnosis.warnings[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:5000], "cannot be unzipped"),
        (lambda data: gzip.decompress(data)[:50_000], "cut short"),
        (lambda data: gzip.decompress(data).replace(b'"dur": ', b'"dur": x', 1), "is not valid"),
        (lambda _: b"", "not a torch.profiler trace"),
        (lambda _: b"gpu,time_us\nh100,5\n", "not a torch.profiler trace"),
        (lambda _: b'{"model_type": "llama"}', "no GPU kernels"),
        (lambda _: b'{"traceEvents": [1]}', "not as torch.profiler writes them"),
        (
            lambda _: b'{"traceEvents": [{"cat": "kernel", "name": "k", "ts": 0, "dur": -1}]}',
            "no valid durations",
        ),
    ],
)
def test_a_damaged_or_foreign_file_gets_one_line(samples, tmp_path, capsys, damage, message):
    path = tmp_path / "trace.json"
    path.write_bytes(damage((samples / "llama.json.gz").read_bytes()))
    assert run(["diagnose", str(path)]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert str(path) in err
    with pytest.raises(InputError):
        tilecast.diagnose(path)


def test_the_command_fits_the_terminal_and_writes_every_row(samples, capsys, llama):
    words = ["diagnose", str(samples / "llama.json.gz"), "--on", "mi300x", "--on", "a100"]
    assert run(words) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 60
    assert max(map(len, lines)) <= 100
    assert run([*words, "--format", "json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) == llama.rows
    assert "idle for 35.5 ms" in err
    assert run([*words, "--format", "csv", "--sort", "-calls", "--top", "1"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [int(row["calls"]) for row in rows] == [max(row["calls"] for row in llama.rows)] * 3


def test_a_kernels_name_stays_text(trace, capsys):
    trace.kernel(name="=1+1 [bold]\x1b[2J")
    assert run(["diagnose", str(trace.saved())]) == 0
    assert "=1+1 [bold] [2J" in capsys.readouterr().out
    assert run(["diagnose", str(trace.saved()), "--format", "csv"]) == 0
    [row] = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert row["op"][:2] == row["kernel"][:2] == "'="


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (
            "void at::native::elementwise_kernel<128, 4, BinaryFunctor<c10::BFloat16, MulFunctor<float>>>()",
            "MulFunctor",
        ),
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128>>(Params)", "flash_fwd_kernel"),
        ("void saxpy(int, My_params*)", "saxpy"),
        ("nvjet_sm90_tst_256x128", "nvjet_sm90_tst_256x128"),
    ],
)
def test_a_signature_is_cut_to_what_it_does(kernel, name):
    assert short_name(kernel) == name
