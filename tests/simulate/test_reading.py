import gzip
import io
import json
import random
from datetime import timedelta, timezone

import pytest

from caudal import Policy
from caudal.engine.keys import digest
from caudal.simulate import logs
from caudal.simulate.callers import LoggedCallers
from caudal.simulate.entry import Unreadable
from caudal.simulate.formats import Parser
from caudal.simulate.logs import BadLog
from caudal.simulate.simulation import simulate
from tests.conftest import START
from tests.simulate.lines import combined, nginx_json, simulated

BY_CLIENT = """
trusted_proxies = ["10.0.0.1"]
identity.client = { header = "X-Client-Id" }
limits.standard = { rate = "2/minute", per = "client", match = "/**" }
"""
BY_ADDRESS = 'limits.standard = { rate = "2/minute", per = "ip", match = "/**" }'
LOG = [combined(second) for second in (0, 1, 2, 59, 60, 61)]

REQUEST = '"POST /a/7?token=x HTTP/1.1" 201'
NGINX = {"remote_addr": "10.0.0.1", "request": "POST /a/7?token=x HTTP/2.0", "status": 201, "remote_user": "acme"}
CADDY = {"remote_ip": "10.0.0.1", "method": "POST", "uri": "/a/7?token=x", "headers": {"X-Client-Id": ["acme"]}}
TRAEFIK = {"ClientAddr": "10.0.0.1:5123", "RequestMethod": "POST", "RequestPath": "/a/7?token=x", "Duration": 9}
OTHER = {"time": 1800000005, "ip": "10.0.0.1", "method": "POST", "path": "/a/7", "status": 201, "client": "acme"}
HOPS = {"X-Forwarded-For": ["198.51.100.1", "198.51.100.2"]}
ONE_REQUEST = {
    "common": f"10.0.0.1 - acme [15/Jan/2027:08:00:05 +0000] {REQUEST} -",
    "combined": f'10.0.0.1 - acme [15/Jan/2027:03:00:05 -0500] {REQUEST} 5 "-" "a \\"quoted\\" [agent]"',
    "vhost": f'api.example:443 10.0.0.1 - acme [15/Jan/2027:13:30:05 +0530] {REQUEST} 5 "-" "-"',
    "traefik common": f'10.0.0.1 - acme [15/Jan/2027:08:00:05 +0000] {REQUEST} 5 "-" "-" 1 "api@file" "-" 3ms',
    "nginx local time": json.dumps(NGINX | {"time_local": "15/Jan/2027:09:00:05 +0100", "request_time": 0.2}),
    "nginx iso time": json.dumps(NGINX | {"time_iso8601": "2027-01-15T09:00:07+01:00", "request_time": "2.4"}),
    "nginx msec": json.dumps(NGINX | {"msec": "1800000007.000", "request_time": "2.000"}),
    "milliseconds": json.dumps(NGINX | {"timestamp": 1800000005000}),
    "other json": json.dumps(OTHER | {"duration": 250}),  # in whatever unit
    "other json with a request id": json.dumps(OTHER | {"request": "req-17"}),
    "caddy": json.dumps({"ts": 1800000005.25, "request": CADDY, "user_id": "", "duration": 0.25, "status": 201}),
    "traefik": json.dumps(
        TRAEFIK
        | {"StartUTC": "2027-01-15T08:00:05.000000123Z", "time": "2027-01-15T08:00:09Z", "DownstreamStatus": 201}
        | {"ClientUsername": "-", "request_X-Client-Id": "acme"}
    ),
}


@pytest.fixture
def parse():
    policy = Policy.parse(BY_CLIENT + 'limits.exact = { rate = "1/s", per = "ip", match = "POST /a/7" }')
    return Parser(policy, LoggedCallers(policy, {})).parse


@pytest.mark.parametrize("line", ONE_REQUEST.values(), ids=ONE_REQUEST)
def test_each_format_gives_the_same_request(parse, line):
    entry = parse(line)
    assert (entry.at_us, entry.route.names, entry.status) == ((START + 5) * 10**6, ("standard", "exact"), 201)
    assert (entry.address.counted, entry.subject) == ("10.0.0.1", {"client": "acme"})


def test_formats_may_change_from_line_to_line(parse):
    lines = random.Random(1).choices(list(ONE_REQUEST.values()), k=500)
    assert [parse(line) for line in lines] == [parse(ONE_REQUEST["common"])] * 500


