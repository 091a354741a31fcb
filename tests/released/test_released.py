"""Hold tilecast to what its releases offered: flags, output keys, Python names, and users' stored files.

At a release, `python tests/released/test_released.py` adds the current interface to interface.json.
"""

import csv
import inspect
import io
import json
import os
import re
import tomllib
import typing
from contextlib import chdir, redirect_stdout
from pathlib import Path

import pytest
import tomlkit

import tilecast
import tilecast.plots
from tilecast.cli.app import COMMANDS, run

HERE = Path(__file__).resolve().parent
STORED, RECORD = HERE / "stored", HERE / "interface.json"
SHAPE = "--q-heads 32 --kv-heads 8 --head-dim 128 --kv-len 4k"
CALLS = [
    f"attention {SHAPE} --batch 8",
    f"attention {SHAPE} --q-len 4k --causal --block-m 128 --block-n 64 --simulate",
    "gemm --m 8 --n 4096 --k 4096 --weight-dtype fp4",
    "occupancy --threads 128 --regs 200 --smem-bytes 64KiB",
    "decode mixtral-8x7b --tp 2 --engine vllm",
    "prefill llama-3.1-8b --set hbm_latency_us=2x",
    "memory llama-3.1-70b --context 128k",
    "generate llama-3.1-8b --mode serving --batch 8 --draft ngram --acceptance 0.6 --price 2 --users 20",
    "compare llama-3.1-8b --price 2 --max-tpot-ms 30",
    "gpus",
    "gpus h100",
    "models",
    "predict timings.csv",
    "validate --from run",
]


def output(line):
    with chdir(STORED), redirect_stdout(io.StringIO()) as out:
        assert run(line.split()) == 0, line
    return out.getvalue()


def keywords(function):
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is not parameter.VAR_KEYWORD:
            yield name
        elif options := typing.get_args(typing.get_type_hints(function).get(name)):
            yield from typing.get_type_hints(options[0])


def results():
    model = {"model": "llama-3.1-8b", "gpu": "h100"}
    estimate = tilecast.attention(gpu="h100", q_heads=32, head_dim=128, kv_len=4096)
    step = tilecast.decode(**model)
    return {
        "estimate": estimate,
        "traffic": estimate.traffic,
        "main": estimate.main,
        "launch": estimate.main.launch,
        "step": step,
        "operation": step.operations[0],
        "occupancy": tilecast.occupancy(gpu="h100", threads=128),
        "memory": tilecast.memory(**model),
        "generation": tilecast.generate(**model),
        "comparison": tilecast.compare("llama-3.1-8b", batch=8, tp=1),
    }


def interface():
    found = {f"flags of {name}": re.findall(r"--[a-z][a-z-]+", output(f"{name} --help")) for name in COMMANDS}
    for call in CALLS:
        found[f"CSV of {call}"] = next(csv.reader(io.StringIO(output(f"{call} --format csv"))))
        found[f"JSON of {call}"] = [key for row in json.loads(output(f"{call} --format json")) for key in row]
    for module in (tilecast, tilecast.plots):
        found[module.__name__] = module.__all__
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                found[f"keywords of {module.__name__}.{name}"] = list(keywords(function))
    for name, result in results().items():
        public = (attribute for attribute in dir(result) if not attribute.startswith("_"))
        found[f"attributes of {name}"] = [one for one in public if not callable(getattr(result, one))]
    return found | {"gpu names": tilecast.gpu_names(), "model names": tilecast.model_names()}


def test_every_released_name_is_still_there(monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 250)
    now, released = interface(), json.loads(RECORD.read_text())
    lost = {topic: set(names) - set(now.get(topic, ())) for topic, names in released.items()}
    assert {topic: names for topic, names in lost.items() if names} == {}


def answers(path):
    gpu = tilecast.load_gpu(path)
    return (
        tilecast.decode("llama-3.1-8b", gpu=gpu, batch=8, engine="vllm").time_us,
        tilecast.attention(gpu=gpu, q_heads=32, head_dim=128, q_len=1024, causal=True).time_us,
    )


@pytest.mark.parametrize("path", sorted(STORED.glob("*.toml")), ids=lambda path: path.name)
def test_a_stored_gpu_file_opens_and_each_of_its_kernel_tables_moves_an_answer(path, tmp_path):
    whole, profile = answers(path), tomllib.loads(path.read_text())
    assert min(whole) > 0
    for family in profile.get("kernels", {}):
        others = {name: table for name, table in profile["kernels"].items() if name != family}
        (tmp_path / path.name).write_text(tomlkit.dumps(profile | {"kernels": others}))
        assert answers(tmp_path / path.name) != whole, family


def record():
    """Of a result's attributes, only those that the docs name are public."""
    docs = " ".join(page.read_text() for page in (HERE.parents[1] / "docs").glob("*.md"))
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", docs))))
    released = json.loads(RECORD.read_text())
    for topic, names in interface().items():
        public = set(names) & documented if topic.startswith("attributes") else set(names)
        released[topic] = sorted(public.union(released.get(topic, ())))
    lines = (f" {json.dumps(topic)}: {json.dumps(names)}" for topic, names in released.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    os.environ["COLUMNS"] = "250"
    record()
