"""The `tilecast` command: parse, call, render."""

from tilecast.cli.app import main

__all__ = ["main"]
