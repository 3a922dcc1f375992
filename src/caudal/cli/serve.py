"""`caudal serve`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from caudal.cli.options import PolicyOption, policy_path
from caudal.errors import CallError, needs_extra

LOOPBACK = "127.0.0.1"


def serve(
    upstream: Annotated[
        str | None, typer.Option(metavar="URL", help="Be a gateway to this service, like http://127.0.0.1:3000.")
    ] = None,
    app: Annotated[str | None, typer.Option(metavar="MODULE:APP", help="Run this ASGI or WSGI app.")] = None,
    decide: Annotated[bool, typer.Option("--decide", help="Decide for nginx, Caddy or Traefik.")] = False,
    policy: PolicyOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 or :: for all.")] = LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes, which share their counts.")] = 1,
    admin_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Metrics, API and dashboard. Needs CAUDAL_ADMIN_TOKEN.")
    ] = None,
    admin_host: Annotated[str, typer.Option(help="The address of the admin port.")] = LOOPBACK,
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="Serve HTTPS with this PEM chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its key, if in another file.")] = None,
    header_timeout: Annotated[float, typer.Option(min=0.1, help="Seconds for a caller to send its headers.")] = 10,
    stall_timeout: Annotated[
        float, typer.Option(min=0.1, max=86400, help="Seconds that either side may stall.")
    ] = 60,
    drain_timeout: Annotated[int, typer.Option(min=0, help="Seconds for requests to end after SIGTERM.")] = 30,
) -> None:
    """Enforce the policy as a gateway, around a Python app, or for the proxy that you already run."""
    if [bool(upstream), bool(app), decide].count(True) != 1:
        raise CallError("Choose one of --upstream URL, --app module:app and --decide.")
    if tls_key and not tls_cert:
        raise CallError("--tls-key needs --tls-cert.")
    if port and admin_port == port:
        raise CallError("--admin-port must differ from --port.")
    with needs_extra("server"):
        from caudal.server.settings import Settings
        from caudal.server.supervisor import run

    run(
        Settings(
            policy=policy_path(policy),
            upstream=upstream,
            app=app,
            host=host,
            port=port,
            workers=workers,
            admin_host=admin_host,
            admin_port=admin_port,
            tls_cert=tls_cert,
            tls_key=tls_key,
            header_timeout_s=header_timeout,
            stall_timeout_s=stall_timeout,
            drain_timeout_s=drain_timeout,
        )
    )
