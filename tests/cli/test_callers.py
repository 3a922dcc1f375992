import time

import pytest

from caudal.engine.keys import digest

KEY = "an-example-api-key"


def spend(app, limit, amount, **subject):
    assert app.admit(limit, cost=amount, **subject)


def test_a_grant_holds_on_the_next_request_and_keeps_the_usage(caudal, app):
    spend(app, "standard", 600, client="acme")
    assert not app.admit("standard", client="acme")
    assert caudal("grant standard 700 client=acme").out == "client=acme, standard: 700 (was no grant)\n"
    spend(app, "standard", 100, client="acme")
    assert not app.admit("standard", client="acme")

    assert caudal("revoke standard client=acme").out == "client=acme, standard: no grant (was 700)\n"
    assert app.usage(client="acme")["standard"].ceiling == 600
    assert "no change" in caudal("revoke standard client=acme").out


@pytest.mark.parametrize("written", ["12000", "12,000", "12_000"])
def test_a_grant_for_a_while(caudal, app, written):
    granted = caudal(f"grant standard {written} client=acme --for 7d --json").json["new"]
    assert granted == {"ceiling": 12000, "expires_at": pytest.approx(time.time() + 7 * 86400, abs=60)}


def test_a_grant_of_deadlines_alone_leaves_the_cap(caudal, app):
    assert "upload within 12h" in caudal("grant assembly workspace=acme --within upload=12h").out
    job = app.jobs.start("assembly", workspace="acme", region="eu")
    assert job.deadline - job.started_at == pytest.approx(12 * 3600)
    assert caudal("usage workspace=acme region=eu").row("assembly")[1:4] == ["1", "2", "1"]


def test_a_plan_reports_the_grant_that_overrides_it_and_can_be_cleared(caudal, app):
    caudal("grant standard 900 client=acme")
    said = caudal("plan enterprise client=acme").out
    assert "A grant overrides this plan: standard stays at 900" in said
    assert "evidence" not in said
    assert app.usage(client="acme")["evidence"].ceiling == 600

    assert caudal("plan --clear client=acme").out == "client=acme: the defaults (was plan enterprise)\n"
    assert app.usage(client="acme")["evidence"].ceiling == 60


def test_usage_and_reset(caudal, app):
    spend(app, "standard", 60, client="acme")
    spend(app, "evidence", 60, client="acme")
    assert caudal("usage client=acme").row("standard")[1:4] == ["60", "600", "540"]
    assert caudal("reset standard client=acme").out == "client=acme, standard: 0 used (was 60 used)\n"
    limits = caudal("usage client=acme --json").json["limits"]
    assert {name: use["used"] for name, use in limits.items()} == {"standard": 0, "evidence": 60}


def test_usage_with_no_subject_lists_the_heaviest_as_commands_take_them(caudal, app):
    assert "Nobody" in caudal("usage").out
    spend(app, "standard", 300, client="half")
    spend(app, "standard", 6, client="light")
    spend(app, "evidence", 60, **{"client@ip": "203.0.113.9"})
    listed = [line.split()[:5] for line in caudal("usage --top 2").out.splitlines()[2:]]
    assert listed == [
        ["client@ip=203.0.113.9", "evidence", "60", "60", "100%"],
        ["client=half", "standard", "300", "600", "50%"],
    ]
    caudal("reset evidence", listed[0][0])
    assert [caller["subject"]["client"] for caller in caudal("usage --json").json["callers"]] == ["half", "light"]


def test_ban_and_unban(caudal, app):
    assert "banned until" in caudal("ban ip=203.0.113.9 --for 1h").out
    assert app.admit("tokens", ip="203.0.113.9").retry_after == pytest.approx(3600, abs=60)
    assert app.admit("tokens", ip="203.0.113.10")
    assert "is banned" in caudal("usage ip=203.0.113.9").out
    assert "not banned" in caudal("unban ip=203.0.113.9").out
    assert app.admit("tokens", ip="203.0.113.9")


