import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from caudal import Limiter, Policy
from caudal.cli.app import app as commands
from caudal.testing import ManualClock
from tests.cli.conftest import POLICY
from tests.support.processes import free_port


def test_init_writes_a_policy_that_works(caudal):
    assert caudal("init").status == 0
    assert [finding["level"] for finding in caudal("check --json").json["findings"]] == ["ok"]
    with Limiter(clock=ManualClock()) as limiter:
        assert sum(limiter.admit("standard", ip="203.0.113.9").allowed for _ in range(601)) == 600


def test_what_init_leaves_in_comments_works_too(caudal):
    caudal("init")
    policy = Policy.parse(re.sub(r"(?m)^# (?=\[|\w+ = )", "", Path("caudal.toml").read_text()))
    assert all([policy.store, policy.trusted_proxies, policy.identities, policy.plans])


def test_init_never_overwrites(caudal):
    Path("mine.toml").write_text("# mine")
    result = caudal("init --policy mine.toml")
    assert (result.status, Path("mine.toml").read_text()) == (1, "# mine")
    assert "mine.toml exists" in result.err


def test_the_policy_comes_from_the_option_then_the_environment_then_this_folder(caudal, monkeypatch):
    for name in ("caudal", "environment", "option"):
        Path(f"{name}.toml").write_text(f'limits.{name} = {{ rate = "1/s", per = "ip" }}')

    def used(options=""):
        return caudal(f"check --no-store --json {options}").json["limits"][0]["name"]

    assert used() == "caudal"
    monkeypatch.setenv("CAUDAL_POLICY", "environment.toml")
    assert (used(), used("--policy option.toml")) == ("environment", "option")
    assert not Path(".caudal").exists()


def test_a_wrong_or_missing_policy_is_one_line_and_status_3(caudal):
    missing = caudal("check")
    assert missing.status == 3
    assert "caudal init" in missing.err
    Path("caudal.toml").write_text('limits.evidence = { rate = "60/mintue", per = "ip" }')
    wrong = caudal("check")
    assert (wrong.status, wrong.err.count("\n")) == (3, 1)
    assert wrong.err.startswith('caudal: caudal.toml: limits.evidence.rate: "60/mintue" has no known period.')


@pytest.mark.parametrize(
    ("line", "cause"),
    [('per =\xa0"ip"', "a no-break space"), ("per = \u201cip\u201d", "a left double quotation mark")],
)
def test_a_character_pasted_from_a_web_page_is_named(caudal, policy_file, line, cause):
    policy_file(f'[limits.standard]\r\n{line}\r\nrate = "1/s"')
    assert cause in caudal("check").err


def test_check_lists_all_that_middleware_could_not_enforce(caudal, policy_file):
    policy_file("""
        identity.client = { jwt_claim = "sub", secret_env = "A_VARIABLE_THAT_IS_NOT_SET" }
        limits.teams = { rate = "5/s", per = "team", match = ["/teams/{team}", "/other"] }
        limits.users = { rate = "5/s", per = "user", match = "/users/{user}" }
        guard = { connections = 100, connection_rate = "200/10s", request_rate = "1000/10s" }
    """)
    findings = caudal("check --no-store --json").json["findings"]
    assert [finding["message"].partition(":")[0] for finding in findings] == [
        "limits.teams.per",
        "guard.connections",
        "guard.connection_rate",
        "identity.client.secret_env",
    ]


def test_check_shows_the_rules_and_reaches_the_store(caudal, app):
    result = caudal("check")
    assert result.status == 0
    assert " ".join(result.row("standard")[2:]) == "client /api/** but not /api/health"
    assert "upload within 8h" in " ".join(result.row("assembly"))
    assert re.search("ok: (Embedded store at|.* is reachable)", result.out)


@pytest.mark.parametrize("command", ["check", "usage client=acme", "grant standard 9 client=acme", "export"])
def test_a_store_that_is_down_is_status_4_and_its_password_is_not_shown(caudal, policy_file, command):
    policy_file(f'store = "redis://:hunter2@127.0.0.1:{free_port()}/0"\n{POLICY}')
    result = caudal(command)
    assert result.status == 4
    assert "hunter2" not in result.out + result.err


def test_a_change_that_nobody_would_see_is_refused(caudal, policy_file):
    policy_file(f'store = "memory://"\n{POLICY}')
    assert caudal("grant standard 9 client=acme").status == 4
    assert "each process counts alone" in caudal("check").out


@pytest.mark.parametrize(
    ("request_", "limits"),
    [
        ("GET /api/v1/evidence/7", ["standard", "evidence"]),
        ("/api/v1/evidence/7?page=2", ["standard", "evidence"]),
        ("get https://api.example/API//v1/%65vidence/7", ["standard", "evidence"]),
        ("POST /api/v1/evidence/7", ["standard"]),
        ("GET /api/health", []),
        ("GET https://api.example/api/health?verbose=1", []),
    ],
)
def test_explain_names_the_limits_without_opening_the_store(caudal, policy_file, request_, limits):
    policy_file(POLICY)
    assert [limit["name"] for limit in caudal(f"explain {request_} --json").json["limits"]] == limits
    assert not Path(".caudal").exists()


def test_a_segment_in_any_letter_case_gives_its_dimension(caudal, policy_file):
    policy_file('limits.users = { rate = "5/s", per = "userId", match = "/users/{userId}" }')
    assert caudal("check --no-store --json").json["findings"] == []
    assert caudal("explain /users/7 --json").json["parameters"] == {"userid": "7"}


def test_explain_never_takes_a_segment_for_an_identity(caudal, policy_file):
    policy_file(f'{POLICY}[limits.own]\nrate = "5/s"\nper = ["client", "team"]\nmatch = "/{{client}}/{{team}}"')
    assert caudal("explain /acme/red --json").json["parameters"] == {"team": "red"}
    assert "needs client=" in caudal("explain /acme/red ip=203.0.113.9").err


def test_explain_tells_whether_a_caller_would_pass_and_charges_nothing(caudal, app):
    app.admit("evidence", cost=59, client="acme")
    assert (
        "would pass, leaving 599 of standard, 0 of evidence"
        in caudal("explain /api/v1/evidence/7 client=acme").out
    )
    assert app.admit("evidence", client="acme")
    assert "Refused by evidence" in caudal("explain GET /api/v1/evidence/7 client=acme").out


@pytest.mark.parametrize(
    "name", [*(name for name in commands.commands if name != "jobs"), "jobs list", "jobs cancel"]
)
def test_every_command_has_help_and_takes_a_policy(caudal, name):
    result = caudal(f"{name} --help")
    assert result.status == 0
    assert "CAUDAL_POLICY" in result.out


def test_the_module_runs_and_starts_without_the_heavy_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "caudal", "--version"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert run.stdout == f"caudal {version('caudal')}\n"
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"rich", "lmdb", "msgspec", "jwt", "redis", "uvicorn", "asyncio"}
