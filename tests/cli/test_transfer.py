import io
import json
import subprocess
import sys
from base64 import b64encode
from hashlib import sha256
from pathlib import Path

import pytest

from caudal import Refused
from caudal.limiter.transfer import BadExport, export_to, import_from
from tests.support.redis_servers import cluster, cluster_url

POLICY = """
store_timeout = "10s"
[limits]
minute = { rate = "600/minute", per = "client" }
month = { rate = "1000/month", per = "client" }
[jobs.assembly]
running = 2
per = "workspace"
phases = [{ name = "run", within = "1h" }]
[plans.enterprise]
minute = 6000
"""


def exported(limiter):
    file = io.BytesIO()
    export_to(limiter, file)
    return file.getvalue()


def imported(limiter, content, **options):
    return import_from(limiter, io.BytesIO(content), "backup", **options)


def entries(limiter):
    return sorted(exported(limiter).splitlines()[1:-1])


def running(limiter):
    return limiter.usage(workspace="acme")["assembly"].used


@pytest.fixture
def old(limiter_for, tmp_path):
    limiter = limiter_for(POLICY, store=tmp_path / "old")
    limiter.grant("month", 2000, client="acme", duration="7d")
    limiter.set_plan("enterprise", client="acme")
    limiter.ban(client="mallory")
    limiter.admit("minute", "month", cost=500, client="acme")
    limiter.jobs.finish(limiter.jobs.start("assembly", id="done", workspace="acme").id)
    limiter.jobs.start("assembly", id="first", idempotency_key="once", data={"n": 1}, workspace="acme")
    limiter.jobs.start("assembly", id="second", workspace="acme")
    return limiter


@pytest.fixture
def new(limiter_for):
    return limiter_for(POLICY)


def test_all_that_is_worth_keeping_moves(old, new, clock):
    summary = imported(new, exported(old))
    assert summary.moved == {"terms": 2, "jobs": 3, "idempotency_keys": 1, "changes": 3, "quotas": 1}

    usage = new.usage(client="acme")
    assert (usage["month"].used, usage["month"].ceiling) == (500, 2000)
    assert (usage["minute"].used, usage["minute"].ceiling) == (0, 6000)
    assert new.admit("minute", client="mallory").refused_by == ("ban",)
    assert sorted(change.action for change in new.changes()) == ["ban", "grant", "import", "plan"]
    assert new.jobs.start("assembly", idempotency_key="once", workspace="acme") == old.jobs.get("first")
    with pytest.raises(Refused):
        new.jobs.start("assembly", workspace="acme")
    new.jobs.finish("first")
    assert running(new) == 1
    clock.advance(7 * 86400)
    assert (running(new), new.usage(client="acme")["month"].ceiling) == (0, 1000)


def test_there_and_back_loses_nothing(old, new, limiter_for, tmp_path):
    for number in range(300):
        old.admit("month", cost=number + 1, client=f"caller {number} \N{SNOWMAN}{{x}}")
    imported(new, exported(old))
    back = limiter_for(POLICY, store=tmp_path / "back")
    imported(back, exported(new))
    assert len(entries(old)) == 310
    assert set(entries(old)) < set(entries(back))


@pytest.mark.parametrize("store", [None])
def test_a_redis_cluster_takes_it_too(old, limiter_for):
    for number in range(50):
        old.jobs.start("assembly", workspace=number)
        old.admit("month", client=number)
    with cluster() as nodes:
        new = limiter_for(POLICY, store=cluster_url(nodes))
        imported(new, exported(old))
        assert set(entries(old)) < set(entries(new))
        assert running(new) == 2


def test_importing_twice_changes_nothing(old, new):
    imported(new, exported(old))
    before = entries(new)
    again = imported(new, exported(old))
    assert (any(again.moved.values()), again.unchanged, again.kept) == (False, 10, 0)
    assert (entries(new), running(new)) == (before, 2)


