"""What only a real process shows: pipes, signals, the locale and what is imported."""

import os
import shlex
import signal
import subprocess
import sys

import pytest

import tilecast

TILECAST = [sys.executable, "-m", "tilecast"]
LONG_SWEEP = ["gemm", "--m", "1..100000", "--n", "4k", "--k", "4k", "--format", "csv"]

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and pipes")


def output(arguments, stdin=b"", **environment):
    return subprocess.run(
        arguments, input=stdin, capture_output=True, check=True, env=os.environ | environment
    )


@posix
@pytest.mark.parametrize("ending", ["closed pipe", "Ctrl-C"])
def test_a_long_run_streams_and_ends_quietly(ending):
    with subprocess.Popen(
        [*TILECAST, *LONG_SWEEP], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.readline().startswith(b"gpu,m,n,k")
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == (130 if ending == "Ctrl-C" else 1)


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("redirection", "message"),
    [("> /dev/full", b"cannot write the output: No space left"), (">&-", b"standard output is closed")],
)
def test_output_that_cannot_be_written_is_one_line(redirection, message):
    ran = subprocess.run(f"{shlex.join(TILECAST)} decode gpt2 {redirection}", shell=True, capture_output=True)
    assert (ran.returncode, ran.stderr.count(b"\n")) == (1, 1)
    assert message in ran.stderr


@posix
def test_ctrl_c_during_the_imports_prints_nothing():
    code = (
        "import os, runpy, signal, sys\n"
        "def interrupt(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'pydantic': os.kill(os.getpid(), signal.SIGINT)\n"
        "sys.addaudithook(interrupt)\n"
        "runpy.run_module('tilecast', run_name='__main__')"
    )
    ran = subprocess.run([sys.executable, "-c", code, "decode", "gpt2"], capture_output=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (130, b"", b"")


@posix
def test_an_ascii_terminal_gets_us():
    screen, terminal = os.openpty()
    line = [*TILECAST, "gemm", "--m", "1", "--n", "8", "--k", "8"]
    subprocess.run(line, stdout=terminal, check=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    shown = os.read(screen, 4096)
    os.close(screen), os.close(terminal)
    assert b" us" in shown and b"?" not in shown


def test_predict_reads_standard_input_and_writes_utf8_in_any_locale():
    table = "gpu,m,n,k,note\nh100,1,8,8,größe\n".encode("utf-16")
    ran = output([*TILECAST, "predict", "-", "--format", "csv"], table, PYTHONIOENCODING="ascii")
    assert "größe" in ran.stdout.decode()


def test_an_answer_loads_nothing_heavy():
    ran = output([sys.executable, "-X", "importtime", "-m", "tilecast", "decode", "gpt2", "--explain"])
    loaded = {line.split("|")[-1].strip() for line in ran.stderr.decode().splitlines()}
    assert "pydantic" in loaded
    assert not loaded & {"numpy", "numba", "scipy", "matplotlib", "torch", "huggingface_hub"}


def test_the_shell_completes_names_in_a_list():
    words = {"COMP_WORDS": "tilecast decode gpt2 --gpu a100,mi3", "COMP_CWORD": "4"}
    ran = output(TILECAST, _TILECAST_COMPLETE="complete_bash", **words)
    assert ran.stdout.split() == [b"a100,mi300x", b"a100,mi325x"]


def test_version_and_help():
    assert output([*TILECAST, "--version"]).stdout.split() == [b"tilecast", tilecast.__version__.encode()]
    assert b"attention" in output(TILECAST).stdout
