import gzip
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.conftest import START
from tests.simulate.lines import combined, nginx_json

SLY = "<script>alert(1)</script>[red]\x1b[2J"
COMMAND = [sys.executable, "-m", "caudal", "simulate", "--json"]


@pytest.fixture(autouse=True)
def log(tmp_path, policy_file):
    policy_file("""
        limits.standard = { rate = "2/minute", per = "client", match = "/**" }
        limits.unused = { rate = "2/minute", per = "ip", match = "/unused" }
        limits.exports = { concurrent = 1, per = "client", match = "/**" }
    """)
    lines = [*(combined(second, user="acme") for second in range(5)), *[nginx_json(9, client=SLY)] * 3, "junk"]
    (tmp_path / "access.log").write_text("".join(lines))
    return tmp_path / "access.log"


def test_the_report_in_words_and_the_store_is_left_alone(caudal):
    result = caudal("simulate access.log")
    assert result.out.startswith("4 of 8 requests (50.00%) would have been refused, from 2027-01-15 08:00:00Z")
    assert result.row("standard") == ["standard", "2/1m", "8", "4", "2", "3/5/5", "5", "5"]
    assert result.row("client=acme")[1:4] == ["3", "2027-01-15", "08:00:02Z"]
    assert "Cannot judge exports" in result.out
    assert "line 9 of access.log: junk" in result.out
    assert r"[red]\x1b[2J" in result.out
    assert not Path(".caudal").exists()


def test_each_refusal_can_be_written_out(caudal):
    caudal("simulate access.log --refusals refused.jsonl")
    written = list(map(json.loads, Path("refused.jsonl").read_text().splitlines()))
    assert [refusal["line"] for refusal in written] == [3, 4, 5, 8]
    assert written[0] == {"log": "access.log", "line": 3, "at": START + 2, "refused_by": ["standard"]}


def test_the_page_has_charts_loads_nothing_and_keeps_ids_as_text(caudal):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            assert not {"src", "href"} & dict(attributes).keys()

        def handle_data(self, data):
            texts.append(data)

    tags, texts = [], []
    assert [caudal("simulate access.log --html page.html").status for _ in range(2)] == [0, 0]
    Page().feed(Path("page.html").read_text())
    assert (tags.count("svg"), tags.count("script")) == (5, 0)
    assert r"client=<script>alert(1)</script>[red]\x1b[2J" in texts


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("simulate access.log --html access.log", 2, "not an earlier report"),
        ("simulate --refusals access.log", 2, "not an earlier report"),
        ("simulate access.log --html nowhere/page.html", 2, "no folder nowhere"),
        ("simulate access.log --html out --refusals ./out", 2, "the same file"),
        ("simulate access.log ./access.log", 2, "named twice"),
        ("simulate missing.log", 1, "missing.log: No such file"),
        ("simulate caudal.toml", 1, "no line can be replayed"),
    ],
)
def test_a_mistake_is_named_and_costs_no_log(caudal, log, command, status, message):
    before = log.read_bytes()
    result = caudal(command)
    assert (result.status, log.read_bytes()) == (status, before)
    assert message in result.err


def test_gzip_on_standard_input(log):
    run = subprocess.run(COMMAND, input=gzip.compress(log.read_bytes()), cwd=log.parent, capture_output=True)
    report = json.loads(run.stdout)
    assert (report["requests"], report["refused"], report["skipped"], run.stderr) == (8, 4, 1, b"")


def test_an_id_that_the_terminal_cannot_encode_is_escaped(log):
    lines, ascii_only = combined(user="jos\xe9").encode() * 3, os.environ | {"PYTHONIOENCODING": "ascii"}
    run = subprocess.run(COMMAND[:-1], input=lines, cwd=log.parent, env=ascii_only, capture_output=True)
    assert rb"client=jos\xe9" in run.stdout


def test_a_terminal_gets_a_progress_bar_beside_the_json(log):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    run = subprocess.run([*COMMAND, log], cwd=log.parent, env=environment, stdout=subprocess.PIPE, stderr=terminal)
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as output, suppress(OSError):  # Linux ends a terminal with an error
        while part := output.read(4096):
            shown += part
    assert json.loads(run.stdout)["requests"] == 8
    assert b"8 requests" in shown
    assert b"100%" in shown
