"""The flags that commands share, and the decorator that gives a command a flag for each input of a call."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from tilecast.cli.render.terminal import note
from tilecast.errors import InputError, flag, require_choice, require_sizes, respelled
from tilecast.hw_profiles.figures import DIMENSIONS
from tilecast.model.inputs import ARGUMENTS, INPUTS
from tilecast.model.inputs.forms import SWITCH
from tilecast.model.inputs.keywords import REQUIRED
from tilecast.tables.sweeps import DEFAULT_GPU, Sweep, sweep_of

FORMATS = ("table", "json", "csv")


def _option(*names: str, section: str, choices: Iterable[str] = (), **settings: Any) -> Any:
    def complete(incomplete: str) -> list[str]:
        done, comma, last = incomplete.rpartition(",")
        return [done + comma + choice for choice in choices if choice.startswith(last)]

    completion = complete if choices else None
    return typer.Option(*names, rich_help_panel=section, autocompletion=completion, **settings)


def output_option(*names: str, **settings: Any) -> Any:
    return _option(*names, section="Output", **settings)


def _input_option(name: str, default: Any = None) -> Any:
    one = ARGUMENTS[name]
    help = respelled(one.described(default), flag)
    if name == "model":
        return typer.Argument(metavar="MODEL", help=help, show_default=False)
    choices, metavar = one.choices or one.form.choices, one.form.metavar or None
    return _option(flag(name), section=one.section, choices=choices, metavar=metavar, help=help)


_SET = _option(
    "--set",
    section="GPU",
    choices=[f"{name}=" for name in DIMENSIONS],
    metavar="FIGURE=VALUE",
    help="Change a figure that `tilecast gpus` shows: sms=64, l2_capacity=100MiB, hbm_bandwidth=2x.",
)

GpuOption = Annotated[list[str] | None, _input_option("gpu")]
SetOption = Annotated[list[str] | None, _SET]
FormatOption = Annotated[
    str, output_option("--format", choices=FORMATS, metavar="FORMAT", help="table, json or csv.")
]
OutputOption = Annotated[Path, output_option("--output", "-o", metavar="FILE", help="The file to write.")]
SortOption = Annotated[
    str | None,
    output_option(metavar="KEY", help="Order by a key, smallest first; -KEY puts the largest first."),
]
TopOption = Annotated[
    int | None, output_option(metavar="N", help="Keep the first N; without --sort, the best N.")
]
ExplainOption = Annotated[bool, output_option("--explain", help="Show the working.")]
TitleOption = Annotated[str | None, output_option(metavar="TEXT", help="The heading.")]


@dataclass(frozen=True)
class View:
    """How answers are shown. Each field is a flag."""

    format: FormatOption = "table"
    sort: SortOption = None
    top: TopOption = None
    explain: ExplainOption = False
    keep_going: Annotated[
        bool, output_option("--keep-going", help="Mark a row that cannot be answered, and answer the rest.")
    ] = False
    output: Annotated[
        Path | None,
        output_option("--output", "-o", metavar="FILE", help="Also draw the answer: PNG, SVG or PDF."),
    ] = None
    plot: Annotated[
        str | None,
        output_option(
            metavar="NAME",
            help="What -o draws: operations, traffic, timeline, or a key such as tokens_per_s.",
        ),
    ] = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", self.format.strip().lower())
        require_choice("format", self.format, FORMATS)
        if self.top is not None:
            require_sizes(top=self.top)
        if self.output:
            from tilecast import plots

            plots.check_format(self.output)
        elif self.plot:
            raise InputError("`plot` needs a file to draw in; add -o FILE")

    @property
    def ranks(self) -> bool:
        return bool(self.sort or self.top)

    @property
    def scrolls(self) -> bool:
        """Whether rows can reach a terminal as they are made, and so show their own progress."""
        return sys.stdout.isatty() and not self.ranks and not self.output


def parse_sweep(flags: Mapping[str, Any]) -> Sweep:
    """The sweep that these flags' texts describe. A flag that is repeated adds to its list."""
    given = {
        name: ",".join(texts) if isinstance(texts, list) else texts
        for name, texts in flags.items()
        if texts is not False
    }
    sweep = sweep_of(given)
    for name, text in given.items():  # 32,768 is a list of two, though hardly anyone who types it means that
        if re.fullmatch(r"\d{1,3}(,\d{3})+", str(text)) and int(whole := text.replace(",", "")) % 1024 == 0:
            note(f"warning: {flag(name)} {text} is a list; for one number, write {whole}")
    return sweep