@pytest.mark.parametrize(("overwrite", "used", "ceiling"), [(False, 600, 3000), (True, 500, 2000)])
def test_what_happened_since_stands_unless_overwritten_but_no_job_is_revived(old, new, overwrite, used, ceiling):
    imported(new, exported(old))
    new.grant("month", 3000, client="acme")
    new.admit("month", cost=100, client="acme")
    new.jobs.cancel("first")
    imported(new, exported(old), overwrite=overwrite)
    month = new.usage(client="acme")["month"]
    assert (month.used, month.ceiling) == (used, ceiling)
    assert (new.jobs.get("first").state, running(new)) == ("cancelled", 1)


def test_a_few_calls_on_the_new_store_do_not_wipe_out_a_months_usage(old, new):
    new.admit("month", client="acme")
    imported(new, exported(old))
    assert new.usage(client="acme")["month"].used == 500


def test_an_old_backup_brings_back_nothing_that_has_run_out(old, new, clock):
    backup = exported(old)
    clock.advance(31 * 86400)
    assert imported(new, backup).moved == {"terms": 2, "jobs": 0, "idempotency_keys": 0, "changes": 3, "quotas": 0}
    assert new.usage(client="acme")["month"].source == "default"


def test_usage_of_a_quota_that_has_changed_its_period_is_reported(old, limiter_for):
    assert imported(limiter_for(POLICY.replace("1000/month", "1000/week")), exported(old)).unknown == 1


def test_a_file_that_went_through_windows_is_the_same(old, new):
    imported(new, b"\xef\xbb\xbf" + exported(old).replace(b"\n", b"\r\n") + b"\r\n")
    assert set(entries(old)) < set(entries(new))


def test_a_cut_or_changed_file_changes_nothing(old, new):
    for number in range(200):  # more than an import applies at once
        old.admit("month", client=number)
    whole = exported(old)
    lines = whole.splitlines(keepends=True)
    damaged = [whole[:end] for end in range(0, len(whole) - 1, 211)]
    damaged += [b"".join(lines[:-1]), b"".join(lines[:3] + lines[4:]), whole + lines[1], b"x" * (4 << 20)]
    damaged += [whole.replace(b",500,", b",400,")]
    for content in damaged:
        with pytest.raises(BadExport, match=r"^backup: .* Nothing was imported"):
            imported(new, content)
    assert entries(new) == []


def test_a_newer_format_is_named(old, new):
    with pytest.raises(BadExport, match="has format 2"):
        imported(new, exported(old).replace(b'"version":1', b'"version":2'))


@pytest.mark.parametrize(("key", "value"), [(b"\x00format", b"9"), (b"\xffclient=acme", b'{"grants": 7}')])
def test_a_record_that_would_break_the_store_is_refused_even_with_a_right_checksum(new, key, value):
    record = {"type": "record", "key": b64encode(key).decode(), "value": b64encode(value).decode()}
    lines = [json.dumps({"type": "caudal-export", "version": 1}), json.dumps(record | {"expires_us": 2**52})]
    lines.append(json.dumps({"type": "end", "sha256": sha256("".join(lines).encode()).hexdigest()}))
    with pytest.raises(BadExport, match="line 2"):
        imported(new, "\n".join(lines).encode())


def test_a_backup_is_private_and_is_never_overwritten(caudal, app):
    app.grant("standard", 900, client="acme")
    assert caudal("export backup").out == "Exported 1 caller record, 1 audit line to backup.\n"
    assert Path("backup").stat().st_mode & 0o777 == 0o600
    app.revoke("standard", client="acme")
    assert caudal("export backup").status == 1
    assert caudal("import caudal.toml").status == 1
    assert caudal("import backup --json").json["moved"]["terms"] == 1
    assert app.usage(client="acme")["standard"].ceiling == 900
    assert "import" in caudal("audit").out


def test_export_pipes_into_import(caudal, app, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("CAUDAL_STORE", "old")
        caudal("grant standard 900 client=acme")
    pipeline = 'CAUDAL_STORE=old "$0" -m caudal export | "$0" -m caudal import'
    subprocess.run(["sh", "-c", pipeline, sys.executable], check=True)
    assert app.usage(client="acme")["standard"].ceiling == 900