def test_changes_are_audited_as_this_users(caudal, app, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "ana")
    for command in ("grant standard 900 client=acme", "ban client=other", "grant standard 950 client=acme"):
        caudal(command)
    changes = caudal("audit client=acme --json").json["changes"]
    assert [change["new"]["ceiling"] for change in changes] == [900, 950]
    assert all(change["origin"].startswith("cli ana@") for change in changes)
    assert "950 (was 900)" in caudal("audit --last 1").out


def test_an_api_key_is_named_by_itself_or_its_digest_and_never_shown(caudal, app):
    spend(app, "partners", 2, key=KEY)
    for command in ("grant partners 9", "usage", "usage --json", "explain GET /partners/x", "audit", "ban"):
        said = caudal(command, f"key={KEY}").out
        assert digest(KEY) in said
        assert KEY not in said
    assert caudal(f"usage key={digest(KEY)}").row("partners")[1:3] == ["2", "9"]


@pytest.mark.parametrize(
    "command",
    ["usage {}", "usage {}==", "grant partners key={}", "revoke key={}", "plan key={}", "explain key={}"],
)
def test_a_key_in_the_wrong_place_is_not_repeated(caudal, app, command):
    result = caudal(command.format(KEY))
    assert result.status == 2
    assert KEY not in result.out + result.err


def test_a_callers_id_stays_text(caudal, app):
    sly = "[red]x[/red]:smile:\x1b[2J\x9b\n\u202e"
    spend(app, "standard", 1, client=sly)
    for result in (caudal("usage"), caudal("ban", f"client={sly}"), caudal("audit")):
        assert r"client=[red]x[/red]:smile:\x1b[2J\x9b\n\u202e" in result.out
    listing = caudal("usage --json")
    assert listing.out.isascii()
    assert listing.json["callers"][0]["subject"] == {"client": sly}


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("grant standrd 900 client=acme", 'Did you mean "standard"?'),
        ("grant standard 9.5 client=acme", "whole number"),
        ("grant standard 900", "Give client=..."),
        ("grant standard 900 clinet=acme", 'Did you mean "client"?'),
        ("grant standard 900 client=acme --for soon", "is not a duration"),
        ("grant standard 900 client=a client=b", "given twice"),
        ("grant assembly workspace=acme --within uplod=1h", 'Did you mean "upload"?'),
        ("plan gold client=acme", "Choose from: enterprise"),
        ("ban", "needs a subject"),
        ("ban ip=nowhere", "is not one IP address"),
        ("ban duration=1h", "no dimension 'duration'"),
    ],
)
@pytest.mark.parametrize("store", ["store"])
def test_a_mistake_is_one_line_with_the_fix_and_changes_nothing(caudal, app, command, advice):
    result = caudal(command)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert advice in result.err
    assert not list(app.changes())


def test_jobs_are_listed_newest_first_and_filtered(caudal, app):
    first, second, third = (app.jobs.start("assembly", workspace=name, region="eu") for name in "aab")
    app.jobs.finish(first.id)

    def listed(command):
        return [job["id"] for job in caudal(f"{command} --json").json["jobs"]]

    assert listed("jobs") == listed("jobs list --kind assembly") == [third.id, second.id, first.id]
    assert listed("jobs workspace=a --state running") == [second.id]
    assert caudal("jobs").row(first.id)[1:6] == ["assembly", "workspace=a", "region=eu", "finished", "upload"]
    assert "older ones" in caudal("jobs --last 2").out
    assert "older ones" not in caudal("jobs --last 3").out


def test_cancelling_frees_the_slot_unless_an_id_is_wrong(caudal, app):
    running, done = (app.jobs.start("assembly", workspace="acme", region="eu") for _ in range(2))
    app.jobs.finish(done.id)
    assert caudal("jobs cancel", running.id, "no-such-job").status == 1
    assert app.jobs.get(running.id).state == "running"
    said = caudal("jobs cancel", running.id, done.id).out
    assert said == f"Job {running.id} is cancelled.\nJob {done.id} had already finished.\n"
    assert app.usage(workspace="acme", region="eu")["assembly"].used == 0
    caudal("jobs cancel", running.id)
    assert [change["new"]["job"] for change in caudal("audit --json").json["changes"]] == [running.id]
