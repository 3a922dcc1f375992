import asyncio
import base64
import itertools
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs

import pytest

from caudal.client import ClientCredentials, TokenError, httpx_async_client, oauth, requests_session
from tests.client.servers import refusal, reply, script

SECRET = "s3:cr et"


def token(value="one", **fields):
    return reply(200, {"access_token": value, "token_type": "Bearer", "expires_in": 3600, **fields})


def issuer():
    numbers = itertools.count(1)
    return lambda _: token(f"t{next(numbers)}")


def credentials(identity, api, **options):
    return ClientCredentials(identity.url + "/token?k=hidden", "acme", SECRET, api_url=api.url, **options)


def bearers(server):
    return [request.headers["Authorization"] for request in server.seen]


def test_a_crowd_shares_one_token_from_a_limited_endpoint(connect, serve):
    identity, api = serve(refusal(), token()), serve(reply())
    caller = connect(oauth=credentials(identity, api, scope="read"))
    assert {answer.status for answer in caller.get_together([api.url] * 16)} == {200}
    assert bearers(api) == ["Bearer one"] * 16
    assert bearers(identity) == ["Basic " + base64.b64encode(b"acme:s3%3Acr+et").decode()] * 2
    assert identity.seen[1].body == b"grant_type=client_credentials&scope=read"


def test_the_secret_can_go_in_the_body(serve):
    identity, api = serve(token()), serve(reply())
    with requests_session(oauth=credentials(identity, api, secret_in="body", form={"audience": "a"})) as session:
        session.get(api.url)
    assert bearers(identity) == [None]
    assert parse_qs(identity.seen[0].body.decode()) == {
        "grant_type": ["client_credentials"],
        "audience": ["a"],
        "client_id": ["acme"],
        "client_secret": [SECRET],
    }


def test_a_token_is_kept_until_shortly_before_it_expires(serve, monkeypatch):
    identity, api = serve(issuer()), serve(reply())
    with requests_session(oauth=credentials(identity, api)) as session:
        for now in (0, 3539, 3541):
            monkeypatch.setattr(oauth, "monotonic", lambda now=now: now)
            session.get(api.url)
    assert bearers(api) == ["Bearer t1", "Bearer t1", "Bearer t2"]


def test_a_token_serves_until_it_expires_if_its_renewal_fails(serve, monkeypatch):
    identity, api = serve(token(), reply(500)), serve(reply())
    with requests_session(oauth=credentials(identity, api)) as session:
        for now in (0, 3590, 3594, 3599):
            monkeypatch.setattr(oauth, "monotonic", lambda now=now: now)
            session.get(api.url)
        monkeypatch.setattr(oauth, "monotonic", lambda: 3600)
        with pytest.raises(TokenError, match="answered 500"):
            session.get(api.url)
    assert (bearers(api), len(identity.seen)) == (["Bearer one"] * 4, 4)


def test_the_token_goes_to_no_other_origin(connect, serve):
    identity, other = serve(token()), serve(reply())
    api = serve(reply(302, Location="/moved"), reply(302, Location=other.url))
    caller = connect(oauth=credentials(identity, api))
    assert caller.get(other.url).status == 200
    assert identity.seen == []
    assert caller.get(api.url).status == 200
    assert bearers(api) == ["Bearer one"] * 2
    assert bearers(other) == [None, None]


def test_the_secret_follows_no_redirect(connect, serve):
    other = serve(token())
    identity = serve(reply(307, Location=other.url))
    with pytest.raises(TokenError, match="answered 307"):
        connect(oauth=credentials(identity, other)).get(other.url)
    assert other.seen == []


def test_one_httpx_request_sent_by_many_tasks_always_carries_the_token(serve):
    identity, api = serve(token()), serve(reply())

    async def send_together():
        async with httpx_async_client(oauth=credentials(identity, api)) as client:
            await client.get(api.url + "/other")
            api.app = script(refusal(), reply())
            request = client.build_request("GET", api.url)
            return await asyncio.gather(*(client.send(request) for _ in range(4)))

    assert not any("Authorization" in response.request.headers for response in asyncio.run(send_together()))
    assert bearers(api) == ["Bearer one"] * 6


def test_the_callers_own_authorization_wins(connect, serve):
    identity, api = serve(token()), serve(reply())
    connect(oauth=credentials(identity, api)).get(api.url, headers={"Authorization": "Bearer mine"})
    assert (bearers(api), identity.seen) == (["Bearer mine"], [])


def test_a_revoked_token_is_replaced_but_not_for_every_call(connect, serve):
    identity, api = serve(issuer()), serve(reply(401), reply(200), reply(401))
    caller = connect(oauth=credentials(identity, api))
    assert [caller.get(api.url).status for _ in range(3)] == [200, 401, 401]
    assert bearers(api) == ["Bearer t1", "Bearer t2", "Bearer t2", "Bearer t2"]


def test_a_failed_fetch_is_shared_and_then_tried_again(serve):
    identity, api = (
        serve(lambda _: time.sleep(0.5) or reply(400, {"error": "invalid_client"})),
        serve(reply()),
    )
    with requests_session(oauth=credentials(identity, api)) as session, ThreadPoolExecutor(8) as pool:
        for call in [pool.submit(session.get, api.url) for _ in range(8)]:
            with pytest.raises(TokenError, match=r"400 \(invalid_client\)"):
                call.result()
        assert len(identity.seen) == 1
        identity.app = issuer()
        assert session.get(api.url).ok


@pytest.mark.parametrize(
    "answer",
    [
        reply(401, {"error": SECRET}),
        reply(200, []),
        token("a\r\nX: hidden"),
        token(7),
        token(token_type="mac"),
    ],
)
def test_a_useless_answer_raises_and_shows_no_secret(serve, answer):
    identity, api = serve(answer), serve(reply())
    with requests_session(oauth=credentials(identity, api)) as session, pytest.raises(TokenError) as raised:
        session.get(api.url)
    told = "".join(traceback.format_exception(raised.value))
    assert SECRET not in told
    assert "hidden" not in told
    assert api.seen == []


@pytest.mark.parametrize(
    ("token_url", "options", "message"),
    [
        ("http://id.example/token", {}, "token_url .* in clear"),
        ("https://id.example/token", {"api_url": "http://api.example"}, "api_url .* in clear"),
        ("/token", {}, "not an absolute URL"),
        ("https://id.example/token", {"secret_in": "query"}, "secret_in"),
    ],
)
def test_mistakes_fail_before_anything_is_sent(token_url, options, message):
    with pytest.raises(ValueError, match=message):
        ClientCredentials(token_url, "acme", SECRET, **options)


def test_the_origin_defaults_to_the_token_endpoints():
    assert ClientCredentials("http://ID.example/t", "a", "b", allow_http=True).origin == (
        "http",
        "id.example",
        80,
    )
