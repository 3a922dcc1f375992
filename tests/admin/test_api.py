import asyncio
import json
from base64 import b64encode, urlsafe_b64decode

import httpx
import pytest
from jsonschema import Draft202012Validator
from starlette.applications import Starlette
from starlette.routing import Mount

from caudal import CaudalError, Limiter, Policy
from caudal.asgi import RateLimitMiddleware
from caudal.engine.keys import digest
from caudal.server.admin import AdminApp
from tests.support.processes import free_port

TOKEN = "a-token-for-tests"
BEARER = {"authorization": f"Bearer {TOKEN}"}
BASIC = {"authorization": "Basic " + b64encode(f"anyone:{TOKEN}".encode()).decode()}
ACME = {"client": "acme"}
POLICY = """
[identity]
key = { api_key_header = "X-Api-Key" }

[limits.standard]
rate = "10/minute"
per = "client"

[limits.keyed]
rate = "10/minute"
per = "key"

[jobs.assembly]
running = 1
per = "workspace"
phases = [{ name = "upload", within = "1h" }, { name = "execution", within = "2h" }]

[plans.large]
standard = 100
"""


class Admin:
    """A client that holds every answer to the app's own OpenAPI description."""

    def __init__(self, app):
        self.app = app

    def send(self, method, path, headers=BEARER, **options):
        async def exchange():
            transport = httpx.ASGITransport(self.app, client=("192.0.2.7", 4000))
            async with httpx.AsyncClient(transport=transport, base_url="http://admin") as client:
                return await client.request(method, path, headers=headers, **options)

        return asyncio.run(exchange())

    def call(self, method, path, job=None, status=200, **options):
        response = self.send(method, path.format(id=job), **options)
        assert response.status_code == status, response.text
        description = self.send("GET", "/openapi.json").json()
        answers = description["paths"][path][method.lower()]["responses"]
        content = answers.get(str(status), answers["default"])["content"][response.headers["content-type"]]
        Draft202012Validator(content["schema"] | {"components": description["components"]}).validate(
            response.json()
        )
        return response.json()

    def get(self, path, job=None, status=200, **query):
        return self.call("GET", path, job, status, params=query)

    def post(self, path, job=None, status=200, **body):
        return self.call("POST", path, job, status, json=body or None)


@pytest.fixture
def limiter(limiter_for):
    return limiter_for(POLICY)


@pytest.fixture
def admin(limiter):
    return Admin(AdminApp(limiter, TOKEN))


on_one_store = pytest.mark.parametrize("store", ["embedded"], indirect=True)


@on_one_store
def test_it_will_not_start_without_a_token(limiter, monkeypatch):
    for token in (None, "", " \n"):
        with pytest.raises(CaudalError, match="CAUDAL_ADMIN_TOKEN"):
            AdminApp(limiter, token)
    monkeypatch.setenv("CAUDAL_ADMIN_TOKEN", TOKEN + "\n")
    assert Admin(AdminApp(limiter)).send("GET", "/metrics").status_code == 200


@on_one_store
def test_nothing_answers_without_the_token(admin):
    paths = admin.send("GET", "/openapi.json").json()["paths"]
    pages = ["/", "/dashboard.js", "/icon.svg", "/metrics", "/openapi.json"]
    routes = [(method, path) for path in paths for method in paths[path]] + [("GET", page) for page in pages]
    for method, path in [*routes, ("OPTIONS", "/api/ban"), ("GET", "/missing")]:
        assert admin.send(method, path, {}).status_code == 401
    for method, path in routes:
        assert admin.send(method, path).status_code in (200, 400, 404)
    assert {admin.send("GET", page, BASIC).status_code for page in pages} == {200}


@on_one_store
def test_only_the_whole_token_will_do(admin):
    as_user = b64encode(f"{TOKEN}:".encode()).decode()
    for wrong in [
        TOKEN,
        "Bearer",
        f"Bearer {TOKEN[:-1]}",
        f"Bearer {TOKEN}x",
        f"Basic {as_user}",
        "Basic é",
        "Bearer é",
    ]:
        assert admin.send("GET", "/metrics", {"authorization": wrong.encode()}).status_code == 401


@on_one_store
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"content-type": "application/json", "sec-fetch-site": "same-origin"}, 200),
        ({"content-type": "application/json", "sec-fetch-site": "same-site"}, 403),
        ({"content-type": "application/json", "sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, 403),
        ({"content-type": "text/plain; application/json"}, 403),
        ({}, 403),
    ],
)
def test_a_remembered_password_works_only_for_the_dashboard_itself(admin, limiter, headers, status):
    response = admin.send("POST", "/api/ban", BASIC | headers, content=json.dumps({"subject": ACME}))
    assert response.status_code == status
    assert limiter.usage(**ACME)["standard"].banned == (status == 200)


