import random

import pytest

from caudal.policy.addresses import parse_counted_address

LIMIT = '[limits.a]\nrate = "1000/minute"\nper = "ip"\nmatch = "/**"'
PROXY = "10.0.0.1"
TRUSTING = 'trusted_proxies = ["10.0.0.0/24"]\n'


def counted_as(call, lines, peer=PROXY, header="X-Forwarded-For"):
    seen = []
    call.limiter.watch(lambda decision: seen.append(decision.subject["ip"]))
    assert call("/", [(header, line) for line in lines], peer=peer).status == 200
    return seen[0] if seen else "exempt"


@pytest.mark.parametrize(
    ("peer", "lines", "address"),
    [
        (PROXY, ["203.0.113.9"], "203.0.113.9"),
        (PROXY, ["1.1.1.1, 203.0.113.9"], "203.0.113.9"),
        (PROXY, ["1.1.1.1", "203.0.113.9, 10.0.0.2"], "203.0.113.9"),
        (PROXY, ["10.0.0.3, 203.0.113.9,"], "203.0.113.9"),
        (PROXY, ["203.0.113.9:4711"], "203.0.113.9"),
        (PROXY, ["::FFFF:cb00:7109"], "203.0.113.9"),
        (PROXY, ["[2001:db8::7]:443"], "2001:db8::/64"),
        (PROXY, ["1.1.1.1, unknown"], PROXY),
        (PROXY, ["1.1.1.1," * 50_000 + "203.0.113.9"], "203.0.113.9"),
        (PROXY, [], PROXY),
        ("::ffff:10.0.0.1", ["203.0.113.9"], "203.0.113.9"),
        ("198.51.100.1", ["203.0.113.9"], "198.51.100.1"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_forwarding_headers_are_read_from_the_right_through_trusted_proxies(serve, peer, lines, address):
    assert counted_as(serve(TRUSTING + LIMIT), lines, peer) == address


def test_by_default_no_forwarding_header_is_believed(serve):
    assert counted_as(serve(LIMIT), ["203.0.113.9"], "127.0.0.1") == "127.0.0.1"


def test_only_the_chosen_header_is_read(serve):
    call = serve(TRUSTING + 'forwarded_header = "Forwarded"\nipv6_prefix = 48\n' + LIMIT)
    assert counted_as(call, ["203.0.113.9"]) == PROXY
    assert (
        counted_as(call, ['for=1.1.1.1, proto=https;For="[2001:db8:1:2::7]:443"'], header="Forwarded")
        == "2001:db8:1::/48"
    )


def test_exempt_never_covers_a_trusted_proxys_own_address(serve):
    call = serve(TRUSTING + 'exempt = ["10.0.0.0/8"]\n' + LIMIT)
    assert counted_as(call, ["10.1.2.3"]) == "exempt"
    assert counted_as(call, ["10.1.2.3, 203.0.113.9"]) == "203.0.113.9"
    call("/", peer=PROXY)
    call("/", {"X-Forwarded-For": "junk"}, peer=PROXY)
    assert [state[2] for key, state in call.limiter.store.scan_counters(b"a/") if PROXY.encode() in key] == [2]


def test_an_exempt_ipv6_address_does_not_exempt_its_network(serve):
    call = serve('exempt = ["2001:db8::/128"]\n' + LIMIT)
    assert call("/", peer="2001:db8::").headers == {}
    assert "r=999" in call("/", peer="2001:db8::5").headers["ratelimit"]


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded"])
def test_fuzzed_headers_always_count_somebody_and_never_outvote_the_proxy(serve, header):
    call, chance = serve(TRUSTING + f'forwarded_header = "{header}"\n' + LIMIT), random.Random(5)
    pieces = [*',;:."[]%/ \t\xff\x00', "for=", "1.2.3.4", "10.0.0.9", "::", "ffff", "unix", "080", "9" * 200]
    for _ in range(200):
        junk = "".join(chance.choices(pieces, k=chance.randint(0, 9)))
        alone = counted_as(call, [junk], header=header)
        assert parse_counted_address(alone, 64) == alone
        appended = "for=" * (header == "Forwarded") + "203.0.113.9"
        assert counted_as(call, [f"{junk}, {appended}"], header=header) == "203.0.113.9"


def test_a_caller_cannot_borrow_loopbacks_exemption_by_forwarding_its_own_address(serve):
    call = serve('exempt = ["127.0.0.1"]\n' + LIMIT.replace("1000", "1"))
    headers = {"X-Forwarded-For": "198.51.100.1:50000"}  # as if uvicorn had taken the peer from it
    assert [call("/", headers).status for _ in range(2)] == [200, 429]
