"""Python as a notebook uses it: loose values in; short reprs, rows, text and pickles out."""

import inspect
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tilecast
from tilecast.cli.app import run
from tilecast.readable import duration

SHAPE = {"gpu": "h100", "q_heads": 32, "head_dim": 128}
MODEL = {"model": "llama-3.2-1b", "gpu": "h100"}
QUESTIONS = {
    "attention": SHAPE | {"kv_lens": "31x512,1x64k"},
    "gemm": {"gpu": "mi300x", "m": 8, "n": "4k", "k": "4k"},
    "occupancy": {"gpu": "h100", "threads": 128, "regs": 200},
    "decode": MODEL | {"engine": "vllm"},
    "prefill": MODEL | {"context": "1k"},
    "memory": MODEL | {"batch": 8},
    "generate": MODEL | {"draft": 0.1, "acceptance": 0.7, "price": 2.5},
    "compare": {"model": "llama-3.2-1b", "tp": 1, "batch": 8, "price": 2.5},
}


def ask(name):
    return getattr(tilecast, name)(**QUESTIONS[name])


def printed(capsys, name, *more):
    flags = [str(value) if key == "model" else f"--{key}={value}" for key, value in QUESTIONS[name].items()]
    assert run([name, *flags, *more]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_result_has_its_commands_row_and_working(name, capsys):
    result = ask(name)
    row = json.loads(printed(capsys, name, "--format=json"))[0]
    assert result.to_dict() == {
        key: value for key, value in row.items() if not isinstance(value, dict | list)
    }
    assert result.explain() == printed(capsys, name, "--explain")


def test_a_part_of_a_result_has_a_row_and_a_working_too():
    run = ask("generate")
    estimate = run.decode.operations[0].estimate
    for part, key in (
        (run.decode, "time_us"),
        (run.memory, "fits"),
        (estimate, "time_us"),
        (estimate.main.occupancy, "occupancy"),
    ):
        assert part.to_dict()[key] == getattr(part, key)
        assert "H100 SXM" in part.explain() and "Doubling" not in part.explain()


def test_every_kind_of_estimate_explains_itself():
    step = tilecast.decode("deepseek-v2-lite", gpu="h100", tp=2, engine="vllm")
    for estimate in (
        tilecast.mla(gpu="h100", q_heads=16, kv_len="4k"),
        tilecast.experts(gpu="h100", tokens=64, hidden=2048, inter=768, experts=128, topk=8),
        tilecast.collective(gpu="h100", op="AllReduce", gpus=8, bytes="1MiB"),
        *{type(op.estimate.workload): op.estimate for op in step.operations}.values(),
    ):
        assert f"takes {duration(estimate.time_us)}" in estimate.explain()
        assert estimate.to_dict()["time_us"] == estimate.time_us


def test_a_cached_answer_keeps_each_question_apart():
    first, second = (tilecast.occupancy(gpu="h100", threads=128, **more) for more in ({}, {"regs": 0}))
    assert first == second and "regs" not in repr(first).partition(" for ")[2]


def test_reprs_are_short():
    estimate, step, run, comparison = map(ask, ("attention", "decode", "generate", "compare"))
    for shown in (
        *map(ask, QUESTIONS),
        estimate.gpu,
        comparison.model,
        step.operations[0],
        comparison.choices[0],
    ):
        assert len(repr(shown)) < 400, type(shown)
    for held in (
        step.deployment,
        step.deployment.engine,
        run.speculation,
        run.requests,
        estimate.workload,
        estimate.main,
    ):
        assert len(repr(held)) < 600, type(held)
    assert "time_us=" in repr(estimate) and "H100 SXM" in str(estimate.gpu)


@pytest.mark.parametrize(
    "loose",
    [
        {"kv_len": "4k", "causal": "False", "dtype": "BFloat16", "impl": "auto"},
        {"kv_len": 4096.0, "causal": 0, "batch": None},
        {"kv_len": np.int32(4096), "causal": np.False_, "batch": np.float32(1), "dtype": np.str_("bf16")},
        {"kv_lens": np.array([4096.0])},
        {"kv_lens": (length for length in ["4k"])},
    ],
)
def test_values_are_taken_as_the_command_line_takes_them(loose):
    estimate = tilecast.attention(**SHAPE, q_len=64, **loose)
    assert estimate == tilecast.attention(**SHAPE, q_len=64, kv_len=4096)
    json.dumps(estimate.to_dict())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv_len", 1.5),
        ("kv_len", True),
        ("kv_len", [1, 2]),
        ("causal", "maybe"),
        ("q_heads", None),
        ("gpu", 3),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(tilecast.InputError, match=name):
        tilecast.attention(**SHAPE | {"kv_len": 8, name: value})


def test_a_wrong_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="contxt"):
        tilecast.decode(**MODEL, contxt=None)


