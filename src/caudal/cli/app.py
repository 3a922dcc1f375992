"""The list of commands."""

from __future__ import annotations

from typing import Annotated

import typer

from caudal.cli import exits, terms

app = typer.Typer(
    epilog=exits.HELP,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can show local variables, and so secrets
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"caudal {version('caudal')}")
        raise typer.Exit


@app.callback()
def caudal(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Keep one API customer from hurting the others. Start with `caudal init`."""


for command in (terms.grant, terms.revoke, terms.plan, terms.reset, terms.ban, terms.unban, terms.audit):
    app.command(rich_help_panel="Callers")(command)