def test_changes_hold_at_once_and_are_audited(admin, limiter, clock):
    def standard():
        clock.advance(1)
        use = admin.post("/api/usage", subject=ACME)["limits"]["standard"]
        return use["used"], use["ceiling"], use["banned"]

    limiter.require("standard", cost=4, **ACME)
    admin.post("/api/grant", limit="standard", ceiling=50, duration="1h", subject=ACME)
    assert standard() == (4, 50, False)
    assert list(admin.post("/api/plan", plan="large", subject=ACME)["overridden_by"]) == ["standard"]
    assert standard() == (4, 50, False)
    admin.post("/api/ban", subject=ACME)
    assert standard() == (4, 50, True)
    grants = {"standard": {"ceiling": 50, "expires_at": clock() + 3597}}
    ban = {"expires_at": None}
    assert admin.get("/api/terms") == [{"subject": ACME, "plan": "large", "grants": grants, "ban": ban}]
    admin.post("/api/unban", subject=ACME)
    assert standard() == (4, 50, False)
    admin.post("/api/revoke", limit="standard", subject=ACME)
    assert standard() == (4, 100, False)
    admin.post("/api/reset", limit="standard", subject=ACME)
    assert standard() == (0, 100, False)

    trail = admin.get("/api/changes")
    assert [change["action"] for change in trail] == ["reset", "revoke", "unban", "ban", "plan", "grant"]
    assert {change["origin"] for change in trail} == {"admin 192.0.2.7"}
    assert [change["old"] for change in admin.get("/api/changes", top=2)] == [{"used": 4}, grants["standard"]]


def test_decisions_show_in_traffic_heavy_callers_and_metrics(admin):
    call = {"limits": ["standard"], "subject": ACME, "cost": 6}
    assert admin.post("/api/peek", **call)["receipt"] is None
    first, second = admin.post("/api/admit", **call), admin.post("/api/admit", **call)
    assert (first["allowed"], first["remaining"], first["retry_after"]) == (True, {"standard": 4}, 0)
    assert (second["allowed"], second["refused_by"], second["receipt"]) == (False, ["standard"], None)
    assert (second["headers"]["retry-after"], second["headers"]["ratelimit"]) == ("60", '"standard";r=4;t=60')
    traffic = admin.get("/api/traffic")["limits"]["standard"]
    assert (traffic["admitted"][-1], traffic["refused"][-1]) == (1, 1)
    assert [(row["subject"], row["used"]) for row in admin.get("/api/heavy-callers")] == [(ACME, 6)]
    assert 'caudal_decisions_total{limit="standard",outcome="refused"} 1.0' in admin.send("GET", "/metrics").text


def test_a_receipt_settles_once_on_any_worker(admin, limiter_for, limiter, clock):
    other = Admin(AdminApp(limiter_for(POLICY), TOKEN))
    receipt, unused = (
        admin.post("/api/admit", limits=["standard"], subject=ACME, cost=4)["receipt"] for _ in "ab"
    )
    other.post("/api/settle", status=400, receipt=receipt, cost={"keyed": 1})
    assert other.post("/api/settle", receipt=receipt, cost=1) == {"settled": True}
    assert admin.post("/api/settle", receipt=receipt, cost=0) == {"settled": False}
    assert limiter.usage(**ACME)["standard"].used == 5
    for bad in (unused[:-8], "é", ""):
        assert "not one that" in admin.post("/api/settle", status=400, receipt=bad, cost=0)["detail"]
    changed = Admin(AdminApp(limiter_for(POLICY.replace("10/minute", "10/hour")), TOKEN))
    assert "policy has changed" in changed.post("/api/settle", status=400, receipt=unused, cost=0)["detail"]
    clock.advance(86_400)
    assert "a day old" in admin.post("/api/settle", status=400, receipt=unused, cost=0)["detail"]


def test_the_whole_life_of_a_job(admin, clock):
    start = {"kind": "assembly", "subject": {"workspace": "w"}}
    job = admin.post("/api/jobs", **start, data={"steps": [1]}, idempotency_key="once")["id"]
    assert admin.post("/api/jobs", **start, idempotency_key="once")["id"] == job
    refusal = admin.post("/api/jobs", status=429, **start)
    assert (refusal["refused_by"], refusal["retry_after"]) == (["assembly"], 5)
    assert admin.send("POST", "/api/jobs", json=start).headers["retry-after"] == "5"
    assert admin.post("/api/jobs/{id}/advance", job, to="execution")["deadline"] == clock() + 7200
    clock.advance(7200)
    assert admin.get("/api/jobs/{id}", job)["state"] == "expired"

    replay = admin.post("/api/jobs/{id}/replay", job)
    assert (replay["replay_of"], replay["data"]) == (job, {"steps": [1]})
    assert admin.post("/api/jobs/{id}/finish", replay["id"])["state"] == "finished"
    clock.advance(1)
    admin.post("/api/jobs", **start, id="mine")
    assert [admin.post("/api/jobs/{id}/cancel", "mine")["state"] for _ in "ab"] == ["cancelled"] * 2
    assert [(line["action"], line["new"]["job"]) for line in admin.get("/api/changes")] == [("cancel", "mine")]
    assert [found["id"] for found in admin.get("/api/jobs")] == ["mine", replay["id"], job]
    assert [found["id"] for found in admin.get("/api/jobs", kind="assembly", state="expired")] == [job]
    admin.get("/api/jobs/{id}", "missing", status=404)


