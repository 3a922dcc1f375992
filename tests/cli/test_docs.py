"""Every command that docs/cli.md shows."""

import re

import pytest

from tests.support.manual import ROOT, examples, run

PAGE = "docs/cli.md"


def test_the_table_of_commands(caudal, app, tmp_path):
    table = (ROOT / PAGE).read_text().partition("## Exit status")[0]
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    # The others need more than the table gives, and are run below or from their own pages.
    commands = [c for c in re.findall(r"`(.*?)`", first_cells) if not re.match("init|serve|import|jobs cancel", c)]
    (tmp_path / "access.log").write_text(
        '203.0.113.9 - acme [10/Oct/2026:13:55:36 +0000] "GET /api HTTP/1.1" 200 2'
    )
    assert {command: result.err for command in commands if (result := caudal(command)).status} == {}
    assert [change["action"] for change in caudal("audit --json").json["changes"]] == [
        *("grant", "revoke", "plan", "reset", "ban", "unban")
    ]


def test_check_prints_what_is_shown_for_a_first_policy(caudal, tmp_path):
    [shown] = examples(PAGE, "console", {"/srv/shop": str(tmp_path)})
    caudal("init")
    assert f"$ caudal check {caudal('check').out}".split() == shown.split()


@pytest.mark.parametrize("store", ["embedded"], indirect=True)
def test_the_examples_run(app, shared_redis, tmp_path):
    job = app.jobs.start("assembly", workspace="acme", region="eu")
    stand_ins = {"5f2c9e41d07b4a6c8e13b2a9c4d7f068": job.id, "redis://localhost:6379/0": shared_redis.url}
    for command in "".join(examples(PAGE, "sh", stand_ins)).splitlines():
        run(command, tmp_path)
    assert job.id in run(f"CAUDAL_STORE={shared_redis.url} caudal jobs --state cancelled", tmp_path)