@pytest.mark.parametrize(
    "line",
    [
        {"ts": START, "request": CADDY | {"headers": {"X-Auth0user": ["007"]}}},
        TRAEFIK | {"time": "2027-01-15T08:00:09Z", "request_X-Auth0user": "007"},
    ],
)
def test_a_header_is_found_as_go_spells_it(line):
    report = simulated(BY_CLIENT.replace("X-Client-Id", "X-Auth0User"), [json.dumps(line) + "\n"] * 3)
    assert report.limits[0].refused_callers[0].subject == {"client": "007"}


@pytest.mark.parametrize(
    ("field", "more"),
    [
        ("request.host", {"request": CADDY | {"host": "acme"}}),
        ("resp_headers.X-Client", {"request": CADDY, "resp_headers": {"X-Client": ["acme"]}}),
        ("request.tenant", OTHER | {"request": {"tenant": "acme"}}),
        ("tenant.id", OTHER | {"tenant.id": "acme", "tenant": None}),
        ("parts", OTHER | {"parts": "acme"}),
        ("remote_ip", OTHER | {"remote_addr": "10.0.0.1", "remote_ip": "acme"}),
    ],
)
def test_any_field_can_name_the_caller(field, more):
    report = simulated(BY_CLIENT, [json.dumps({"ts": START} | more) + "\n"] * 3, fields={"client": field})
    assert report.limits[0].refused_callers[0].subject == {"client": "acme"}


@pytest.mark.parametrize(
    "line",
    [
        lambda peer: json.dumps({"ts": START, "request": CADDY | {"remote_ip": peer, "headers": HOPS}}) + "\n",
        lambda peer: combined(ip=peer).rstrip() + ' "198.51.100.1, 198.51.100.2"\n',
        lambda peer: nginx_json(ip=peer, http_x_forwarded_for="198.51.100.1, 198.51.100.2"),
    ],
)
def test_a_logged_forwarding_header_is_believed_only_from_a_trusted_proxy(line):
    report = simulated(f'trusted_proxies = ["10.0.0.1"]\n{BY_ADDRESS}', [line("10.0.0.1"), line("10.0.0.2")] * 3)
    assert {caller.subject["ip"] for caller in report.limits[0].refused_callers} == {"198.51.100.2", "10.0.0.2"}