def test_an_api_key_only_ever_comes_back_as_its_digest(admin):
    subject = {"key": "sk-live-secret"}
    receipt = admin.post("/api/admit", limits=["keyed"], subject=subject)["receipt"]
    shown = [
        admin.post("/api/grant", limit="keyed", ceiling=5, subject=subject),
        admin.post("/api/usage", subject=subject),
        *(admin.get(f"/api/{listing}")[0] for listing in ("changes", "terms", "heavy-callers")),
    ]
    assert [answer["subject"] for answer in shown] == [{"key": digest("sk-live-secret")}] * 5
    assert b"sk-live" not in json.dumps(shown).encode() + urlsafe_b64decode(receipt)


def test_an_id_that_is_not_unicode_does_not_break_the_list(admin, limiter):
    limiter.require("standard", client="\ud800")
    assert admin.get("/api/heavy-callers")[0]["subject"] == {"client": digest("\ud800")}


@on_one_store
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not JSON"),
        (b'"\xff"', 400, "not JSON"),
        (b"", 400, "missing required field `subject`"),
        (b'{"subject": {}, "limit": "standard", "celing": 1}', 400, "unknown field `celing`"),
        (b'{"subject": {"client": null}, "limit": "standard"}', 400, "$.subject"),
        (b'{"subject": {"client": "a"}, "limit": "standrd", "ceiling": 1}', 400, 'Did you mean "standard"'),
        (b'{"subject": {"client": "a"}, "limit": "standard", "ceiling": -1}', 400, "whole number"),
        (b'{"subject": {"client": "a"}, "limit": "standard", "ceiling": 1, "duration": 1e308}', 400, "10 years"),
        (b'{"subject": {"duration": "1h"}, "limit": "standard", "ceiling": 1}', 400, "no dimension 'duration'"),
        pytest.param(b"[" * 33 + b"]" * 33, 400, "nested", id="deep"),
        pytest.param(b"[" * 100_000, 400, "nested", id="bottomless"),
        pytest.param(b" " * 200_000, 413, "at most 131072 bytes", id="large"),
    ],
)
def test_a_bad_body_is_told_its_cause(admin, limiter, body, status, cause):
    assert cause in admin.call("POST", "/api/grant", status=status, content=body)["detail"]
    assert list(limiter.changes()) == []


@on_one_store
def test_bad_paths_methods_and_queries(admin):
    assert admin.send("GET", "/%2e%2e/app.py").status_code == 404
    assert admin.send("GET", "/api/ban").headers["allow"] == "POST"
    assert admin.send("POST", "/metrics").status_code == 405
    assert "$.top" in admin.get("/api/heavy-callers", status=400, top=0)["detail"]
    assert "$.state" in admin.get("/api/jobs", status=400, state="lost")["detail"]


@on_one_store
def test_it_mounts_under_a_prefix_beside_the_middleware(admin, limiter):
    site = Admin(RateLimitMiddleware(Starlette(routes=[Mount("/ops/caudal", admin.app)]), limiter))
    assert site.send("GET", "/ops/caudal/api/policy").json()["plans"] == ["large"]
    assert "<title>Caudal" in site.send("GET", "/ops/caudal/").text
    assert site.send("GET", "/ops/caudal/", {}).status_code == 401


def test_it_follows_a_reloaded_policy(admin, limiter, policy_file):
    limiter.reload(Policy.load(policy_file(POLICY + '[limits.added]\nrate = "3/hour"\nper = "client"')))
    assert admin.post("/api/admit", limits=["added"], subject=ACME)["remaining"] == {"added": 2}
    assert admin.get("/api/policy")["limits"]["added"]["period"] == "1h"
    assert 'caudal_decisions_total{limit="added",outcome="allowed"} 1.0' in admin.send("GET", "/metrics").text


def test_an_outage_shows_in_the_metrics_and_changes_get_503(policy_file):
    with Limiter(policy_file(POLICY), store=f"redis://127.0.0.1:{free_port()}") as limiter:
        admin = Admin(AdminApp(limiter, TOKEN))
        assert not admin.get("/api/traffic")["degraded"]
        assert admin.post("/api/admit", limits=["standard"], subject=ACME)["degraded"]
        assert admin.get("/api/traffic")["degraded"]
        exposition = admin.send("GET", "/metrics").text
        assert {"caudal_store_degraded 1.0", "caudal_degraded_decisions_total 1.0"} <= set(exposition.splitlines())
        admin.post("/api/ban", status=503, subject=ACME)
