"""The `caudal` command. Commands import what they need when they run, so that each starts quickly."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from io import TextIOWrapper

from caudal.cli.app import app
from caudal.cli.exits import exit_code_for
from caudal.cli.output import printable
from caudal.errors import CaudalError


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a caller's id need not fit the terminal's encoding
    try:
        app(arguments, prog_name="caudal")
    except (CaudalError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}."
        print(f"caudal: {printable(message)}", file=sys.stderr)
        sys.exit(exit_code_for(error))