def sweeps(
    defaults: Mapping[str, Any], gpu: str | None = DEFAULT_GPU, without: Collection[str] = ()
) -> Callable[[Callable[..., None]], Any]:
    """Give a command --gpu, --set and a flag for each input in `defaults`, which reach it as `sweep`.

    A parameter called `view` becomes the flags of a View, but for those in `without`.
    The others stay as typer reads them.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = dict(inspect.signature(command).parameters)
        del own["sweep"]
        takes_context = own.pop("ctx", None)
        fields = inspect.signature(View).parameters if own.pop("view", None) else {}
        shown = {name: field for name, field in fields.items() if name not in without}
        swept = [
            *(_parameter(name, default) for name, default in defaults.items()),
            _keyword("gpu", GpuOption, [gpu] if gpu else None),
            _keyword("set", SetOption, None),
        ]

        @functools.wraps(command)
        def with_flags(ctx: typer.Context, **flags: Any) -> None:
            # The context holds flags in the order in which they were typed; a model comes before them all.
            typed = sorted(ctx.params, key=lambda name: name != "model")
            sweep = parse_sweep({name: flags.pop(name) for name in typed if name in swept_names})
            if auto := [name for name in defaults if defaults[name] is REQUIRED and None in sweep.axes[name]]:
                raise InputError(f"`{auto[0]}` has no default, so it cannot be auto")
            if shown:
                flags["view"] = View(**{name: flags.pop(name) for name in shown})
            command(sweep=sweep, **flags, **({"ctx": ctx} if takes_context else {}))

        swept_names = {parameter.name for parameter in swept}
        parameters = [_keyword("ctx", typer.Context), *swept, *shown.values(), *own.values()]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
        vars(with_flags)["__signature__"] = inspect.Signature(parameters)
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate


def fills_columns(*without: str) -> Callable[[Callable[..., None]], Any]:
    """Give a command that reads a file a flag for each input. Those that are given reach it as `flags`."""
    names = [name for name in INPUTS if name not in without]
    model = _option("--model", section="Shape", metavar="MODEL", help=INPUTS["model"].help)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_flags(**given: Any) -> None:
            axes = parse_sweep({name: given.pop(name) for name in names}).axes
            if several := [name for name, values in axes.items() if len(values) > 1]:
                raise InputError(f"`{several[0]}` fills a column, so give it one value")
            command(
                flags={name: values[0] for name, values in axes.items() if values[0] is not None}, **given
            )

        own = [one for one in inspect.signature(command).parameters.values() if one.name != "flags"]
        added = [
            _keyword(name, Annotated[str | None, model], None) if name == "model" else _parameter(name, None)
            for name in names
        ]
        vars(with_flags)["__signature__"] = inspect.Signature([*own, *added])
        with_flags.__annotations__ = {one.name: one.annotation for one in (*own, *added)}
        return with_flags

    return decorate


def _parameter(name: str, default: Any) -> inspect.Parameter:
    """An input's flag. It is None unless given, so that the call's own default applies."""
    switch, required = ARGUMENTS[name].form is SWITCH, default is REQUIRED
    hint: Any = bool if switch else str | None if name == "model" else list[str] | None
    option = _input_option(name, None if required else default)
    return _keyword(name, Annotated[hint, option], REQUIRED if required else False if switch else None)


def _keyword(name: str, annotation: Any, default: Any = REQUIRED) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
