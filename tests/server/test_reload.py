"""Taking a new policy, without a server."""

import asyncio
import json

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from caudal import Policy
from caudal.errors import PolicyError
from caudal.http.gate import Gate
from caudal.http.request import AsgiRequest
from caudal.http.routes import Routes
from caudal.server.policy_file import PolicyFile
from tests.server.rig import ScriptedUpstream

ONE_CALL = 'limits.calls = { rate = "1/minute", per = "ip", match = ["/**"] }\n'


def visit(gate, path="/", headers=()):
    scope = {"path": path, "headers": list(headers), "client": ("203.0.113.9", 1)}
    visit = gate.check(AsgiRequest(scope))
    if visit.pending:
        asyncio.run(visit.pending)
    return visit


def test_middleware_follows_a_new_policy_and_outlives_a_bad_one(limiter_for, policy_file):
    limiter = limiter_for(ONE_CALL.replace("/**", "/a"))
    gate = Gate(limiter)
    with pytest.raises(PolicyError, match="cannot be read"):
        limiter.reload(Policy.load(policy_file(ONE_CALL.replace('"ip"', '"client"'))))
    assert [bool(visit(gate, path).refusal) for path in ("/a", "/a", "/b")] == [False, True, False]
    limiter.reload(Policy.load(policy_file(ONE_CALL)))
    assert visit(gate, "/b").refusal


def test_a_file_caught_half_written_is_not_taken(limiter_for, policy_file):
    limiter = limiter_for(ONE_CALL)
    watched = PolicyFile(limiter.policy.path)
    policy_file("")
    assert not watched.reload_if_edited([limiter])
    policy_file(ONE_CALL.replace("1/", "2/"))
    assert [watched.reload_if_edited([limiter]) for _ in range(3)] == [False, True, False]
    assert limiter.policy.limits["calls"].ceiling == 2


def test_an_edit_reaches_all_of_an_apps_limiters_or_none(limiter_for, policy_file):
    by_client = ONE_CALL.replace('"ip"', '"client"')
    limiters = [limiter_for(by_client), limiter_for(by_client, identity={"client": lambda request: "acme"})]
    watched = PolicyFile(limiters[0].policy.path)
    policy_file(ONE_CALL)
    assert not any(watched.reload_if_edited(limiters) for _ in range(2))
    assert [limiter.policy.limits["calls"].per for limiter in limiters] == [("client",)] * 2


def test_an_issuers_keys_outlive_a_reload_during_its_outage(limiter_for, policy_file, clock):
    key = ec.generate_private_key(ec.SECP256R1())
    public = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "1", "alg": "ES256"}
    keys = json.dumps({"keys": [public]}).encode()

    def bearer(client):
        claims = {"sub": client, "exp": int(clock()) + 10**9, "iss": "id", "aud": "api"}
        return [(b"authorization", b"Bearer " + jwt.encode(claims, key, "ES256", {"kid": "1"}).encode())]

    with ScriptedUpstream() as issuer:
        issuer.answer_with(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(keys), keys))
        toml = ONE_CALL.replace('"ip"', '"client"') + (
            f'identity.client = {{ jwt_claim = "sub", '
            f'jwks_url = "{issuer.url}", issuer = "id", audience = "api" }}'
        )
        limiter = limiter_for(toml)
        gate = Gate(limiter)
        assert visit(gate, headers=bearer("ann")).named
    limiter.reload(Policy.load(policy_file(toml)))
    assert visit(gate, headers=bearer("bob")).named


@pytest.mark.parametrize("edited", ["", ONE_CALL.replace('"ip"', '"team"') + 'identity.team.api_key_header = "K"'])
def test_a_request_in_flight_is_decided_by_the_policy_it_arrived_under(limiter_for, policy_file, edited):
    async def look_up(request):
        limiter.reload(Policy.load(policy_file(by_name + edited)))
        return "acme"

    by_name = 'limits.other = { rate = "1/minute", per = "client" }\n'
    toml = by_name + ONE_CALL.replace('"ip"', '["client", "key"]') + 'identity.key.api_key_header = "K"'
    limiter = limiter_for(toml, identity={"client": look_up})
    limiter.grant("other", 5, client="acme")  # so that the store turns the first plan down
    (decision,) = visit(Gate(limiter), headers=[(b"k", b"secret")]).decisions
    assert decision.remaining["calls"] == 0


def test_a_reload_between_matching_and_charging_changes_neither(limiter_for, policy_file, monkeypatch):
    limiter = limiter_for('limits.old = { rate = "1/minute", per = "ip", match = ["/**"] }')
    gate, match = Gate(limiter), Routes.of
    renamed = Policy.load(policy_file('limits.new = { rate = "1/minute", per = "ip", match = ["/**"] }'))
    monkeypatch.setattr(Routes, "of", lambda *call: limiter.reload(renamed) or match(*call))
    assert [visit(gate).decisions[0].remaining for _ in range(2)] == [{"old": 0}, {"new": 0}]
