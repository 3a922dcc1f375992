"""The `caudal` command. Commands import what they need when they run, so that each starts quickly."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from caudal.cli.app import app
from caudal.cli.exits import exit_code_for
from caudal.cli.output import printable
from caudal.errors import CaudalError


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="caudal")
    except (CaudalError, OSError) as error:
        about_file = isinstance(error, OSError) and error.filename
        message = f"{about_file}: {error.strerror}." if isinstance(error, OSError) and about_file else str(error)
        print(f"caudal: {printable(message)}", file=sys.stderr)
        sys.exit(exit_code_for(error))
