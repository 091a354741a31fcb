"""The list of commands, and how a run ends: bad input is one line on standard error and exit status 2."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tilecast import __version__
from tilecast.cli import BAD_INPUT, INTERRUPTED
from tilecast.cli.render.terminal import note
from tilecast.errors import InputError, flag, unknown

# Each command's module in commands/, which has a function of the same name, and its section of the help.
# Only the command that runs is imported and built.
COMMANDS = {
    "attention": ("predictions", "One kernel"),
    "mla": ("predictions", "One kernel"),
    "gemm": ("predictions", "One kernel"),
    "occupancy": ("predictions", "One kernel"),
    "decode": ("predictions", "A whole model"),
    "prefill": ("predictions", "A whole model"),
    "memory": ("predictions", "A whole model"),
    "generate": ("predictions", "A whole model"),
    "simulate": ("simulate", "A whole model"),
    "compare": ("compare", "A whole model"),
    "diagnose": ("diagnose", "Your own profile"),
    "roofline": ("roofline", "Plots and reports"),
    "report": ("compare", "Plots and reports"),
    "predict": ("predict", "Tables and catalogues"),
    "gpus": ("catalogue", "Tables and catalogues"),
    "models": ("catalogue", "Tables and catalogues"),
    "validate": ("validate", "Measure and fit"),
    "calibrate": ("calibrate", "Measure and fit"),
    "refit": ("refit", "Measure and fit"),
}

HELP = """Predict what attention and LLM decoding cost on a GPU, and why.

Numbers and names take lists and ranges: 1,8,32 or 10..49 or 1k..128k:x2. Try:

tilecast decode llama-3.1-8b --gpu a100,h100,mi300x --context 4k"""

SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "token_normalize_func": lambda name: name.lower().replace("_", "-"),  # so a column's name works as a flag
}


class Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:  # the shell is completing a word
                return None
            raise unknown("command", cmd_name, COMMANDS)
        module, section = COMMANDS[cmd_name]
        single = typer.Typer(add_completion=False)
        single.command(cmd_name, rich_help_panel=section)(
            getattr(import_module(f"tilecast.cli.commands.{module}"), cmd_name)
        )
        return typer.main.get_command(single)


app = typer.Typer(cls=Commands, help=HELP, context_settings=SETTINGS)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tilecast {__version__}")
        raise typer.Exit


@app.callback()
def _tilecast(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    try:
        status = typer.main.get_command(app).main(arguments or ["--help"], "tilecast", standalone_mode=False)
        sys.stdout.flush()
    except (InputError, typer.TyperException) as error:
        note(f"error: {error.spelled(flag) if isinstance(error, InputError) else error.format_message()}")
        return BAD_INPUT
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    return status if isinstance(status, int) else 0
