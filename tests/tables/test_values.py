import math
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilecast import InputError
from tilecast.hw_profiles.figures import DIMENSIONS
from tilecast.model.inputs import INPUTS
from tilecast.model.inputs.ranges import parse_lengths
from tilecast.model.inputs.values import parse_bytes, parse_number, parse_whole
from tilecast.tables.sweeps import parse_overrides

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
PIECES = [
    *"0129.,:xke-+% =_",
    "..",
    "1e308",
    "nan",
    "inf",
    "MiB",
    "sms=",
    "auto",
    "\N{ARABIC-INDIC DIGIT ONE}",
    "²",
]
near_misses = st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=12)


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("batch", "1,8,32", [1, 8, 32]),
        ("batch", " 8 , 1, ", [8, 1]),
        ("batch", "10..13", [10, 11, 12, 13]),
        ("batch", "1..10:4,64", [1, 5, 9, 64]),
        ("batch", "1..4:x1.5", [1, 2, 3]),  # 1, 1.5, 2.25 and 3.375, rounded
        ("batch", "auto,2", [None, 2]),
        ("kv_len", "1k..8k:x2", [1024, 2048, 4096, 8192]),
        ("kv_len", "1.5K,1m,4096.0,4e3,1_000", [1536, 2**20, 4096, 4000, 1000]),
        ("acceptance", "0.1..0.3:0.1,90%", [0.1, 0.2, 0.3, 0.9]),
        ("smem_bytes", "32KiB..64KiB:32KiB,48k", [32768, 65536, 49152]),
        ("dtype", "BF16,float16", ["bf16", "fp16"]),
        ("price", "a100=1.5, h100=$3", [{"a100": 1.5, "h100": 3}]),
    ],
)
def test_lists_and_ranges(name, text, values):
    assert INPUTS[name].take_all(text) == values


@pytest.mark.parametrize(
    "text", ["", "1.5", "nan", "1..", "..4", "1...4", "4..1", "1..4:0", "1..4:x1", "0..4:x2"]
)
def test_what_is_no_list_of_whole_numbers(text):
    with pytest.raises(InputError):
        INPUTS["batch"].take_all(text)


def test_an_uneven_batch():
    assert parse_lengths("2x512, 1k,1x3") == (512, 512, 1024, 3)


def test_overrides_take_lists_and_ranges_with_units():
    overrides = parse_overrides(["sms=64,132,l2_capacity=25MiB..100MiB:x2", "HBM-bandwidth = 1x..2x:0.5x"])
    assert overrides == {
        "sms": ["64", "132"],
        "l2_capacity": ["25MiB", "50MiB", "100MiB"],
        "hbm_bandwidth": ["1x", "1.5x", "2x"],
    }


@seeded
@given(st.integers(0, 10**6), st.integers(0, 300), st.integers(1, 50))
def test_a_range_is_pythons_with_its_end_included(first, length, step):
    last = first + length
    assert INPUTS["batch"].take_all(f"{first}..{last}:{step}") == list(range(first, last + 1, step))


@seeded
@given(st.integers(1, 10**4), st.integers(2, 10), st.integers(0, 8))
def test_a_range_that_multiplies_reaches_its_end_exactly(first, factor, steps):
    values = [first * factor**i for i in range(steps + 1)]
    assert INPUTS["batch"].take_all(f"{first}..{values[-1]}:x{factor}") == values


@seeded
@given(
    st.integers(0, 2**30),
    st.sampled_from(list(enumerate(["B", "KiB", "MB", "gib"]))),
    st.sampled_from(["", " "]),
)
def test_units_are_binary(count, unit, space):
    assert parse_bytes(f"{count}{space}{unit[1]}") == count * 1024 ** unit[0]
    assert parse_whole(f"{count}{space}k") == count * 1024


@seeded
@given(st.floats(1e-29, 1e29) | st.floats(-1e29, -1e-29))
def test_a_number_reads_back(number):
    assert parse_number(repr(number)) == number


@seeded
@given(st.sampled_from(["hbm_bandwidth", "l2_capacity", "clock", "tensor_rate"]), st.floats(1e7, 1e15))
def test_a_figure_reads_back_as_it_is_shown(name, value):
    assert DIMENSIONS[name].parse(DIMENSIONS[name].format(value)) == pytest.approx(value, rel=1e-5)


@settings(seeded, max_examples=600)
@given(st.sampled_from(["batch", "acceptance", "smem_bytes", "kv_lens", "price"]), near_misses)
def test_any_text_is_read_or_refused(name, text):
    with suppress(InputError):
        values = INPUTS[name].take_all(text)
        assert values and all(math.isfinite(value) for value in values if isinstance(value, float))
    with suppress(InputError):
        assert all(parse_overrides([f"sms={text}"]).values())
