import json
import re
import shlex
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

import tilecast
from tilecast import InputError, plots
from tilecast.cli.app import run
from tilecast.plots.report import contents

TITLE = "1. <i>x</i> `a` [link](u) $5 and $6 ``` # &amp;"


@pytest.fixture(scope="module")
def small():
    return tilecast.compare("llama-3.1-8b", gpu="h100", tp=1, batch=8)


def read_markdown(path):
    """The text of each heading, paragraph and cell, and the kinds of markup inside them."""
    blocks = [t for t in MarkdownIt().enable("table").parse(path.read_text("utf-8")) if t.type == "inline"]
    inside = [child for block in blocks for child in block.children]
    return ["".join(child.content for child in block.children) for block in blocks], inside


def test_markdown_agrees_with_compare_and_keeps_names_as_text(tmp_path, capsys, awkward_gpu):
    gpu, name = awkward_gpu
    flags = ["llama-3.1-8b", "--gpu", f"a100,{gpu}", "--tp", "1", "--max-tpot-ms", "50", "--price", "2"]
    path = tmp_path / "my report (1).md"
    command = ["report", *flags, "--title", TITLE, "-o", str(path)]
    assert run(command) == 0
    capsys.readouterr()
    texts, inside = read_markdown(path)
    assert texts[0] == TITLE
    assert {token.type for token in inside} <= {"text", "softbreak", "strong_open", "strong_close", "image"}
    images = [tmp_path / unquote(token.attrs["src"]) for token in inside if token.type == "image"]
    assert sorted(images) == sorted((tmp_path / "my report (1)-images").iterdir())
    assert shlex.split(re.search(r"````sh\n(.*)\n````", path.read_text("utf-8"))[1]) == ["tilecast", *command]

    assert run(["compare", *flags, "--format", "json"]) == 0
    first_cell = texts.index("Targets") + 1
    for rank, record in enumerate(json.loads(capsys.readouterr().out)):
        row = texts[first_cell + 11 * rank :]
        label = "A100 SXM 80 GB" if record["gpu"] == "a100-sxm-80gb" else name
        assert row[:2] == [label, f"TP 1 at batch {record['batch']}"]
        assert float(row[7].lstrip("$")) == pytest.approx(record["cost_per_mtok"], abs=0.005)
    assert name in texts


def test_its_figures_are_legible_with_many_gpus_and_long_layouts(awkward_gpu, collisions):
    gpus = ["h200", "mi300x", "b200", "l40s", awkward_gpu[0]]
    comparison = tilecast.compare("deepseek-v3", gpu=gpus, tp=8, ep=8, pp=2, dp_attention=True, batch=[8, 64])
    for section in contents.sections(comparison):
        for picture in section.pictures[:2]:
            assert collisions(picture.figure) == [], picture.name


def test_a_model_that_does_not_fit_gets_its_fixes(tmp_path):
    comparison = tilecast.compare("llama-3.1-70b", gpu="h100", tp=1, pp=1, price=2)
    plots.write_report(comparison, tmp_path / "a.html")
    plots.write_report(comparison, tmp_path / "a.md")
    markdown = (tmp_path / "a.md").read_text("utf-8")
    assert "it would fit on 2 GPUs, as TP 2" in markdown and not re.search(r"\$\d| ms", markdown)
    page = (tmp_path / "a.html").read_text("utf-8")
    assert "<h2>No set-up fits</h2>" in page
    assert "--tp 2" in page and 'class="tiles"' not in page and '<section id="cost" hidden>' in page


@pytest.mark.parametrize("name", ["old.html", "old.md"])
def test_a_failed_write_leaves_the_old_report(tmp_path, small, full_disk, name):
    old = tmp_path / name
    old.write_text("old")
    with full_disk(), pytest.raises(InputError, match="cannot write"):
        plots.write_report(small, old)
    assert old.read_text() == "old"
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [old]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o {}/a.pdf", ".html or .md"),
        ("--input-len 1k,2k -o {}/a.html", "give --input-len one value"),
        ("--set sms=1..30 -o {}/a.html", "up to 24 GPUs"),
        ("--gpu h100 --tp 1 --batch 1 -o {}/absent/a.md", "cannot write"),
    ],
)
def test_a_report_that_cannot_be_made_is_one_clear_line(tmp_path, capsys, flags, message):
    assert run(["report", "llama-3.1-8b", *(word.format(tmp_path) for word in flags.split())]) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert (out, err.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])
