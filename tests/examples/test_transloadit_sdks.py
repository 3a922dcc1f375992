"""Transloadit's own SDKs, unmodified, against the example on loopback. Their default is an outside host.

Each tells one story. A workspace's only slot is taken by an assembly whose upload never comes. The next
creation is refused, waits out `retryIn`, and succeeds, as the first has expired meanwhile.
"""

import json
import logging
import os
import re
import subprocess
import time
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import pytest
from transloadit.client import Transloadit

from tests.examples.callers import new_name
from tests.support.processes import program

NODE_SDK = "transloadit@4.7.4"
RETRY_IN_S = 2


@pytest.fixture(scope="session")
def node_sdk():
    """The folder that it is installed in."""
    folder = Path(__file__).parents[2] / ".tools" / NODE_SDK
    if not (installed := folder / "installed").exists():
        folder.mkdir(parents=True, exist_ok=True)
        options = ["--no-save", "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(
            [program("npm", "it comes with Node.js"), "install", "--prefix", folder, *options, NODE_SDK],
            check=True,
        )
        installed.touch()
    return folder


@pytest.fixture
def capped(assembly_limiter):
    workspace = new_name()
    assembly_limiter.grant("assembly", 1, within={"upload": RETRY_IN_S}, workspace=workspace)
    return workspace


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "photo.raw").write_bytes(os.urandom(100_000))
    return tmp_path / "photo.raw"


def packed(server, assembly, name):
    with server.client() as http:
        return ZipFile(BytesIO(http.get(assembly["archive_url"]).content)).read(name)


def test_the_python_sdk(assembly_server, capped, photo, caplog):
    sdk = Transloadit(capped, assembly_server.secret, service=assembly_server.url)
    stalled = sdk.request.post("/assemblies", extra_data={"tus_num_expected_upload_files": 1}).data
    began = time.monotonic()
    with caplog.at_level(logging.DEBUG, "urllib3"):
        second = sdk.new_assembly().create()
    assert time.monotonic() - began >= RETRY_IN_S
    assert re.findall(r'"POST /assemblies HTTP/1.1" (\d+)', caplog.text) == ["429", "200"]
    assert second.data["ok"] == "ASSEMBLY_EXECUTING"
    expired = sdk.get_assembly(stalled["assembly_id"])
    assert (expired.status_code, expired.data["error"]) == (200, "ASSEMBLY_EXPIRED")

    sdk = Transloadit(new_name(), assembly_server.secret, service=assembly_server.url)
    for resumable in (True, False):
        with photo.open("rb") as file:
            assembly = sdk.new_assembly()
            assembly.add_file(file)
            uploaded = assembly.create(wait=True, resumable=resumable).data
        assert packed(assembly_server, uploaded, photo.name) == photo.read_bytes()


def test_the_node_sdk(assembly_server, node_sdk, capped, photo):
    story = Path(__file__).with_name("sdk_story.mjs")
    run = subprocess.run(
        [program("node", "see nodejs.org"), story, assembly_server.url, capped, new_name(), photo],
        cwd=node_sdk,
        env=assembly_server.environment | {"DEBUG": "transloadit:warn"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.returncode == 0, run.stderr
    saw = json.loads(run.stdout)
    assert re.findall(r"retrying request in approximately (\d+) seconds", run.stderr) == [str(RETRY_IN_S)]
    assert saw["seconds"] >= RETRY_IN_S
    assert saw["second"]["ok"] == "ASSEMBLY_EXECUTING"
    assert saw["expired"]["error"] == "ASSEMBLY_EXPIRED"
    assert packed(assembly_server, saw["uploaded"], photo.name) == photo.read_bytes()
    assert saw["replayed"]["parent_id"] == saw["uploaded"]["assembly_id"]
    assert saw["cancelled"]["ok"] == "ASSEMBLY_CANCELED"
