"""The commands in the manual run as written, and its tables of flags and keys are current."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[2] / "docs"
PAGES = {
    name: (DOCS / f"{name}.md").read_text("utf-8")
    for name in ("commands", "tables", "cookbook", "fleet", "tiles")
}


def commands(page):
    for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        yield from block.replace("\\\n", "").splitlines()


@pytest.mark.parametrize(("page", "line"), [(name, line) for name in PAGES for line in commands(PAGES[name])])
def test_a_command_runs_and_fits_the_terminal(tilecast, page, line):
    for name, text in re.findall(r'```\w+ title="(.+?)"\n(.*?)```', PAGES[page], re.DOTALL):
        Path(name).write_text(text)
    shutil.copy(DOCS.parent / "tests/tables/profiles/samples/llama.json.gz", "trace.json.gz")
    if line.startswith("tilecast compare") and "--rate" in line:
        line += " --requests 60"  # benchmarks/fleet.py sizes such fleets in full
    lines = tilecast(line.removeprefix("tilecast ")).out.splitlines()
    assert len(lines) > 2
    assert "--format" in line or max(map(len, lines)) <= 100


def test_the_cookbook_has_a_command_for_each_of_its_questions():
    answers = PAGES["cookbook"].split("\n### ")[1:]
    assert len(answers) >= 17
    assert all(list(commands(answer)) for answer in answers)


def test_the_tables_of_flags_and_keys_are_current():
    script = runpy.run_path(str(DOCS.parent / "scripts" / "command_tables.py"))
    for name, table in script["tables"]().items():
        assert f"<!-- {name} -->\n{table}\n<!-- /{name} -->" in PAGES["commands"], (
            "run scripts/command_tables.py"
        )
