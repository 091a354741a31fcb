import pytest

DECODE = "attention --q-heads 32 --head-dim 128"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{DECODE} --kv-len 1k --gpu h1000", "did you mean h100?"),
        (f"{DECODE} --kv-len 0", "--kv-len must be at least 1, not 0"),
        (f"{DECODE} --kv-len -5", "--kv-len must be at least 1, not -5"),
        (f"{DECODE} --kv-len nan", "--kv-len: 'nan' is not a whole number"),
        (f"{DECODE} --kv-len 1e30", "--kv-len must be at most"),
        (f"{DECODE} --kv-len 4,096", "write 4,096 as 4096"),
        (f"{DECODE} --kv-len 8..2", "--kv-len: the range 8..2 is empty"),
        (f"{DECODE} --kv-len 1..1e12", "over the limit of 100,000 values"),
        (f"{DECODE} --kv-len 1..1000 --batch 1..1000", "1,000,000 points, over the limit of 100,000"),
        (
            f"{DECODE} --kv-len 1k --kv-heads 8,5 --format csv",
            "--q-heads (32) must be a multiple of --kv-heads (5)",
        ),
        (f"{DECODE} --kv-len 1k --dtype fp17", "unknown --dtype 'fp17'"),
        (f"{DECODE} --kv-len 1k --set smss=4", "--set: unknown GPU figure 'smss'; did you mean sms?"),
        (f"{DECODE} --kv-len 1k --set sms=64,0", "--set: sms: must be positive"),
        (f"{DECODE} --kv-len 1k --sort tim_us", "did you mean time_us?"),
        (f"{DECODE} --kv-len 1k --top 0", "--top must be at least 1"),
        (f"{DECODE} --kv-len 1k --format xml", "choose from table, json, csv"),
        (f"{DECODE} --kv-len 1..100 --explain", "add --top"),
        (f"{DECODE} --kv-len 1k --bach 2", "--batch"),
        (f"{DECODE} --kv-len", "--kv-len"),
        (DECODE, "give --kv-len"),
        ("attention --q-heads auto --head-dim 64 --kv-len 8", "--q-heads has no default"),
        ("gemm --m 1 --n 8", "--k"),
        ("decode", "MODEL"),
        ("decode lama-3.1-8b", "llama-3.1-8b"),
        ("generate gpt2 --price h100=free", "--price: 'free' is not a number"),
        ("compare gpt2 --batch 1..1000", "over the limit of 1,000 searches"),
        ("predict missing.csv", "cannot read missing.csv"),
        ("decod gpt2", "did you mean decode?"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(tilecast, line, message):
    assert message in tilecast.refusal(line)


def test_flags_may_be_spelt_as_columns_and_values_as_tools_print_them(tilecast):
    loose = "attention --q_heads 32 --HEAD-DIM 128 --kv-len 4K --dtype BFloat16 --gpu 'NVIDIA H100 80GB HBM3'"
    assert tilecast.json(loose) == tilecast.json(f"{DECODE} --kv-len 4096")
