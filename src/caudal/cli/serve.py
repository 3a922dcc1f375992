"""`caudal serve`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from caudal.cli.options import FILE, policy_option
from caudal.errors import CallError, needs_extra

F = TypeVar("F", bound=Callable[..., None])

_LOOPBACK = "127.0.0.1"
_PORT = click.IntRange(0, 65535)


def _seconds_option(name: str, kind: click.ParamType[Any], default: int, until: str) -> Callable[[F], F]:
    parameter = name.removeprefix("--").replace("-", "_") + "_s"
    return click.option(name, parameter, type=kind, metavar="N", default=default, help=f"Seconds {until}.")


@click.command
@click.option("--upstream", metavar="URL", help="Be a gateway to this service, like http://127.0.0.1:3000.")
@click.option("--app", metavar="MODULE:APP", help="Run this ASGI or WSGI app.")
@click.option("--decide", is_flag=True, help="Decide for nginx, Caddy or Traefik.")
@policy_option
@click.option("--host", default=_LOOPBACK, help="The address to listen on; 0.0.0.0 or :: for all.")
@click.option("--port", type=_PORT, metavar="N", default=8000, help="The port to listen on.")
@click.option("--workers", type=click.IntRange(1, 256), metavar="N", default=1, help="They share their counts.")
@click.option("--admin-port", type=_PORT, metavar="N", help="Metrics, API, dashboard. Needs CAUDAL_ADMIN_TOKEN.")
@click.option("--admin-host", default=_LOOPBACK, help="The address of the admin port.")
@click.option("--tls-cert", type=FILE, metavar="FILE", help="Serve HTTPS with this PEM chain.")
@click.option("--tls-key", type=FILE, metavar="FILE", help="Its key, if in another file.")
@_seconds_option("--header-timeout", click.FloatRange(0.1), 10, "for a caller to send its headers")
@_seconds_option("--stall-timeout", click.FloatRange(0.1, 86400), 60, "that either side may stall")
@_seconds_option("--drain-timeout", click.IntRange(0), 30, "for requests to end after SIGTERM")
def serve(decide: bool, **settings: Any) -> None:
    """Enforce the policy as a gateway, around a Python app, or for the proxy that you already run."""
    if [bool(settings["upstream"]), bool(settings["app"]), decide].count(True) != 1:
        raise CallError("Choose one of --upstream URL, --app module:app and --decide.")
    if settings["tls_key"] and not settings["tls_cert"]:
        raise CallError("--tls-key needs --tls-cert.")
    if settings["port"] and settings["admin_port"] == settings["port"]:
        raise CallError("--admin-port must differ from --port.")
    with needs_extra("server"):
        from caudal.server.settings import Settings
        from caudal.server.supervisor import run

    run(Settings(**settings))
