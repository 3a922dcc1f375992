import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from caudal import PolicyError, asgi, wsgi
from caudal.http import jwks
from tests.support.processes import wait_until

SECRET = "a secret for these tests, and long enough"
LIMIT = '[limits.a]\nrate = "1000/minute"\nper = "client"\nmatch = "/**"\n'
HMAC = (
    LIMIT
    + '[identity]\nclient = { jwt_claim = "client_id", secret_env = "SECRET", issuer = "id", audience = "api" }'
)
API_KEY = 'new_keys_rate = "3/minute"\n' + LIMIT + '[identity]\nclient = { api_key_header = "X-Api-Key" }'
ANONYMOUS = {"client@ip": "198.51.100.1"}


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv("SECRET", SECRET)


@pytest.fixture
def bearer(clock):
    def make(key=SECRET, algorithm="HS256", kid=None, **changes):
        claims = {"client_id": "acme", "iss": "id", "aud": "api", "exp": clock() + 3600} | changes
        claims = {name: value for name, value in claims.items() if value is not None}
        return {"Authorization": "Bearer " + jwt.encode(claims, key, algorithm, kid and {"kid": kid})}

    return make


def counted_as(call, headers=(), **options):
    seen = []
    call.limiter.watch(seen.append)
    assert call("/", headers, **options).body == b"from the app"
    return {name: value for name, value in seen[0].subject.items() if name != "ip"}


def test_a_verified_token_names_the_client_until_it_expires(serve, bearer, clock):
    call, headers = serve(HMAC), bearer()
    assert counted_as(call, headers) == {"client": "acme"}
    assert counted_as(call, {"Authorization": headers["Authorization"].replace("Bearer", "bEARER ")}) == {
        "client": "acme"
    }
    clock.advance(3599)
    assert counted_as(call, headers) == {"client": "acme"}
    clock.advance(1)
    assert counted_as(call, headers) == ANONYMOUS


@pytest.mark.parametrize(
    "flaw",
    [
        {"key": "another secret, every bit as long as ours"},
        {"key": None, "algorithm": "none"},
        {"exp": None},
        {"exp": "soon"},
        {"nbf": 2 * 10**9},
        {"iss": "other"},
        {"aud": "other"},
        {"client_id": None},
        {"client_id": ["acme"]},
        {"client_id": ""},
        {"client_id": "x" * 5000},
        {"padding": "x" * 20_000},
    ],
    ids=lambda flaw: str(flaw)[:30],
)
def test_a_flawed_token_counts_against_its_address_and_goes_on(serve, bearer, flaw):
    assert counted_as(serve(HMAC), bearer(**flaw)) == ANONYMOUS


@pytest.mark.parametrize(
    "value", [None, "", "Bearer", "Bearer a.b.c", "Basic YTpi", "Bearer \xff", "Bearer " + "W1tb" * 3000 + ".e30."]
)
def test_a_missing_or_mangled_credential_counts_against_its_address(serve, value):
    assert counted_as(serve(HMAC), {} if value is None else {"Authorization": value}) == ANONYMOUS


def test_a_client_named_like_an_address_does_not_share_its_counter(serve, bearer):
    call = serve(HMAC)
    call("/")
    assert "r=999" in call("/", bearer(client_id="198.51.100.1")).headers["ratelimit"]


class Issuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), ServeKeys)
        self.keys, self.fetches, self.down, self.delay = {}, 0, False, 0
        url = f"http://127.0.0.1:{self.server_port}/jwks"
        self.policy = LIMIT + f'[identity]\nclient = {{ jwt_claim = "client_id", jwks_url = "{url}" }}'

    def key(self, kid):
        return {
            "key": self.keys.setdefault(kid, ec.generate_private_key(ec.SECP256R1())),
            "algorithm": "ES256",
            "kid": kid,
        }


