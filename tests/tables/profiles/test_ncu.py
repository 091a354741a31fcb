import csv
import gzip

import pytest

from tilecast import InputError
from tilecast.tables.profiles.ncu import COLLECTING, read_ncu
from tilecast.tables.profiles.trace import opened

SQUARE = 2 * 4096**3  # the FLOPs of the samples' large GEMMs


def read(path):
    with opened(path) as stream:
        return read_ncu(stream)


def text_of(samples, name):
    return gzip.decompress((samples / f"{name}.csv.gz").read_bytes()).decode()


def test_the_line_that_we_print_collects_everything(samples):
    """The sample is what that line wrote, after ncu's log and a line of the program's own."""
    kernels, gpu, notes = read(samples / "ncu-details.csv.gz")
    assert (gpu.name, notes, len(kernels)) == ("h200", [], 9)
    assert kernels[0][2:] == (
        pytest.approx(175.84),
        SQUARE,
        "bf16",
        {"HBM": 114_480_128, "L2": 1_001_755_360},
    )
    assert (kernels[2].flops, kernels[2].dtype) == (SQUARE, "fp16")
    assert (kernels[6].flops, kernels[6].dtype) == (pytest.approx(SQUARE / 4, rel=1e-3), "")
    # fp8's work is in two counters, of which one is a part of the other.
    assert (kernels[7].flops, kernels[7].dtype) == (pytest.approx(SQUARE, rel=0.01), "fp8")
    assert COLLECTING in (samples.parents[3] / "docs" / "profiles.md").read_text("utf-8")


def test_the_raw_page_gives_the_same_as_the_details_page(samples):
    raw, details = (read(samples / f"ncu-{page}.csv.gz").kernels for page in ("raw", "details"))
    assert [one.name for one in raw] == [one.name for one in details]
    assert (raw[3].flops, raw[3].time_us) == (details[3].flops, pytest.approx(173.792))


def test_the_roofline_set_gives_rates_in_scaled_units(samples):
    gemm, silu, *_ = read(samples / "ncu-set-raw.csv.gz").kernels
    # 0.637899 Tbyte/s for 174.688 us.
    assert (gemm.flops, gemm.moved["HBM"]) == (SQUARE, pytest.approx(111.43e6, rel=1e-4))
    # Counted directly, it does an add and ten fused multiply-adds for each value.
    assert silu.flops == pytest.approx(21 * 4096**2, rel=1e-3)


def test_a_page_with_no_device_name_is_matched_by_its_bandwidth(samples):
    kernels, gpu, (guess, warning) = read(samples / "ncu-llama-details.csv.gz")
    assert (gpu.name, kernels[0].moved["HBM"]) == ("h200", pytest.approx(5120))  # 5.12 Kbyte
    assert "taken to be H200" in guess
    assert warning.endswith(f"no CUDA-core FLOPs; collect them with {COLLECTING}")


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_a_spreadsheets_copy_of_a_wide_raw_page_reads_the_same(samples, tmp_path, delimiter):
    rows = [row for row in csv.reader(text_of(samples, "ncu-raw").splitlines()) if len(row) > 10]
    path = tmp_path / "profile.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(["x" * 50] * 3000 + row[::-1] for row in rows)
    assert read(path) == read(samples / "ncu-raw.csv.gz")


def test_older_units_and_another_locale(samples, tmp_path):
    path = tmp_path / "profile.csv"
    path.write_text(
        "ID;Kernel Name;Metric Name;Metric Unit;Metric Value\n"
        "0;k;Duration;msecond;1,50\n0;k;Memory Throughput;%;12,00\n"
        "0;k;Memory Throughput;Gbyte/second;200,00\n"
        "0;k;sm__ops_path_tensor_src_fp16_dst_fp32.sum;;1.234.567\n"
    )
    [kernel] = read(path).kernels
    assert (kernel.time_us, kernel.moved["HBM"], kernel.flops) == pytest.approx((1500, 3e8, 1_234_567))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "ncu-set-details",
            str,
            "no DRAM bytes, tensor-core FLOPs or CUDA-core FLOPs; collect them with ncu",
        ),
        ("ncu-details", lambda text: text.replace("dram__", "x"), "no DRAM bytes; collect them with ncu"),
        (
            "ncu-details",
            lambda text: text.replace('"ns"', '"weeks"'),
            "line 6, gpu__time_duration.sum: its unit",
        ),
        ("ncu-details", lambda text: text[:-2], "never closed"),
        ("ncu-raw", lambda text: text[: text.rindex('","', 0, -500) + 1], "cut short"),
        ("ncu-raw", lambda text: text.partition('"ID"')[0], "neither a torch.profiler trace nor"),
    ],
)
def test_what_cannot_be_used_is_named(samples, tmp_path, name, change, message):
    path = tmp_path / "profile.csv"
    path.write_text(change(text_of(samples, name)))
    with pytest.raises(InputError, match=message):
        read(path)
