import pytest

from tilecast import readable


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (readable.duration(0.314), "0.31 µs"),
        (readable.duration(99.96), "100 µs"),
        (readable.duration(999.6), "1.00 ms"),
        (readable.duration(1.5e9), "1,500 s"),
        (readable.span(5800, 6412), "5.80-6.41 ms"),
        (readable.size(512), "512 B"),
        (readable.size(3 * 2**29), "1.50 GiB"),
        (readable.metric(3.35e12, "B/s"), "3.35 TB/s"),
        (readable.percent(0.001), "<1%"),
        (readable.parameters(8.03e9), "8.03B"),
        (readable.dollars(0.01234), "$0.0123"),
        (readable.counted(1, "split"), "1 split"),
        (readable.listed(["a", "b", "c"], "or"), "a, b or c"),
    ],
)
def test_three_digits_and_a_unit(text, expected):
    assert text == expected


def test_a_requests_cost_has_no_exponent():
    assert readable.dollars(2.78e-5) == "$0.0000278"
