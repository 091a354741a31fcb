import pytest

from tilecast import InputError, gpu_names, load_gpu
from tilecast.hw_profiles.figures import figures
from tilecast.hw_profiles.units import BANDWIDTH, CAPACITY

DATASHEET = """
architecture = "Ada"
sms = 58
clock = "2040 MHz"
tensor_rate = "121 TFLOPS"
hbm_capacity = "24 GB"
hbm_bandwidth = "300 GB/s"
"""


@pytest.fixture
def profile(tmp_path):
    def load(text, encoding="utf-8"):
        path = tmp_path / "mine.toml"
        path.write_text(text, encoding)
        return load_gpu(path)

    return load


@pytest.mark.parametrize(
    ("name", "bf16_tflops", "fp32_tflops"),
    [
        ("a100-sxm-80gb", 312, 19.5),
        ("a100-sxm-40gb", 312, 19.5),
        ("a100-pcie-80gb", 312, 19.5),
        ("h100-sxm", 989.4, 66.9),
        ("h100-pcie", 756, 51.2),
        ("h200", 989.4, 66.9),
        ("b200", 2250, 74.4),
        ("l40s", 366, 91.6),
        ("rtx-4090", 165.2, 82.6),
        ("rtx-3090", 71.2, 35.6),
        ("mi300x", 1307.4, 163.4),
        ("mi325x", 1307.4, 163.4),
        ("mi210", 181, 45.3),
        ("rx-7900-xtx", 122.9, 61.4),
    ],
)
def test_per_sm_figures_multiply_out_to_the_datasheet(name, bf16_tflops, fp32_tflops):
    gpu = load_gpu(name)
    assert gpu.tensor_rate / 1e12 == pytest.approx(bf16_tflops, rel=0.002)
    assert gpu.vector_rate / 1e12 == pytest.approx(fp32_tflops, rel=0.002)
    assert gpu.sources.keys() == {"rated", "limits", "measured"}


@pytest.mark.parametrize(
    ("printed", "name"),
    [
        ("A100", "a100-sxm-80gb"),
        ("NVIDIA A100-SXM4-40GB", "a100-sxm-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("AMD Instinct MI300X OAM", "mi300x"),
    ],
)
def test_names_as_the_drivers_print_them(printed, name):
    assert load_gpu(printed).name == name


def test_an_unknown_gpu_suggests_the_nearest():
    with pytest.raises(InputError, match="did you mean mi300x"):
        load_gpu("mi300")


def test_h200_takes_the_kernel_constants_of_h100():
    assert load_gpu("h200").kernels == load_gpu("h100").kernels


def test_chip_rates_follow_an_override_and_evidence_does_not():
    h100, half = load_gpu("h100"), load_gpu("h100", {"sms": "0.5x", "l2_capacity": "100MiB"})
    assert (half.sms, half.l2_capacity) == (66, 100 * 2**20)
    assert half.tensor_rate == pytest.approx(h100.tensor_rate / 2)
    assert h100.accuracy and not half.accuracy


@pytest.mark.parametrize("name", gpu_names())
def test_every_figure_reads_back_as_it_is_shown(name):
    gpu = load_gpu(name)
    for figure in figures(gpu):
        changed = {again.name: again.value for again in figures(load_gpu(gpu, {figure.name: figure.text}))}
        assert changed[figure.name] == pytest.approx(figure.value, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hbm_bandwith": "2x"}, "did you mean hbm_bandwidth"),
        ({"hbm_bandwidth": "3350"}, "has no unit"),
        ({"hbm_bandwidth": "3 GHz"}, "not a unit of this figure"),
        ({"hbm_bandwidth": "400 Gb/s"}, "not a unit of this figure"),
        ({"hbm_bandwidth": "3,35 TB/s"}, "not a number"),
        ({"sms": "0"}, "sms: must be positive"),
        ({"sms": "nan"}, "not a number"),
        ({"tensor_rate": "-1x"}, "must be positive"),
        ({"hbm_efficiency": "2x"}, "less than or equal to 1"),
    ],
)
def test_bad_overrides_name_their_cause(change, message):
    with pytest.raises(InputError, match=message):
        load_gpu("h100", change)


def test_units_are_read_as_datasheets_mean_them():
    assert CAPACITY.parse("80 GB") == CAPACITY.parse("80gib") == 80 * 2**30
    assert BANDWIDTH.parse("3,350 GB/s") == BANDWIDTH.parse("3.35TB/s") == 3.35e12


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_base_and_one_figure_are_a_profile(profile, encoding):
    gpu = profile('base = "h100"\nhbm_bandwidth = "6 TB/s"\n', encoding)
    assert (gpu.name, gpu.sms, gpu.hbm_bandwidth, gpu.borrowed_from) == ("mine", 132, 6e12, "h100-sxm")


def test_datasheet_figures_borrow_the_efficiencies_of_their_architecture(profile):
    gpu = profile(DATASHEET)
    assert gpu.tensor_rate == pytest.approx(121e12)
    assert (gpu.borrowed_from, gpu.measured) == ("l40s", load_gpu("l40s").measured)


def test_a_profile_changes_one_kernel_constant_and_keeps_the_rest(profile):
    constants = profile('base = "h100"\n[kernels.fa2]\noverlap = 0.25\n').kernels["fa2"]
    assert constants == load_gpu("h100").kernels["fa2"].model_copy(update={"overlap": 0.25})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "h100"\nsm = 4', "did you mean sms"),
        ('base = "h100"\n[measured]\nhbm_eficiency = 0.5', "did you mean hbm_efficiency"),
        ('base = "h100"\n[kernels.fa22]\noverlap = 0.5', "did you mean fa2"),
        ('base = "h100"\nmeasured = 3', "must be a table"),
        ('base = "h101"', "did you mean h100"),
        ('base = "h100"\nformat_version = 3', "upgrade"),
        ("sms = 4", "add architecture, clock"),
        ("sms = ", "mine.toml: Invalid value"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[-30:],
)
def test_bad_profiles_name_their_cause(profile, text, message):
    with pytest.raises(InputError, match=message):
        profile(text)
