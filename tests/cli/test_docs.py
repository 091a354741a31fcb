"""The commands in the manual run as written, and its tables name every flag and key."""

import re
from pathlib import Path

import pytest

from tilecast import serving
from tilecast.tables import kinds, records

DOCS = Path(__file__).resolve().parents[2] / "docs"
PAGES = {name: (DOCS / f"{name}.md").read_text("utf-8") for name in ("commands", "tables", "cookbook")}


def commands(page):
    for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        yield from block.replace("\\\n", "").splitlines()


@pytest.mark.parametrize(("page", "line"), [(name, line) for name in PAGES for line in commands(PAGES[name])])
def test_a_command_runs_and_fits_the_terminal(tilecast, page, line):
    for name, text in re.findall(r'```\w+ title="(.+?)"\n(.*?)```', PAGES[page], re.DOTALL):
        Path(name).write_text(text)
    lines = tilecast(line.removeprefix("tilecast ")).out.splitlines()
    assert len(lines) > 2
    assert "--format" in line or max(map(len, lines)) <= 100


def test_the_cookbook_has_a_command_for_each_of_its_questions():
    answers = PAGES["cookbook"].split("\n### ")[1:]
    assert len(answers) == 16
    assert all(list(commands(answer)) for answer in answers)


def test_every_flag_and_result_is_in_the_manual():
    calls = (kinds.ATTENTION, kinds.GEMM, kinds.OCCUPANCY, kinds.MEMORY)
    inputs = {name for kind in calls for name in kind.defaults} | set(kinds.defaults_of(serving.compare))
    flags = {"--" + name.replace("_", "-") for name in inputs - {"model"}}
    assert flags <= set(re.findall(r"--[\w-]+", PAGES["commands"]))
    results = {key for kind in (*kinds.KINDS, kinds.MEMORY, kinds.SIMULATED) for key in kind.results}
    assert results | set(records.CHOICE) <= set(re.findall(r"\w+", PAGES["tables"]))
