"""The `tilecast` command: parse, call, render. Here, how the process starts and ends."""

import codecs
import gc
import io
import os
import signal
import sys
from typing import NoReturn

NO_OUTPUT, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main() -> NoReturn:
    usual = signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))  # nothing needs tidying yet
    gc.disable()  # what the imports make is never garbage, and scanning it is a tenth of a short run
    import tilecast.cli.render.respond  # noqa: F401, since every command needs it
    from tilecast.cli.app import run

    signal.signal(signal.SIGINT, usual)
    gc.freeze()
    gc.enable()
    sys.stderr = sys.stderr or io.StringIO()
    if sys.stdout is None:
        sys.exit("error: standard output is closed")
    codecs.register_error("tilecast.ascii", _in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Files and pipes get UTF-8 whatever the locale, so that users' text comes through whole.
            stream.reconfigure(
                encoding=stream.encoding if stream.isatty() else "utf-8", errors="tilecast.ascii"
            )
    try:
        sys.exit(run(sys.argv[1:]))
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails again
        where = error.filename or "cannot write the output"
        sys.exit(
            NO_OUTPUT if isinstance(error, BrokenPipeError) else f"error: {where}: {error.strerror or error}"
        )


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "u" if error.object[error.start] == "µ" else "?", error.start + 1
