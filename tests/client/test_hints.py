import json
import math
import random

import pytest

from caudal.client.hints import read_limits, read_refusal, usual_field

NOW = 1_800_000_000.5
DATE = "Fri, 15 Jan 2027 08:00:00 GMT"
POLICY = '"standard";q=600;w=60, "exports";q=3;qu="concurrent-requests"'


def read(headers, body=b""):
    def header(name):
        return headers.get(name, "")

    readings = read_limits(header, NOW)
    return readings, read_refusal(header, body, readings, NOW)


def separate(reset, prefix="x-ratelimit-", **more):
    return {f"{prefix}remaining": "7", f"{prefix}reset": reset, **more}


@pytest.mark.parametrize(
    ("headers", "readings"),
    [
        ({"ratelimit": '"a";r=12;t=41, "b";r=3;t=9'}, [("a", 12, 41, None), ("b", 3, 9, None)]),
        ({"ratelimit": '"standard";r=0;t=41', "ratelimit-policy": POLICY}, [("standard", 0, 41, 60)]),
        ({"ratelimit": '"standard";a=0;w=41', "ratelimit-policy": POLICY}, [("standard", 0, 41, 60)]),
        ({"ratelimit": '"standard";r=12', "ratelimit-policy": POLICY}, [("standard", 12, 60, 60)]),
        ({"ratelimit": '"exports";r=1', "ratelimit-policy": POLICY}, [("exports", 3, None, None)]),
        ({"ratelimit": '"a, b";t=2;r=1;pk=:YQ==:'}, [("a, b", 1, 2, None)]),
        ({"ratelimit": '"a";r=-1;t=2, "b";r=?1;t=2, "c";r=1;t=2'}, [("c", 1, 2, None)]),
        ({"ratelimit": '"a";r=1;t=2, "b";r=3;t=4.5, "c";r=5;t=6'}, [("a", 1, 2, None), ("c", 5, 6, None)]),
        ({"ratelimit": '"a";r=1;t=2, (('}, []),
        ({"ratelimit": '"a";r=1;t=2, '}, []),
        ({"ratelimit": "limit=100, remaining=50, reset=5"}, [("", 50, 5, None)]),
        (separate("30"), [("", 7, 30, None)]),
        (separate("30", "ratelimit-"), [("", 7, 30, None)]),
        (separate("1800000030", "x-rate-limit-"), [("", 7, 29.5, None)]),
        (separate("1800000030000"), [("", 7, 29.5, None)]),
        (separate("2027-01-15T08:00:30Z"), [("", 7, 29.5, None)]),
        (separate("1700000000"), [("", 7, 0, None)]),
        (separate("1800003630", date="Fri, 15 Jan 2027 09:00:00 GMT"), [("", 7, 30, None)]),
        (separate("9", **{"x-ratelimit-reset-after": "1.5"}), [("", 7, 1.5, None)]),
        (separate("9", **{"x-ratelimit-resource": "search"}), [("search", 7, 9, None)]),
        (separate("9", ratelimit="(("), [("", 7, 9, None)]),
        (separate("soon"), []),
        ({"ratelimit": ", ".join(['"a";r=1;t=1'] * 1000)}, []),
    ],
)
def test_limits_are_read_in_each_dialect(headers, readings):
    assert read(headers)[0] == readings


@pytest.mark.parametrize(
    ("headers", "body", "wait_s", "limits"),
    [
        ({"retry-after": "41"}, {}, 41, ()),
        ({"retry-after": "Fri, 15 Jan 2027 08:00:41 GMT", "date": DATE}, {}, 40.5, ()),
        ({"retry-after": "Fri Jan 15 08:00:41 2027"}, {}, 40.5, ()),
        ({"retry-after": "Fri, 15 Jan 2027 07:00:41 GMT", "date": DATE.replace("08", "07")}, {}, 41, ()),
        ({}, {"info": {"retryIn": 41}}, 41, ()),
        ({"retry-after": "2", "ratelimit": '"a";r=0;t=9'}, {"info": {"retryIn": 41}}, 2, ("a",)),
        ({"ratelimit": '"a";r=0;t=9, "b";r=0;t=20, "c";r=5;t=99'}, {}, 20, ("a", "b")),
        ({"ratelimit": '"a";r=1;t=9, "b";r=1;t=20'}, {"violated-policies": ["a", {}]}, 9, ("a",)),
        ({"retry-after": "0", "ratelimit": '"a";r=0;t=1'}, {}, 1, ("a",)),
    ],
)
def test_a_refusal_gives_its_wait_and_its_limits(headers, body, wait_s, limits):
    assert read(headers, json.dumps(body).encode())[1] == (wait_s, limits)


