from contextlib import ExitStack
from inspect import iscoroutinefunction
from types import SimpleNamespace

import httpx
import pytest
from django.core.management import call_command
from django.db import connections
from django.test import override_settings

from tests.frameworks import django_project
from tests.support.threads import serving_asgi, serving_wsgi


@pytest.fixture(scope="package")
def _servers():
    current = SimpleNamespace(app=None)
    with (
        serving_asgi(lambda *call: current.app(*call)) as asgi,
        serving_wsgi(lambda *call: current.app(*call)) as wsgi,
    ):
        yield current, asgi, wsgi


@pytest.fixture
def serve(_servers):
    """Puts an ASGI or WSGI app on a real server, and returns a client for it."""
    current, asgi_port, wsgi_port = _servers

    def start(app):
        current.app = app
        port = asgi_port if iscoroutinefunction(type(app).__call__) else wsgi_port
        # A connection for each request, as a server drops one after an exception.
        transport = httpx.HTTPTransport(verify=False, limits=httpx.Limits(max_keepalive_connections=0))
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=30)
        return clients.enter_context(client)

    with ExitStack() as clients:
        yield start


@pytest.fixture(scope="package", autouse=True)
def _users(tmp_path_factory):
    connections["default"].settings_dict["NAME"] = str(tmp_path_factory.mktemp("django") / "users.sqlite3")
    call_command("migrate", verbosity=0)
    for name in ("ann", "bob"):
        django_project.User.objects.create(username=name)
    yield
    connections.close_all()


@pytest.fixture(autouse=True)
def _settings_of_its_own():
    with override_settings():
        yield
