"""The examples in the docs, each run by its framework's own server."""

import re
import sys

import httpx
import pytest

from tests.support.manual import ROOT
from tests.support.processes import free_port, running

FILE = re.compile(r"```\w+\n# (\w+\.\w+)\n(.*?)```", re.DOTALL)

UVICORN = "uvicorn app:app --port {port}"
FLASK = "flask run --port {port}"
DJANGO = "django runserver --noreload --settings settings 127.0.0.1:{port}"
SERVERS = {
    "frameworks.md": {
        "FastAPI": UVICORN,
        "Flask": FLASK,
        "Django": DJANGO,
        "Django REST framework": DJANGO,
        "Any ASGI or WSGI app": UVICORN,
    },
    "migrating.md": {"From slowapi": UVICORN, "From Flask-Limiter": FLASK, "From django-ratelimit": DJANGO},
}


def examples_in(page):
    """Each section that has files, with those that it takes over from the sections before it."""
    files = {}
    for section in (ROOT / "docs" / page).read_text().split("\n## "):
        files = files | (own := dict(FILE.findall(section)))
        if own.keys() - {"caudal.toml"}:
            title = section.partition("\n")[0]
            yield pytest.param(files, SERVERS[page][title], id=title)


@pytest.mark.parametrize(("files", "server"), [example for page in SERVERS for example in examples_in(page)])
def test_the_example_limits_its_search(files, server, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    port = free_port()
    with (
        running([sys.executable, "-m", *server.format(port=port).split()], port, cwd=tmp_path) as process,
        httpx.Client(
            headers={"x-key": "key-1", "accept": "application/json"}, trust_env=False, timeout=30
        ) as client,
    ):
        # Enough for two windows, as a minute may end on the way.
        responses = [client.get(f"http://127.0.0.1:{port}/api/search") for _ in range(21)]
        assert [response.status_code for response in responses[:10]] == [200] * 10, process.output()
    assert '"standard";q=600' in responses[0].headers["ratelimit-policy"]
    refusal = next(response for response in responses if response.status_code == 429)
    assert refusal.json()["violated-policies"] == ["search"]
