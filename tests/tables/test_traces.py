import pytest

from tilecast import InputError
from tilecast.serving.simulation import Request, read_traffic
from tilecast.tables import traces

OURS = "arrival_s,input_len,output_len,prefix_id,prefix_len\n10.5,1200,30,sys,512\n12,80,7,,\n"
REQUESTS = Request(0, 1200, 30, (("sys", 512),)), Request(1.5, 80, 7)
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE += "2024-05-10 23:59:59.7500000,900,12\n2024-05-11 00:00:01+00:00,40,3\n"
MOONCAKE = (
    '{"timestamp": 1000, "input_length": 700, "output_length": 9, "hash_ids": [0, 1]}\n\n'
    '{"timestamp": 3500, "input_length": 20, "output_length": 4, "hash_ids": [2]}\n'
)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **given):
        (path := tmp_path / "trace.txt").write_bytes(text.encode(encoding))
        return read_traffic(trace=path, **given)

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (OURS, "utf-8"),
        (OURS.replace("\n", "\r\n"), "utf-8-sig"),
        (OURS.replace(",", "\t"), "utf-16"),
        (OURS.replace(",", ";").replace(".", ",").replace("1200", "1.200"), "cp1252"),
        ("Monday's traffic\n" + OURS.replace("input_len", "Input Len").replace("1200", "1200.0"), "utf-8"),
        ("output_len,input_len,arrival_s,prefix_len,prefix_id\n7,80,12\n30,1200,10.5,512,sys\n", "utf-8"),
    ],
)
def test_our_table_reads_the_same_however_it_was_saved(read, text, encoding):
    assert read(text, encoding).requests == REQUESTS


def test_azures_dates_and_mooncakes_milliseconds_and_blocks(read):
    assert read(AZURE).requests == (Request(0, 900, 12), Request(1.25, 40, 3))
    assert read(MOONCAKE).requests == (
        Request(0, 700, 9, ((0, 512), (1, 512))),
        Request(2.5, 20, 4, ((2, 512),)),
    )


def test_the_public_traces(shared):
    for name, count in ("azure_2023_code.csv", 8819), ("mooncake_conversation.jsonl", 1200):
        traffic = read_traffic(trace=shared / "files" / "traces" / name)
        assert (len(traffic.requests), traffic.notes) == (count, ())


def test_a_rate_rescales_and_a_closed_loop_keeps_the_files_order(read):
    assert read(OURS, rate=4).requests[1].arrival_s == 0.25
    looped = read("arrival_s,input_len,output_len\n5,10,1\n1,20,1\n", concurrency=2)
    assert [one.input_len for one in looped.requests] == [10, 20]
    assert looped.notes == ("trace.txt: columns not used: arrival_s.",)


def test_what_is_not_used_or_is_changed_is_noted(read):
    notes = " ".join(read("arrival_s,input_len,output_len,user\n0,5,0,ann\n", requests=3, seed=1).notes)
    for phrase in "not used: user", "only 1 of the 3", "a length of 0", "`seed`":
        assert phrase in notes


def test_prefix_ids_that_differ_only_in_case_stay_apart_with_a_note(read):
    traffic = read("arrival_s,input_len,output_len,prefix_id,prefix_len\n0,9,1,aB,5\n1,9,1,Ab,5\n")
    assert traffic.requests[0].prefix != traffic.requests[1].prefix
    assert "'Ab' and 'aB' look alike" in traffic.notes[0]


def test_reading_stops_at_the_limit_or_at_the_requests_wanted(read, monkeypatch):
    monkeypatch.setattr(traces, "MAX_REQUESTS", 300)
    long = "arrival_s,input_len,output_len\n" + "0,5,5\n" * 301 + "never,read,this\n"
    with pytest.raises(InputError, match="over the limit of 300 requests"):
        read(long)
    assert len(read(long, requests=10).requests) == 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no requests"),
        ("arrival_s,input_len,output_len\n", "holds no requests"),
        ("input_len,output_len\n5,5\n", "needs arrival_s; add that, or give `concurrency`"),
        ("arrival_s,input_len,output_len,prefix_id\n0,5,5,a\n", "needs prefix_len"),
        ("arrival_s,input_len,input_length,output_len\n0,5,5,5\n", "both give input_len"),
        ("timestamp,input_len,output_len\n1700000000,5,5\n", "has no unit"),
        (OURS.replace("80", "-80"), "line 3, column input_len: -80 is not a number of tokens"),
        (OURS.replace("80", ""), "line 3, column input_len: give a value"),
        (OURS.replace("12,", "nan,"), "line 3, column arrival_s"),
        (OURS.replace("12,", "12000000000,"), "give them in seconds"),
        (OURS.replace("512", "5120"), "line 2: prefix_len is a part of input_len"),
        (OURS.replace("1200", "1,200"), "line 2 has 6 cells"),
        (AZURE.replace("2024-05-10", "5/10/2024"), "is not a time such as"),
        (MOONCAKE.replace("[2]", "[[2]]"), "line 3 must be one JSON object"),
        (MOONCAKE[:-20], "line 3 must be one JSON object"),
        (MOONCAKE.replace("700", "7.5"), "line 1, input_length: '7.5' is not a whole number"),
        (f"[\n{MOONCAKE}]", "line 1 must be one JSON object"),
        (OURS.replace("sys", ""), "needs a prefix_id"),
    ],
)
def test_a_faulty_trace_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)
