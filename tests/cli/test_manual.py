"""The examples on the other pages run as written, every link leads somewhere, and the README is current."""

import re
import runpy
from pathlib import Path

import pytest

from tilecast import load_gpu

ROOT = Path(__file__).resolve().parents[2]
PAGES = {path: path.read_text("utf-8") for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}


def blocks(language, *names):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [block for name in names for block in pattern.findall(PAGES[ROOT / f"{name}.md"])]


COMMANDS = [
    line
    for block in blocks(
        "sh",
        "README",
        "docs/attention",
        "docs/decoder",
        "docs/gpus",
        "docs/memory",
        "docs/model",
        "docs/serving",
    )
    for line in block.replace("\\\n", "").splitlines()
    if line.startswith("tilecast ") and not line.startswith("tilecast report")  # tests/plots runs that one
]


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_answers(tilecast, line):
    assert tilecast(line.removeprefix("tilecast ")).out or Path(line.split()[-1]).stat().st_size


@pytest.mark.parametrize(
    "code", blocks("python", "docs/python", "docs/llm", "docs/serving"), ids=lambda code: code.split()[2]
)
def test_python_prints_its_answers(code, capsys):
    exec(code, {})
    assert len(capsys.readouterr().out.splitlines()) >= code.count("print(")


def test_the_gpu_files_load(tmp_path):
    paths = [tmp_path / "from-a-base.toml", tmp_path / "from-a-datasheet.toml"]
    for path, text in zip(paths, blocks("toml", "docs/gpus"), strict=True):
        path.write_text(text)
    assert [load_gpu(path).sms for path in paths] == [78, 58]


def test_links_lead_to_files_and_headings():
    for page, text in PAGES.items():
        prose = re.sub("```.*?```", "", text, flags=re.DOTALL)
        for file, anchor in re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]*)#?([^)"]*)', prose):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall("^#+ (.+)", PAGES.get(target, ""), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            assert not anchor or anchor in anchors, f"{page.name} links to {file}#{anchor}"


def test_the_readmes_errors_are_those_of_the_accuracy_page():
    summary = runpy.run_path(str(ROOT / "scripts" / "accuracy_summary.py"))["summary"]
    page, readme = PAGES[ROOT / "docs" / "accuracy.md"], PAGES[ROOT / "README.md"]
    assert f"<!-- accuracy -->\n{summary(page)}\n<!-- /accuracy -->" in readme, (
        "run scripts/accuracy_summary.py"
    )
    worse = re.sub(r"(H100 SXM \| FA3 decode \| \d+ \| )\S+", r"\1**77.7**", page)
    assert " to 77.7% |" in summary(worse)


def test_the_count_of_constants_is_current_and_no_more_than_the_first_releases():
    count = runpy.run_path(str(ROOT / "scripts" / "accuracy_summary.py"))["count"]()
    assert count in PAGES[ROOT / "docs" / "model.md"], "run scripts/accuracy_summary.py"
    assert int(count.split()[2]) <= 326
