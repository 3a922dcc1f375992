import copy
import math
import pickle
import subprocess
import sys

import aiohttp
import httpx
import httpx2
import pytest
import requests
from requests.adapters import HTTPAdapter

from caudal import client
from tests.client.servers import refusal, reply


def test_importing_loads_no_http_library():
    libraries = {"requests", "urllib3", "httpx", "httpx2", "aiohttp", "http_sf"}
    code = f"import sys, caudal.client; print(sorted({libraries} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("factory", "missing", "fix"),
    [
        (client.requests_session, "requests", '"caudal[client]"'),
        (client.httpx_async_client, "httpx", '"caudal[client]"'),
        (client.aiohttp_session, "http_sf", '"caudal[client]"'),
        (client.aiohttp_session, "aiohttp", "aiohttp"),
        (client.httpx2_client, "httpx2", "httpx2"),
    ],
)
def test_a_missing_library_says_what_to_install(monkeypatch, factory, missing, fix):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ImportError) as raised:
        factory()
    assert str(raised.value).endswith(f"pip install {fix}")


def test_each_client_is_its_librarys_own(connect):
    caller = connect()
    expected = {
        "requests_session": requests.Session,
        "httpx_client": httpx.Client,
        "httpx_async_client": httpx.AsyncClient,
        "httpx2_client": httpx2.Client,
        "httpx2_async_client": httpx2.AsyncClient,
        "aiohttp_session": aiohttp.ClientSession,
    }
    assert isinstance(caller.client, expected[caller.name])


@pytest.mark.parametrize("options", [{"max_attempts": 0}, {"max_wait": -1}, {"max_wait": math.nan}])
def test_a_senseless_bound_is_rejected(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        client.requests_session(**options)


def test_a_mounted_adapter_is_still_paced(serve):
    server = serve(refusal(), reply())
    with client.requests_session() as session:
        session.mount("http://", HTTPAdapter(max_retries=2))
        assert session.get(server.url).ok
        assert session.get_adapter(server.url).max_retries.total == 2


def test_a_setting_made_through_get_adapter_holds():
    with client.requests_session() as session:
        session.get_adapter("https://api.example").max_retries = 3
        assert session.adapters["https://"].max_retries == 3


@pytest.mark.parametrize("duplicate", [copy.copy, lambda session: pickle.loads(pickle.dumps(session))])
def test_a_copied_or_pickled_session_keeps_its_options(serve, duplicate):
    server = serve(refusal(0.001))
    with client.requests_session(max_attempts=2) as original, duplicate(original) as session:
        assert session.get(server.url).status_code == 429
    assert len(server.seen) == 2


def test_httpx_keeps_its_environment_proxies_and_its_own_settings(serve, monkeypatch):
    proxy, target = serve(refusal(), reply()), serve(reply(500))
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    with client.httpx_client(base_url=target.url) as paced:
        assert paced.get("/x").status_code == 200
    assert [request.path for request in proxy.seen] == [f"{target.url}/x"] * 2


def test_clients_can_share_what_they_learn(serve):
    server, pacer, waits = serve(reply(RateLimit='"standard";r=0;t=1')), client.Pacer(), []
    for _ in range(2):
        with client.requests_session(pacer=pacer, on_wait=waits.append) as session:
            session.get(server.url)
    assert [wait.limits for wait in waits] == [("standard",)]
    assert server.seen[1].at - server.seen[0].at >= 1