def test_help_lists_every_keyword_with_its_default():
    assert inspect.signature(tilecast.compare).parameters["mode"].default == "serving"
    assert "tp: Tensor-parallel GPUs. By default 1." in tilecast.decode.__doc__
    assert set(tilecast.__all__) <= set(dir(tilecast))


def test_a_sweep_takes_lists_ranges_arrays_and_texts():
    rows = tilecast.sweep(
        tilecast.gemm, m=range(1, 3), n=np.array([64, 128]), k="1k..2k:x2", gpu=["a100", "h100"]
    )
    assert len(rows) == 16
    assert rows[-2] == tilecast.gemm(gpu="a100", m=2, n=128, k=2048).to_dict()


def test_a_sweep_of_batches_gpus_and_figures():
    def column(key, call=tilecast.attention, **inputs):
        return [row[key] for row in tilecast.sweep(call, **inputs)]

    assert column("batch", **SHAPE, kv_lens=[16, 32, 64]) == [3]
    assert column("batch", **SHAPE, kv_lens=["4x16", [32, 64]]) == [4, 2]
    assert column("sms", **SHAPE, kv_len=8, sms=np.array([64, 100])) == [64, 100]
    assert column("set", **SHAPE, kv_len=8, set={"clock": ["1x", "2x"]}) == ["clock=1x", "clock=2x"]
    assert column("time_us", **SHAPE, q_len=512, block_n=4096) == [None]
    assert column(
        "gpu", tilecast.memory, model=tilecast.load_model("gpt2"), gpu=tilecast.load_gpu("a100")
    ) == ["a100-sxm-80gb"]
    assert column("rank", tilecast.compare, model="gpt2", tp=1, batch=[1, 2]) == [1, 2, 3, 1, 2, 3]


def test_results_and_errors_pickle_across_processes():
    with pytest.raises(tilecast.CannotLaunchError) as refusal:
        tilecast.attention(**SHAPE, q_len=512, block_n=4096)
    results = [*map(ask, QUESTIONS), tilecast.load_gpu("h100"), tilecast.load_model("llama-3.2-1b")]
    hashes = {result: result for result in results}  # which also fills any cached hash
    code = (
        "import pickle, sys, tilecast\n"
        "*results, gpu, model, error = pickle.load(sys.stdin.buffer)\n"
        "assert {gpu, model} == {tilecast.load_gpu('h100'), tilecast.load_model('llama-3.2-1b')}\n"
        "assert all(result in {result.asked_again()} for result in results[:-1])\n"
        "pickle.dump([[result.to_dict() for result in results], error], sys.stdout.buffer)"
    )
    sent, environment = pickle.dumps([*hashes, refusal.value]), os.environ | {"PYTHONHASHSEED": "1"}
    ran = subprocess.run(
        [sys.executable, "-c", code], input=sent, stdout=subprocess.PIPE, check=True, env=environment
    )
    rows, error = pickle.loads(ran.stdout)
    assert rows == [result.to_dict() for result in results[:-2]]
    assert (str(error), error.occupancy) == (str(refusal.value), refusal.value.occupancy)


def test_a_headlines_name_for_a_gpu_loads_it():
    gpus = [*map(tilecast.load_gpu, tilecast.gpu_names())]
    assert [tilecast.load_gpu(gpu.label) for gpu in gpus] == gpus
