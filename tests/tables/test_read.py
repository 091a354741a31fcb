import csv
import io
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilecast import InputError
from tilecast.tables.read import Table, read_rows
from tilecast.tables.write import write_csv

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

HEADER = "gpu,q_heads,head_dim,kv_len,causal,dtype,time_us"
CLEAN = f"{HEADER}\nh100-sxm,32,128,4096,1,fp16,1234.5\n"
ARGUMENTS = {"q_heads": 32, "head_dim": 128, "kv_len": 4096, "causal": True, "dtype": "fp16"}


def rows_of(data):
    stream = io.BytesIO(data if isinstance(data, bytes) else data.encode())
    return list(Table("t.csv", io.BufferedReader(stream)))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"Mesures de l'été\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        f"sep=;\n{HEADER.replace(',', ';')}\nh100;32;128;4.096;1;fp16;1.234,5",
        f"{HEADER.replace(',', ';')}\nh100;32;128;4\N{NARROW NO-BREAK SPACE}096;1;fp16;1 234,5",
        f'{HEADER}\nh100,32,128,"4,096",1,fp16,"1,234.5"',
        f"Model, timings\n\n{CLEAN}\n,,,,,,\n# the end\n{HEADER}\n",
        "GPU,Q Heads,head-dim,kvLen,Causal,DType,Time (µs)\n"
        + "NVIDIA H100 80GB HBM3,32.0,128,4k,TRUE,float16,1.2345 ms",
    ],
)
def test_files_as_people_save_them(data):
    [row] = rows_of(data)
    assert (row.error, row.gpu.name, row.arguments) == (None, "h100-sxm", ARGUMENTS)
    assert row.measured == {"time_us": pytest.approx(1234.5)}


def test_other_rows_settle_what_a_point_means():
    table = "m;n;k;time_us\n1;1;1;1.250\n1;1;1;{}\n"
    assert rows_of(table.format("7,5"))[0].measured["time_us"] == 1250
    assert rows_of(table.format("7.5"))[0].measured["time_us"] == 1.25
    assert "could be 1250 or a fraction" in str(rows_of(table.format("7"))[0].error)


@pytest.mark.parametrize(
    ("cells", "m"),
    [('"1,000",1.5', 1000), ("1.000,1.5", 1), ('1.000,"1,5"', 1000), ('"1,000,000","1,5"', 10**6)],
)
def test_a_whole_number_that_ends_in_three_zeros(cells, m):
    assert rows_of(f"n,k,m,time_us\n1,1,{cells}")[0].arguments["m"] == m


@pytest.mark.parametrize(
    "table",
    [
        "q_heads\thead_dim\tkv_len\n8\t64\t8.000",
        "q_heads;head_dim;kv_len\n8;64;8,000",
        "model\tinput_len\tlatency_s\ngpt2\t8\t1,625",
    ],
)
def test_a_number_that_could_be_either_is_refused(table):
    assert "is ambiguous" in str(rows_of(table)[0].error)


def test_a_decimal_comma_in_a_price_or_a_draft():
    [row] = rows_of("model;input_len;price;draft;latency_s\ngpt2;8.000;$2,5;0,1;1,625")
    assert row.arguments == {"model": "gpt2", "input_len": 8000, "price": {"": 2.5}, "draft": "0.1"}
    assert row.measured == {"latency_s": 1.625}


def test_empty_cells_leave_the_defaults():
    [row] = rows_of(f"{HEADER},window\n,32,128,4096,,n/a,NaN")
    assert (row.gpu, row.arguments, row.measured) == (
        None,
        {"q_heads": 32, "head_dim": 128, "kv_len": 4096},
        {},
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "there is no header"),
        (b"PK\x03\x04rest", "save the sheet as CSV"),
        (CLEAN.encode("utf-16-le"), "save it as CSV in UTF-8"),
        (b"a,b\n1,2\n", "needs one of latent_dim, q_heads"),
        (b"m,n\n1,2\n", "a table of GEMM; add k"),
        (b"m,n,k,M\n", "two columns are named m"),
        (b'm,n,k,note\n1,2,3,"open\n1,2,3,swallowed\n', "line 2 opens a quote that is never closed"),
        (b"m,n,k\n1,4,096,3\n", "line 2: 4 cells under 3 columns"),
        (b"m,n,k\n1,,3\n", "line 2, column n: give a value"),
        (b"m,n,k\n1,2.5,3\n", "line 2, column n: '2.5' is not a whole number"),
        (b"m,n,k,time_us\n1,2,3,inf\n", "line 2, column time_us: 'inf' is not a number"),
        (b"m,n,k,time_us\n1,2,3,0\n", "a measured time must be positive"),
        (b"model\ngpt3000\n", "line 2, column model: unknown model"),
        (b"m,n,k" + b",x" * 1000, "over the limit of 1,000 columns"),
        (b"m,n,k\n" + b"1" * 100_001, "line 2 is over the limit of 100,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, data, message):
    (path := tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(InputError, match=r"t\.csv") as refusal:
        read_rows(path)
    assert message in str(refusal.value)


def test_rows_are_read_only_as_they_are_needed():
    stream = io.BytesIO(b"m,n,k\n" + b"1,2,3\n" * 1_000_000)
    rows = iter(Table("t.csv", io.BufferedReader(stream)))
    assert next(rows).arguments == {"m": 1, "n": 2, "k": 3}
    assert stream.tell() < 1_000_000


notes = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), max_size=20).map(str.strip)


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 10**9), st.integers(1, 10**8), notes), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([".,", ",.", ", "]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_spreadsheet_of_any_locale_reads_back(rows, delimiter, marks, encoding):
    local = str.maketrans(".,", marks)
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerow(["m", "n", "k", "time_us", "note"])
    writer.writerows(
        [f"{m:,}".translate(local), 1, 1, f"{t / 100:,.2f}".translate(local), note] for m, t, note in rows
    )
    read = rows_of(text.getvalue().encode(encoding))
    found = [(row.arguments["m"], row.measured["time_us"], row.cells["note"]) for row in read]
    assert found == [(m, t / 100, note) for m, t, note in rows]


@seeded
@given(
    st.sampled_from([b"", b"m,n,k\n", b"m;n;k;time_us\n", b"\xff\xfe"]),
    st.binary(max_size=60) | notes.map(str.encode),
)
def test_any_bytes_are_read_or_refused(start, rest):
    with suppress(InputError):
        assert all(row.error or row.arguments for row in rows_of(start + rest))


@pytest.mark.parametrize("text", ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1"])
def test_text_is_never_written_as_a_formula(text):
    write_csv(
        [{text: text, "number": -1.5, "signed": "-1.5"}], [text, "number", "signed"], file := io.StringIO()
    )
    assert list(csv.reader(io.StringIO(file.getvalue()))) == [
        [f"'{text}", "number", "signed"],
        [f"'{text}", "-1.5", "-1.5"],
    ]
