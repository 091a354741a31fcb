"""The flags that commands share, and the decorator that gives a command a flag for each input of a call."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from tilecast.cli.render.terminal import note
from tilecast.errors import InputError, flag, require_choice, require_sizes
from tilecast.hw_profiles import gpu_names
from tilecast.hw_profiles.figures import DIMENSIONS
from tilecast.tables.inputs import INPUTS
from tilecast.tables.kinds import REQUIRED
from tilecast.tables.sweep import Sweep, parse_gpus, parse_overrides

FORMATS = ("table", "json", "csv")


def _option(*names: str, section: str, choices: Iterable[str] = (), **settings: Any) -> Any:
    def complete(incomplete: str) -> list[str]:
        done, comma, last = incomplete.rpartition(",")
        return [done + comma + choice for choice in choices if choice.startswith(last)]

    return typer.Option(
        *names, rich_help_panel=section, autocompletion=complete if choices else None, **settings
    )


_GPU_HELP = "A name from `tilecast gpus`, a100, h100, or a TOML file."
_SET_HELP = "Change a figure that `tilecast gpus` shows: sms=64, l2_capacity=100MiB, hbm_bandwidth=2x."
_FIGURES = [f"{name}=" for name in DIMENSIONS]

GpuOption = Annotated[
    list[str] | None, _option("--gpu", section="GPU", choices=gpu_names(), metavar="GPU", help=_GPU_HELP)
]
SetOption = Annotated[
    list[str] | None,
    _option("--set", section="GPU", choices=_FIGURES, metavar="FIGURE=VALUE", help=_SET_HELP),
]
FormatOption = Annotated[
    str, _option("--format", section="Output", choices=FORMATS, metavar="FORMAT", help="table, json or csv.")
]


def _output(*names: str, **settings: Any) -> Any:
    return _option(*names, section="Output", **settings)


@dataclass(frozen=True)
class View:
    """How answers are shown. Each field is a flag."""

    format: FormatOption = "table"
    sort: Annotated[
        str | None,
        _output(metavar="KEY", help="Order by a key, smallest first; -KEY puts the largest first."),
    ] = None
    top: Annotated[int | None, _output(metavar="N", help="Keep the first N; without --sort, the best N.")] = (
        None
    )
    explain: Annotated[bool, _output("--explain", help="Show the working.")] = False
    keep_going: Annotated[
        bool, _output("--keep-going", help="Mark a row that cannot be answered, and answer the rest.")
    ] = False
    output: Annotated[
        Path | None, _output("--output", "-o", metavar="FILE", help="Also draw the answer: PNG, SVG or PDF.")
    ] = None

    plot: Annotated[
        str | None,
        _output(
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


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Put an argument's name in front of an error that does not have it."""
    try:
        yield
    except InputError as error:
        raise (error if name in error.inputs else InputError(f"`{name}`: {error}")) from None


def parse_sweep(flags: Mapping[str, Any]) -> Sweep:
    """The sweep that these flags' texts describe. Flags that were left out have no axis."""
    axes: dict[str, Any] = {}
    for name, given in flags.items():
        with naming(name):
            if given is None or given is False:
                continue
            if name == "gpu":
                axes[name] = parse_gpus(_joined(given))
            elif name == "set":
                axes |= parse_overrides(given)
            elif given is True:
                axes[name] = [True]
            else:
                axes[name] = INPUTS[name].parse_list(_joined(given))
                _warn_of_grouping(name, _joined(given))
    return Sweep(axes)


def _warn_of_grouping(name: str, text: str) -> None:
    """32,768 is a list of two, though hardly anyone who types it means that."""
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text) and int(whole := text.replace(",", "")) % 1024 == 0:
        note(f"warning: {flag(name)} {text} is a list; for one number, write {whole}")


def sweeps(
    defaults: Mapping[str, Any], gpu: str | None = "h100", without: Collection[str] = ()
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
            for name, default in defaults.items():
                if default is REQUIRED and None in sweep.axes[name]:
                    raise InputError(f"`{name}` has no default, so it cannot be auto")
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


def _parameter(name: str, default: Any) -> inspect.Parameter:
    """An input's flag. It is None unless given, so that the call's own default applies."""
    one = INPUTS[name]
    absent = REQUIRED if default is REQUIRED else None
    if name == "model":
        argument = typer.Argument(metavar=one.metavar, help=one.help, show_default=False)
        return _keyword(name, Annotated[str | None, argument], absent)
    if one.is_switch:
        return _keyword(name, Annotated[bool, _option(flag(name), section=one.section, help=one.help)], False)
    help = f"{one.help} By default {default}." if default and default is not REQUIRED else one.help
    option = _option(
        flag(name),
        section=one.section,
        choices=one.choices,
        metavar=one.metavar,
        help=help,
    )
    return _keyword(name, Annotated[list[str] | None, option], absent)


def _keyword(name: str, annotation: Any, default: Any = REQUIRED) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _joined(given: str | list[str]) -> str:
    """A flag that is repeated adds to its list."""
    return given if isinstance(given, str) else ",".join(given)
