"""A comparison as a report: one self-contained HTML page, or Markdown with its images."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from tilecast import __version__
from tilecast.errors import InputError
from tilecast.files import replacing, write_text
from tilecast.plots.report import contents, summary
from tilecast.plots.results import question
from tilecast.plots.saving import rendered
from tilecast.plots.style import shown
from tilecast.readable import shell_parts
from tilecast.serving import Comparison
from tilecast.serving.comparison import is_sized

TEMPLATES = {".html": "page.html", ".htm": "page.html", ".md": "page.md", ".markdown": "page.md"}
MAX_GPUS = 24


def write_report(comparison: Comparison, path: str | Path, *, title: str = "", command: str = "") -> None:
    """Write HTML or Markdown, as the file's name says. Markdown's images go in a folder beside it.

    `command` is shown as the way to make the report again. A failed write leaves the old files whole.
    """
    path, template = Path(path), check_report(path, len(comparison.choices))
    sections = contents.sections(comparison)
    context = {
        "title": shown(title, 300).strip() or f"Which GPU for {shown(comparison.model.name)}?",
        "comparison": comparison,
        "question": question(comparison),
        "offers": summary.offers(comparison),
        "sized": is_sized(comparison.choices[0]),
        "sections": sections,
        "command": command.encode(errors="replace").decode(),
    }
    if template == "page.html":
        write_text(path, _environment(html=True).get_template(template).render(context))
        return
    folder = path.with_name(f"{path.stem}-images")
    text = _environment(html=False).get_template(template).render(context, folder=Markup(quote(folder.name)))
    with ExitStack() as drafts:
        drafts.enter_context(replacing(path)).write_text(text, encoding="utf-8")
        folder.mkdir(exist_ok=True)
        for picture in (picture for section in sections for picture in section.pictures):
            draft = drafts.enter_context(replacing(folder / f"{picture.name}.png"))
            draft.write_bytes(rendered(picture.figure, "png"))


def check_report(path: str | Path, gpus: int) -> str:
    """The template for a file's name, if a report on that many GPUs can be written."""
    if gpus > MAX_GPUS:
        raise InputError(f"a report holds up to {MAX_GPUS} GPUs, not {gpus:,}; shorten `gpu` or `set`")
    if template := TEMPLATES.get(Path(path).suffix.lower()):
        return template
    raise InputError(f"cannot write a report to {path}; end the file's name in .html or .md")


def _environment(html: bool) -> jinja2.Environment:
    """Every value is escaped on its way into either template."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=html,
        finalize=None if html else _as_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"svg": _inline_svg, "fenced": _fenced, "parts": shell_parts}
    environment.globals |= {"version": __version__, "summary": summary}
    return environment


def _as_markdown(value: Any) -> str:
    if isinstance(value, Markup):
        return str(value)
    text = shown(str(value), 10_000).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = re.sub(r"[\\`*_\[\]|$~#]", r"\\\g<0>", text)
    return re.sub(r"^(\s*\d*)([-+.)])(?=\s)", r"\1\\\2", text)  # it would start a list


def _fenced(code: str) -> Markup:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return Markup(f"{fence}sh\n{code}\n{fence}")


def _inline_svg(figure: Figure, name: str) -> Markup:
    """The figure as an element that scales with the page, with ids that no other figure has."""
    svg = rendered(figure, "svg").decode()
    box, body = re.findall(r'<svg [^>]*(viewBox="[^"]*").*?</metadata>(.*)', svg, re.DOTALL)[0]
    # Within tags only: matplotlib has escaped every < in the text between them.
    body = re.sub(r"<[^>]+>", lambda tag: re.sub(r' id="|href="#|url\(#', rf"\g<0>{name}-", tag[0]), body)
    return Markup(f"<svg {box}>{body}")
