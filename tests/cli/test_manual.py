"""The examples on the other pages run as written, and every link leads somewhere."""

import re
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
    for block in blocks("sh", "README", "docs/gpus", "docs/memory", "docs/model", "docs/decoder")
    for line in block.splitlines()
    if line.startswith("tilecast ") and not line.startswith("tilecast report")  # tests/plots runs that one
]


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_answers(tilecast, line):
    assert tilecast(line.removeprefix("tilecast ")).out or Path(line.split()[-1]).stat().st_size


@pytest.mark.parametrize("code", blocks("python", "docs/python", "docs/llm"), ids=["python", "llm"])
def test_python_prints_its_answers(code, capsys):
    exec(code, {})
    assert len(capsys.readouterr().out.splitlines()) >= code.count("print(")


def test_the_gpu_files_load(tmp_path):
    paths = [tmp_path / "from-a-base.toml", tmp_path / "from-a-datasheet.toml"]
    for path, text in zip(paths, blocks("toml", "docs/gpus"), strict=True):
        path.write_text(text)
    assert [load_gpu(path).sms for path in paths] == [78, 58]


def test_links_lead_to_files():
    for page, text in PAGES.items():
        for target in re.findall(r'(?:\]\(|src=")(?!https?:|#)([^)#"]+)', text):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
