import random

import pytest

from caudal import Policy
from caudal.http.request import AsgiRequest
from caudal.http.routes import Routes

POLICY = """
[limits.evidence]
rate = "1/minute"
per = "ip"
match = ["/api/v1/evidence/**", "GET /reports/*/pdf", "DELETE /things", "/café"]
exclude = ["/api/v1/evidence/health"]
"""


@pytest.fixture
def call(serve):
    call = serve(POLICY)
    assert call("/api/v1/evidence/1").status == 200
    return call


@pytest.mark.parametrize(
    "target",
    [
        "/api/v1/evidence",
        "/api/v1/evidence/",
        "/api/v1/evidence/2/pages/3",
        "/API/V1/Evidence/2",
        "//api///v1//evidence//2",
        "/api/v1/%65vidence/2",
        "/api/v1/%2565vidence/2",
        "/api%2Fv1%2fevidence/2",
        "/api/./v1/x/../evidence/2",
        "/x/%2e%2e/api/v1/evidence/2",
        "/../../api/v1/evidence/2",
        "/api/v1/evidence/../../../elsewhere",
        "/api/v1//../evidence/2",
        "/api;v=1/v1/evidence;x/2",
        "/x/..;/api/v1/evidence/2",
        "/api\\v1\\evidence\\2",
        "/api/v1/evidence%20",
        "/api/v1/evidence%0A",
        "/api/v1/evidence#x",
        "http://host/api/v1/evidence/2",
        "api/v1/evidence/2",
        "/reports/a%2Fb/pdf",
        "/reports/../pdf",
        "/CAF%C3%89",
        # And these must not pass for the excluded path.
        "/api/v1/evidence/2/../health",
        "/api/v1/evidence/HEALTH",
        "/api/v1/evidence/%68ealth",
        "/api/v1/evidence//health",
        "/api/v1/evidence/health;x",
        "/api/v1/evidence/health/../2",
        "/api/v1/evidence/health/2",
    ],
)
def test_no_spelling_escapes_a_match_or_sneaks_into_an_exclude(call, target):
    assert call(target).status == 429


@pytest.mark.parametrize(
    "target",
    [
        "/",
        "/api/v1",
        "/api/v1/evidences",
        "/api/v1/evidence/health",
        "/api/v1/evidence/health/",
        "/reports/pdf",
        "/a%20b",
    ],
)
def test_other_paths_are_left_alone(call, target):
    reply = call(target)
    assert (reply.status, reply.headers) == (200, {})


def test_random_respellings_never_escape(call):
    chance = random.Random(3)
    for _ in range(300):
        target = ""
        for segment in ["api", "v1", "evidence", "7"]:
            target += chance.choice(["/", "//", "/./", "/x/../", "/%2e/", "/x/%2E%2e/"])
            target += "".join(chance.choice([letter, letter.upper(), f"%{ord(letter):x}"]) for letter in segment)
        assert call(target).status == 429, target


def test_get_covers_head_and_a_post_cannot_pose_as_another_method(call):
    assert [call("/reports/1/pdf", method=method).status for method in ("GET", "HEAD", "get", "POST")] == [
        429,
        429,
        429,
        200,
    ]
    assert call("/reports/1/pdf", method="HEAD").body == b""
    assert call("/things", method="POST").status == 200
    assert call("/things", {"X-HTTP-Method-Override": "delete"}, "POST").status == 429


def test_a_pattern_may_be_written_with_or_without_the_mount(call):
    assert call("/api/v1/evidence/2", mount="/api").status == 429
    assert call("/shop/api/v1/evidence/2", mount="/shop").status == 429
    assert call("/shop/api/v1/evidence/health", mount="/shop").status == 200


def test_a_path_parameter_counts_only_if_per_names_it(serve):
    call = serve('[limits.a]\nrate = "1/minute"\nper = "user"\nmatch = "/users/{user}/posts/{post}"')
    targets = ["/users/ann/posts/1", "/users/ANN/posts/2", "/users/%61nn/posts/3", "/users/bob/posts/1"]
    assert [call(target).status for target in targets] == [200, 429, 429, 200]
    assert [call(f"/users/{'x' * 9000}/posts/1").status for _ in range(2)] == [200, 429]


def test_a_browsers_preflight_is_free_but_a_call_dressed_as_one_is_not(call):
    preflight = {"Origin": "https://app.example", "Access-Control-Request-Method": "GET"}
    assert call("/api/v1/evidence/2", preflight, "OPTIONS").status == 200
    for headers in ({}, preflight | {"Authorization": "Bearer x"}, preflight | {"Content-Length": "9"}):
        assert call("/api/v1/evidence/2", headers, "OPTIONS").status == 429


def test_a_path_that_only_begins_with_the_mounts_letters_is_still_under_the_mount():
    def path_of(path):
        return AsgiRequest({"path": path, "root_path": "/api", "headers": []}).path

    assert [path_of(path) for path in ("/api", "/api/x", "/x", "/api-keys")] == [
        "/api",
        "/api/x",
        "/api/x",
        "/api/api-keys",
    ]


def test_paths_of_one_shape_go_where_each_would_have_gone():
    matches = {"a": "/api/**", "b": "GET /api/*/pdf", "c": "/Straße/{item}/17", "d": "/", "e": "/{item}"}
    limits = {name: {"rate": "1/minute", "per": "ip", "match": match} for name, match in matches.items()}
    limits["a"]["exclude"] = ["/api/Health", "POST /api/*/open/**"]
    limits["c"]["per"] = limits["e"]["per"] = "item"
    by_shape, one_by_one = Routes(Policy(limits=limits)), Routes(Policy(limits=limits))
    one_by_one._shape = lambda path: path
    segments = ["api", "API", "pdf", "health", "Health", "open", "strasse", "Straße", "17", "170", "x", "*", "**"]
    chance, reached = random.Random(2), set()
    for _ in range(20_000):
        mount = chance.choice(["", "", "/api", "/shop"])
        path = mount + chance.choice(["/", "/", ""]) + "/".join(chance.choices(segments, k=chance.randint(0, 6)))
        call = chance.choice(["GET", "POST"]), path + chance.choice(["", "/"]), "", mount
        assert by_shape.find(*call) == one_by_one.find(*call), call
        reached.update(by_shape.find(*call).names)
    assert reached == set(limits)