@pytest.mark.parametrize(
    "variants",
    [
        [gzip.compress("".join(LOG).encode())],
        [gzip.compress("".join(LOG[:2]).encode()) + gzip.compress("".join(LOG[2:]).encode())],
        [["\ufeff", *(line.replace("\n", "\r\n \r\n") for line in LOG)]],
        ["".join(LOG).replace("curl", "café").encode("latin-1").rstrip()],
        [LOG[::-1]],
        [LOG[4:], [], LOG[:4]],
        [LOG[::2], LOG[1::2]],
        [[combined(s, zone=timezone(timedelta(hours=s % 24 - 12))) for s in (0, 1, 2, 59, 60, 61)]],
        [[*LOG[:3], nginx_json(59), *LOG[4:]]],
    ],
    ids=["gzip", "two gzips", "windows", "latin-1", "unordered", "rotated", "two hosts", "zones", "mixed"],
)
def test_a_log_as_it_is_really_found_gives_the_same_report(variants):
    clean = simulated(BY_ADDRESS, LOG)
    assert (clean.requests, clean.refused, clean.skipped) == (6, 2, 0)
    assert simulated(BY_ADDRESS, *variants) == clean


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (combined()[:50], "not in a known format"),
        (nginx_json()[:50], "broken JSON"),
        ('203.0.113.9 - - [15/Jan/2027:08:00:05 +0000] "\\x16\\x03" 400 0', "no request"),
        (combined(ip="host.example"), "no IP address"),
        (combined().replace("15/Jan", "31/Feb"), "time cannot be read"),
        (json.dumps(NGINX | {"time": "2027-01-15 08:00:05"}), "names no zone"),
        (json.dumps(NGINX | {"time": 12}), "out of range"),
        (json.dumps(OTHER | {"path": ["a"]}), "wrong kind of value"),
        ('{"level": "info", "ts": 1800000000, "msg": "serving"}', "no field for the address"),
        (combined(path="/" + "a" * 9000), "no request"),
        (combined(path="/" + "a" * (5 << 20)), "over 64 KiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_line_is_counted_and_shown_and_the_rest_goes_on(line, reason):
    report = simulated(BY_ADDRESS, [*LOG[:2], line.rstrip(), "\n", *LOG[2:], line])
    assert (report.requests, report.refused, report.skipped) == (6, 2, 2)
    assert (report.first_skipped.log, report.first_skipped.line) == ("log1", 3)
    assert reason in report.first_skipped.reason
    assert report.first_skipped.text[:3] == line[:3]


@pytest.mark.parametrize(
    "line",
    [
        'host - - [x] "GET /a?key=hunter2 HTTP/1.1" 200 0',
        "10.0.0.1 - sk_example_hunter2_0123456789 [15/Jan",
        '{"http_x_api_key": "hunter2", "status',
        '{"headers":{"X-Api-Key":["hunter2',
    ],
)
def test_a_skipped_line_is_shown_without_its_secrets(line):
    assert "hunter2" not in simulated(BY_ADDRESS, [*LOG, line]).first_skipped.text


@pytest.mark.parametrize(("field", "value"), [("http_x_api_key", "k1"), ("http_authorization", "Bearer k1")])
def test_a_credential_in_the_log_is_only_shown_as_its_digest(field, value):
    report = simulated(BY_CLIENT, [nginx_json(**{field: value})] * 3, fields={"client": field})
    assert report.limits[0].refused_callers[0].subject == {"client": digest("k1")}


def test_a_cut_gzip_gives_what_it_has_and_a_damaged_one_is_an_error():
    packed = gzip.compress("".join(LOG).encode())
    report = simulated(BY_ADDRESS, packed[:-8])
    assert (report.requests, report.skipped_by_reason) == (6, {"the gzip file is cut short there": 1})
    with pytest.raises(BadLog, match="log1: is a damaged gzip"):
        simulated(BY_ADDRESS, packed[:-8] + bytes(8))


@pytest.mark.parametrize(
    ("content", "message"), [(b"\n\n", "no line to replay"), (b"a,b\n1,2\n", "Line 1 was skipped")]
)
def test_a_file_with_no_request_is_an_error_and_not_a_clean_result(content, message):
    with pytest.raises(BadLog, match=message):
        simulated(BY_ADDRESS, content)


def test_a_line_that_never_ends_is_given_up_on():
    class Endless(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            buffer[:] = b"a" * len(buffer)
            return len(buffer)

    with pytest.raises(BadLog, match="line 1 is over 64 MiB"):
        simulate(Policy.parse(BY_ADDRESS), [("endless", io.BufferedReader(Endless()))])


def test_one_wild_time_spoils_nothing_and_lines_far_out_of_order_are_not_guessed_at(monkeypatch):
    monkeypatch.setattr(logs, "SORTED_LINES", 100)
    steady = [combined(minute * 60) for minute in range(1000)]
    report = simulated(BY_ADDRESS, [combined(10**9), *steady], steady)
    assert (report.requests, report.refused, report.skipped) == (2001, 0, 0)
    report = simulated(BY_ADDRESS, steady + steady[:10])
    assert (report.requests, report.refused, report.skipped) == (1000, 0, 10)


def mangled(dice):
    line = dice.choice(list(ONE_REQUEST.values()))
    if line.startswith("{") and dice.random() < 0.5:
        fields = json.loads(line)
        nested = fields.get("request")
        target = nested if isinstance(nested, dict) and dice.random() < 0.5 else fields
        odd = [None, True, -1, 1e308, 10**400, "", " ", "nan", "inf", "1:2"]
        odd += [[], [[]], {}, {"a": 1}, "\x00", "\ud800"]
        target[dice.choice(list(target))] = dice.choice(odd)
        return json.dumps(fields)
    for _ in range(dice.randint(1, 4)):
        at = dice.randrange(len(line) + 1)
        line = (
            line[:at]
            + dice.choice([*'"[]{}\\ :/%-+.09\x00é٣²', "", "\\x", "9" * 30])
            + line[at + dice.randrange(4) :]
        )
    return line or " "


def test_no_mangled_line_can_stop_a_simulation():
    dice = random.Random(6)
    lines = [mangled(dice) + "\n" for _ in range(15_000)]
    report = simulated(BY_CLIENT, lines)
    assert report.requests + report.skipped == len(lines)
    assert min(report.requests, report.skipped) > 3000


@pytest.mark.parametrize("unit", [" ", "a ", "[", '"', "\\", '] "', "1:", '{"a":'], ids=repr)
@pytest.mark.timeout(20)
def test_a_hostile_line_does_not_make_the_parser_backtrack(parse, unit):
    for start in ("", "10.0.0.1 - ", '10.0.0.1 - - [15/Jan/2027:08:00:05 +0000] "GET /') * 20:
        with pytest.raises(Unreadable):
            parse(start + unit * (60_000 // len(unit)))
