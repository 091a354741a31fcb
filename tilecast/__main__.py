"""`python -m tilecast` is the `tilecast` command."""

from tilecast.cli import main

main()