@pytest.mark.parametrize("text", ["-1", "nan", "inf", "1e9", "1_0", "\u0663", "9" * 5000, "1, 2", DATE[:20]])
def test_a_malformed_retry_after_is_ignored(text):
    assert read({"retry-after": text})[1].wait_s is None


@pytest.mark.parametrize(
    "value",
    ["NaN", "Infinity", "-1", "true", "[]", "9" * 400, "9" * 5000, "[" * 30_000, "1" + " " * 70_000],
    ids=lambda value: f"{value[:8]}-{len(value)}",
)
def test_a_malformed_or_oversized_body_is_ignored(value):
    assert read({}, f'{{"info": {{"retryIn": {value}}}}}'.encode())[1].wait_s is None


SEEDS = {
    "ratelimit": ['"standard";r=0;t=41, "exports";r=3', "limit=1, remaining=0, reset=5", ""],
    "ratelimit-policy": [POLICY],
    "retry-after": ["41", DATE, "2027-01-15T08:00:30+01:00", ""],
    "date": [DATE],
    "x-ratelimit-remaining": ["0", "12"],
    "x-ratelimit-reset": ["30", "1800000030", DATE],
    "body": ['{"info": {"retryIn": 41}, "violated-policies": ["standard"]}'],
}
SCRAPS = [
    *'"(),;=:?@%*\\ -+.09e\0\xff\udc80',
    "9" * 14,
    "9" * 29,
    "9" * 5000,
    "@" + "9" * 14,
    '%"%ff"',
    "[[",
    "NaN",
]


def mutate(rng, text):
    for _ in range(rng.choice([0, 0, 1, 1, 2, 5])):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice([*SCRAPS, ""]) + text[at + rng.choice([0, 1, 4, 99]) :]
    return text


def test_what_matches_the_usual_field_is_read_the_same_by_the_general_parser():
    rng, usual, matched = random.Random(1), usual_field(("standard", "a.b-c_1")), 0
    for _ in range(2000):
        numbers = [rng.randrange(10 ** rng.randint(0, 16)) for _ in range(4)]
        field = mutate(rng, '"standard";r={};t={}, "a.b-c_1";r={};t={}'.format(*numbers))
        if match := usual.fullmatch(field):
            left, reset_s, other_left, other_reset_s = map(int, match.groups())
            assert left and other_left
            expected = [("standard", left, reset_s, None), ("a.b-c_1", other_left, other_reset_s, None)]
            assert read({"ratelimit": field})[0] == expected
            matched += 1
    assert 300 < matched < 1400


@pytest.mark.parametrize("names", [(), ("a", ""), ('a"',), ("a" * 101,), tuple("abcdefghi")])
def test_odd_or_many_names_have_no_usual_field(names):
    assert usual_field(names) is None


@pytest.mark.parametrize("seed", range(4))
def test_no_damage_to_a_hint_raises_or_gives_a_senseless_number(seed):
    rng = random.Random(seed)
    understood = 0
    for _ in range(1500):
        headers = {name: mutate(rng, rng.choice(texts)) for name, texts in SEEDS.items()}
        readings, refusal = read(headers, headers["body"].encode(errors="surrogateescape"))
        assert refusal.wait_s is None or 0 < refusal.wait_s < math.inf
        for _, left, reset_s, window_s in readings:
            assert type(left) is int and left >= 0
            assert reset_s is None or 0 <= reset_s < math.inf
            assert window_s is None or window_s > 0
        understood += bool(readings)
    assert 300 < understood < 1400