class ServeKeys(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server
        issuer.fetches += 1
        time.sleep(issuer.delay)
        to_jwk = jwt.algorithms.ECAlgorithm.to_jwk
        keys = [to_jwk(key.public_key(), as_dict=True) | {"kid": kid} for kid, key in issuer.keys.items()]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"<h1>Down</h1>" if issuer.down else json.dumps({"keys": keys}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def issuer():
    with Issuer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_unknown_key_ids_cannot_force_a_fetch_each(serve, bearer, issuer):
    call, key = serve(issuer.policy), issuer.key("one")
    assert counted_as(call, bearer(**key)) == {"client": "acme"}
    for number in range(20):
        assert counted_as(call, bearer(**key | {"kid": f"made-up-{number}"})) == ANONYMOUS
    assert counted_as(call, bearer(kid="one")) == ANONYMOUS  # HMAC, where only public keys are pinned
    assert issuer.fetches == 1


def test_keys_rotate_and_the_last_good_ones_outlive_an_outage(serve, bearer, issuer, monkeypatch, caplog):
    monkeypatch.setattr(jwks, "FETCH_GAP_S", 0)
    call, old = serve(issuer.policy), bearer(**issuer.key("old"))
    assert counted_as(call, old) == {"client": "acme"}
    issuer.keys.clear()
    assert counted_as(call, bearer(**issuer.key("new"))) == {"client": "acme"}
    assert counted_as(call, old) == ANONYMOUS
    issuer.down = True
    assert counted_as(call, old) == ANONYMOUS
    assert "could not be fetched" in caplog.text
    assert counted_as(call, bearer(**issuer.key("new"), client_id="other")) == {"client": "other"}


def test_a_slow_issuer_does_not_block_the_event_loop(limiter_for, bearer, issuer):
    issuer.delay, finished = 0.5, []

    async def app(scope, receive, send):
        finished.append(scope["path"])

    middleware = asgi.RateLimitMiddleware(app, limiter=limiter_for(issuer.policy))
    token = [(b"authorization", bearer(**issuer.key("one"))["Authorization"].encode())]

    async def both():
        scopes = [
            {"type": "http", "path": "/waits", "headers": token},
            {"type": "http", "path": "/quick", "headers": []},
        ]
        await asyncio.gather(*(middleware(scope, None, None) for scope in scopes))

    asyncio.run(both())
    assert finished == ["/quick", "/waits"]
    wait_until(lambda: issuer.fetches == 1)


def test_invented_keys_count_against_their_address_and_known_ones_do_not(serve, clock):
    call = serve(API_KEY)
    assert call("/", {"X-Api-Key": "real"}).status == 200
    clock.advance(900)
    replies = [call("/", {"X-Api-Key": f"invented-{number}"}) for number in range(5)]
    assert [reply.status for reply in replies] == [200, 200, 200, 429, 429]
    assert json.loads(replies[-1].body)["violated-policies"] == ["new-keys"]
    assert call("/", {"X-Api-Key": "invented-4"}).status == 429
    another_worker = serve(API_KEY)
    reply = another_worker("/", {"X-Api-Key": "real"})
    assert (reply.status, reply.headers["ratelimit"]) == (200, '"a";r=999;t=60')
    assert (
        another_worker("/", {"X-Api-Key": "newcomer"}, peer="198.51.100.2").headers["ratelimit"]
        == '"a";r=999;t=60'
    )


def test_a_key_counts_under_its_digest_which_is_itself_no_key(serve):
    call = serve(API_KEY)
    shown = counted_as(call, {"X-Api-Key": " sk-live-1 "})["client"]
    assert counted_as(call, {"X-Api-Key": shown}) != {"client": shown}
    assert call.limiter.usage(client="sk-live-1")["a"].used == call.limiter.usage(client=shown)["a"].used == 1
    assert counted_as(call, [("X-Api-Key", "sk-live-1"), ("X-Api-Key", "noise")]) == ANONYMOUS


def test_a_header_names_the_client_only_from_a_trusted_proxy(serve):
    call = serve('trusted_proxies = ["10.0.0.1"]\n' + LIMIT + '[identity]\nclient = { header = "X-Client-Id" }')
    assert counted_as(call, {"X-Client-Id": "acme"}, peer="10.0.0.1") == {"client": "acme"}
    assert counted_as(call, {"X-Client-Id": "acme"}) == ANONYMOUS


def test_the_applications_own_function_names_the_client(serve):
    call = serve(HMAC, identity={"client": lambda request: request.header("X-User")})
    assert counted_as(call, {"X-User": "ann"}) == {"client": "ann"}
    assert counted_as(call) == ANONYMOUS


def test_an_async_function_works_under_asgi_and_fails_at_start_up_under_wsgi(limiter_for):
    async def client(request):
        return 42

    async def app(scope, receive, send):
        pass

    limiter = limiter_for(LIMIT, identity={"client": client})
    asyncio.run(
        asgi.RateLimitMiddleware(app, limiter=limiter)({"type": "http", "path": "/", "headers": []}, None, None)
    )
    assert limiter.usage(client=42)["a"].used == 1
    with pytest.raises(PolicyError, match="is async"):
        wsgi.RateLimitMiddleware(app, limiter=limiter)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (LIMIT, r'limits\.a\.per: "client" cannot be read from a request'),
        (HMAC.replace("SECRET", "UNSET"), "UNSET is not set"),
        ("[guard]\nconnections = 100", "caudal serve"),
    ],
)
def test_what_middleware_cannot_enforce_fails_at_start_up(serve, toml, message):
    with pytest.raises(PolicyError, match=message):
        serve(toml)
