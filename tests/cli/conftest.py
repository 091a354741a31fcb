import csv
import io
import json
import shlex
from typing import NamedTuple

import pytest

from tilecast.cli.app import run


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def words(self):
        """Standard output with its line breaks and alignment taken out."""
        return " ".join(self.out.split())


class Command:
    """Runs command lines through the real parser, in this process and in an empty folder."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, line):
        status = run(shlex.split(line))
        return Ran(status, *self._capsys.readouterr())

    def __call__(self, line):
        ran = self.run(line)
        assert ran.status == 0, ran.err
        return ran

    def json(self, line):
        return json.loads(self(f"{line} --format json").out)

    def csv(self, line):
        return list(csv.DictReader(io.StringIO(self(f"{line} --format csv").out)))

    def refusal(self, line):
        """The message of a command that must refuse: status 2, one line, and nothing on standard output."""
        ran = self.run(line)
        assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1), ran
        return ran.err


@pytest.fixture
def tilecast(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    return Command(capsys)
