"""The list of commands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import typer

from caudal.cli import exits, jobs, policy, serve, simulate, terms, transfer, usage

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


_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "The policy": (policy.init, policy.check, policy.explain, simulate.simulate),
    "Serving": (serve.serve,),
    "Callers": (usage.usage, terms.grant, terms.revoke, terms.plan, terms.reset, terms.ban, terms.unban),
    "Records": (terms.audit, transfer.export, transfer.import_),
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)
app.add_typer(jobs.app, name="jobs", rich_help_panel="Callers")
