"""Measuring on ROCm, with a stand-in for torch: we have no AMD GPU."""

import csv
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tilecast.cli.app import run
from tilecast.hw_profiles import load_gpu
from tilecast.validate.measure import card as card_module
from tilecast.validate.measure import library, rocm
from tilecast.validate.measure.stopwatch import Timing, torch_dtype
from tilecast.validate.measure.trials import decode, gemm

HEADER = "impl,batch,q_heads,kv_heads,head_dim,q_len,kv_len,causal,window\n"


@pytest.fixture
def torch(monkeypatch, tmp_path):
    """A ROCm build on an MI300X, whose kernels take a fifth longer than the model says."""
    properties = SimpleNamespace(
        name="AMD Instinct MI300X",
        gcnArchName="gfx942:sramecc+:xnack-",
        multi_processor_count=304,
        total_memory=196592 * 2**20,
    )
    flash = SimpleNamespace(name="AOTriton")
    fake = SimpleNamespace(
        __version__="2.9.0+rocm6.4",
        version=SimpleNamespace(hip="6.4.43482", cuda=None),
        backends=SimpleNamespace(cuda=SimpleNamespace(preferred_rocm_fa_library=lambda: flash)),
        cuda=SimpleNamespace(
            is_available=lambda: True,
            current_device=lambda: 0,
            get_device_properties=lambda _: properties,
            mem_get_info=lambda: (2**37, 2**37),
        ),
        float32="float32",
        float8_e4m3fnuz="float8_e4m3fnuz",
        empty=lambda count, **_: SimpleNamespace(nbytes=4 * count),
        properties=properties,
        flash=flash,
    )
    truth = load_gpu("mi300x")
    monkeypatch.setitem(sys.modules, "torch", fake)
    monkeypatch.setattr(card_module, "find_spec", lambda name: True)
    monkeypatch.setattr(card_module.Card, "time", lambda _, one: Timing(1.2 * one.predicted_us(truth), 0.3))
    monkeypatch.setattr("tilecast.validate.measure.run.LIBRARY_SHAPES", 1)
    monkeypatch.setattr("tilecast.cli.commands.calibrate.LIBRARY_SHAPES", 2)
    monkeypatch.chdir(tmp_path)
    return fake


def rows_of(*paths):
    return [row for path in paths for row in csv.DictReader(Path(path).read_text().splitlines())]


def test_an_amd_card_is_known_by_its_gfx_name(torch):
    card = card_module.Card()
    assert (card.architecture, card.nearest_profile().name, card.has_kernels) == ("cdna3", "mi300x", False)
    assert card.versions.startswith("AMD Instinct MI300X; torch 2.9.0+rocm6.4; ROCm 6.4.43482; ")
    assert card.stopwatch._evictor.nbytes >= 2 * load_gpu("mi300x").llc_capacity
    assert torch_dtype("fp8") == "float8_e4m3fnuz"

    assert card.rated_figures() == {"sms": 304, "hbm_capacity": load_gpu("mi300x").hbm_capacity}

    torch.properties.gcnArchName = "gfx906"
    with pytest.raises(card_module.NoGpuError, match="gfx906, not one of gfx90a"):
        card_module.Card()


@pytest.mark.parametrize(("backend", "impl", "splits"), [("AOTriton", "triton", "1"), ("Ck", "ck", None)])
def test_rows_name_the_kernel_that_torch_runs(torch, capsys, backend, impl, splits):
    torch.flash.name = backend
    assert run(["validate", "-o", "first"]) == 0
    assert rocm.LIMITS in capsys.readouterr().err
    assert sorted(path.name for path in Path("first").iterdir()) == ["attention.csv", "gemm.csv"]
    rows = rows_of("first/attention.csv", "first/gemm.csv")
    assert {row["impl"] for row in rows} == {impl, "unfused", "hipblaslt"}
    assert {row.get("splits") for row in rows if row["impl"] == impl} == {splits}

    for table in ("attention", "gemm"):
        assert run(f"validate --shapes first/{table}.csv -o {table}".split()) == 0
        assert rows_of(f"{table}/{table}.csv") == rows_of(f"first/{table}.csv")


def test_the_calls_are_those_made_on_cuda(monkeypatch):
    monkeypatch.setattr(library, "fa2", lambda *_: "flash")
    monkeypatch.setattr(library, "cublas", lambda *_: "linear")
    wanted = [decode("fa2", 1, (8, 2, 128), 512), gemm("cublas", 8, (64, 64)), gemm("flat", 8, (64, 64))]
    attention, product = rocm.translated(wanted, {"fa2": "triton", "cublas": "hipblaslt"})
    assert (attention.bind("q", "k", "v")(), product.bind("x", "weight")()) == ("flash", "linear")


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("ck,1,8,2,128,1,512,0,0", "cannot run ck; choose from triton, unfused, hipblaslt"),
        ("triton,1,8,2,128,512,512,1,128", "window"),
        ("triton,1,8,2,128,64,512,1,0", "fewer queries than keys"),
    ],
)
def test_a_row_that_would_run_as_something_else_is_refused(torch, capsys, row, complaint):
    Path("shapes.csv").write_text(HEADER + row)
    assert run(["validate", "--shapes", "shapes.csv"]) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["sweep", "counters", "claims", "power", "all"])
def test_what_needs_nvidias_tools_is_refused(torch, capsys, flag):
    assert run(f"validate --{flag}".split()) == 2
    assert "need an NVIDIA GPU" in capsys.readouterr().err


def test_calibrate_fits_the_timings_alone(torch, capsys):
    assert run(["calibrate", "-o", "mine.toml"]) == 0
    assert "The microbenchmarks need an NVIDIA GPU" in capsys.readouterr().err
    trial = gemm("cublas", 8, (8192, 8192))
    assert trial.predicted_us(load_gpu("mine.toml")) > 1.1 * trial.predicted_us(load_gpu("mi300x"))
