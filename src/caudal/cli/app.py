"""The list of commands."""

from __future__ import annotations

import click

from caudal.cli import exits, jobs, policy, serve, simulate, terms, transfer, usage


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrder,
    commands=[
        *(policy.init, policy.check, policy.explain, simulate.simulate, serve.serve),
        *(usage.usage, terms.grant, terms.revoke, terms.plan, terms.reset, terms.ban, terms.unban, jobs.jobs),
        *(terms.audit, transfer.export, transfer.import_),
    ],
    epilog=exits.HELP,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 115},
)
@click.version_option(package_name="caudal", message="caudal %(version)s")
def app() -> None:
    """Keep one API customer from hurting the others. Start with `caudal init`."""


for command in app.commands.values():
    command.short_help = (command.help or "").partition("\n")[0]  # click would cut it short
