"""Write the README's errors from the tables of docs/accuracy.md, and the docs' figures from the constants.

python scripts/accuracy_summary.py
"""

import re
import sys
from collections import Counter
from pathlib import Path

from tilecast import gpu_names, load_gpu
from tilecast.files import write_text
from tilecast.hw_profiles.families import extrapolated
from tilecast.tables.write import markdown_table
from tilecast.validate.fit.constants import builtin_constants

ROOT = Path(__file__).resolve().parents[1]
README, PAGE = ROOT / "README.md", ROOT / "docs" / "accuracy.md"

# For each GPU: who timed it, its default attention kernel, and which of the page's lines hold its errors.
OURS = ("us", "FA3", "FA3 (decode|prefill)$", "cuBLAS GEMM, 16-bit")
LOOPS = "request latency of closed loops"
SUMMARY = {
    "H100 SXM": (*OURS, LOOPS),
    "H200": (*OURS, LOOPS),
    "A100 SXM 80 GB": ("others", "vLLM's and SGLang's", "attention ", "GEMM bf16", None),
    "B200": ("others", "vLLM's and SGLang's", "attention .*aic12", "GEMM .*fp", LOOPS),
    "MI300X": ("others", "AITER's, in prefill", "attention prefill", "GEMM (bf|fp)16", LOOPS),
}
SERVER = ("(?<!p99 )TTFT", "TPOT")
LEAST_ROWS = 20  # of a line that is named among the worst


def _place(name: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)


def write_section(page: Path, name: str, section: str) -> None:
    text, found = _place(name).subn(lambda _: f"{section}\n", page.read_text("utf-8"))
    if not found:
        sys.exit(f"{page} needs the lines <!-- {name} --> and <!-- /{name} -->")
    write_text(page, text)


def _lines(page: str, name: str) -> list[dict[str, str]]:
    """A table of the page, with each cell under its column's heading."""
    header, _, *rows = (
        [cell.strip(" *") for cell in line.strip("|").split("|")]
        for line in _place(name).search(page)[0].splitlines()
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def _span(lines: list[dict[str, str]], column: str = "error %") -> str:
    values = sorted({line[column] for line in lines} - {"-"}, key=float)
    return f"{values[0]} to {values[-1]}%" if values[1:] else f"{values[0]}%"


def summary(page: str) -> str:
    lines = _lines(page, "measured") + _lines(page, "published")
    rows, shown = [], []
    for gpu, (timer, kernels, *patterns) in SUMMARY.items():
        errors = []
        for pattern in patterns:
            its = [
                one for one in lines if pattern and one["GPU"] == gpu and re.match(pattern, one["timings"])
            ]
            errors.append(_span(its) if pattern else "not checked")
            shown += its
        rows.append((gpu, timer, kernels, *errors))
    header = ("GPU", "timed by", "default attention", "attention", "GEMM", "latency in others' servers")
    server = {one["timings"]: one["error %"] for one in lines if "simulated server," in one["timings"]}
    worst = [
        f"*{line['timings']}* ({line['GPU']}, {line['error %']}%)"
        for name in ("measured", "published")
        for line in sorted(
            (one for one in _lines(page, name) if int(one["rows"]) >= LEAST_ROWS),
            key=lambda one: -float(one["error %"]),
        )[:2]
    ]
    ttft, tpot = (next(error for title, error in server.items() if re.search(key, title)) for key in SERVER)
    return (
        f"{markdown_table(header, rows)}\n\n"
        f"A roofline at rated peaks is {_span(shown, 'rated roofline %')} off on the same kernels. "
        "Against our own runs of vLLM on H100 SXM,\n"
        f"`simulate` is {ttft}% off on TTFT and {tpot}% on TPOT.\n\n"
        f"The worst lines of our own timings are {worst[0]} and {worst[1]}.\n"
        f"The worst of others' timings in the fit are {worst[2]} and {worst[3]}."
    )


def count() -> str:
    constants = list(builtin_constants({name: load_gpu(name) for name in gpu_names()}))
    kinds = Counter(constant.table[0] for constant in constants)
    families = len({constant.family for constant in constants if constant.table[0] == "kernels"})
    return (
        f"There are {kinds['kernels'] + kinds['host']} fitted constants of kernels and engines: "
        f"{kinds['kernels']} in {families} kernel families, and {kinds['host']} host costs.\n"
        f"The {len(gpu_names())} GPUs have {kinds['measured']} of their own, and `win_probability` has two."
    )


def unseen() -> str:
    ways = {
        "kernel": ("a kernel or a kind of shape", "each family's constants put back to their priors"),
        "gpu": ("a GPU", "each GPU that we do not have, with its relatives' constants in place of its own"),
    }
    rows = [
        (what, f"{extrapolated(name).low} to {extrapolated(name).high}", how)
        for name, (what, how) in ways.items()
    ]
    return markdown_table(("never timed", "measured over predicted", "drawn from"), rows)


def main() -> None:
    write_section(README, "accuracy", summary(PAGE.read_text("utf-8")))
    write_section(PAGE, "extrapolated", unseen())
    write_section(ROOT / "docs" / "model.md", "count", count())


if __name__ == "__main__":
    main()
