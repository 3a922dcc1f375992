"""URLs, logins, TLS, faults, and what `caudal check` is told."""

import asyncio
import ssl
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from caudal import PolicyError, StoreFault
from caudal.stores.redis.url import parse_url
from tests.support.processes import free_port
from tests.support.redis_servers import RedisServer

POLICY = '[limits.standard]\nrate = "5/10y"\nper = "client"'


def assert_works(limiter):
    """Sync, then async through the thread, then async on the loop."""
    decisions = [limiter.admit("standard", client="a")]
    decisions += [asyncio.run(limiter.admit_async("standard", client="a")) for _ in range(2)]
    assert [each.remaining["standard"] for each in decisions if not each.degraded] == [4, 3, 2]


def fault_of(limiter):
    """All that would be printed."""
    for _ in range(2):  # the second finds itself alone
        with pytest.raises(StoreFault):
            asyncio.run(limiter.admit_async("standard", client="a"))
    with pytest.raises(StoreFault) as fault:
        limiter.admit("standard", client="a")
    assert not limiter.store.degraded
    assert [finding.level for finding in limiter.store.inspect()] == ["error"]
    return "".join(traceback.format_exception(fault.value))


@pytest.mark.parametrize(
    ("url", "kind", "addresses", "tls", "db"),
    [
        ("redis://cache", "", [("cache", 6379)], False, 0),
        ("VALKEYS://[::1]:7000/3", "", [("::1", 7000)], True, 3),
        ("unix:///run/redis.sock?db=2", "", [("/run/redis.sock", 0)], False, 2),
        ("redis+sentinel://a,[::1]:5000/main/4", "sentinel", [("a", 26379), ("::1", 5000)], False, 4),
        ("rediss+cluster://u:p@a:7000,b:7001", "cluster", [("a", 7000), ("b", 7001)], True, 0),
    ],
)
def test_urls(url, kind, addresses, tls, db):
    found = parse_url(url)
    assert (found.kind, found.addresses, found.tls, found.options["db"]) == (kind, addresses, tls, db)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("redis://:hunter/2@cache", "percent-encode"),
        ("redis://me:1#hunter@cache", "percent-encode"),
        ("redis://me:1?hunter@cache", "option"),
        ("redis://:hunter@", "host and port"),
        ("redis://:hunter@cache:99999", "host and port"),
        ("redis://:hunter@cache/main", "database number"),
        ("redis://:hunter@a,b", "redis+cluster://"),
        ("redis://:hunter@cache?retry_on_timeout=true", "option"),
        ("redis://:hunter@cache?ssl_cert_reqs=none", "option"),
        ("rediss://:hunter@cache?ssl_ca_certs=missing.pem", "not a file"),
        (f"rediss://:hunter@cache?ssl_keyfile={sys.executable}", "needs an ssl_certfile"),
        ("rediss://:hunter@cache?ssl_check_hostname=maybe", "true or false"),
        ("redis+sentinel://:hunter@a", "name of the service"),
        ("redis+cluster://:hunter@a/1", "always 0"),
        ("unix://:hunter@redis.sock", "whole path"),
    ],
)
def test_a_bad_url_gets_advice_that_shows_no_password(limiter_on, url, advice):
    with pytest.raises(PolicyError) as mistake:
        limiter_on(url, POLICY)
    assert advice in str(mistake.value)
    assert "hunter" not in "".join(traceback.format_exception(mistake.value))


def test_passwords_users_and_databases(limiter_on, caplog):
    wrong = "hunter2"
    with RedisServer("user app on >pw ~caudal:* +@all -@dangerous", password="p@ss/word") as server:
        assert_works(limiter_on(f"valkey://:p%40ss%2Fword@{server.address}/1", POLICY))
        limited = limiter_on(f"redis://app:pw@{server.address}/2", POLICY)
        assert_works(limited)
        assert "INFO is not allowed" in limited.store.inspect()[0].message
        assert set(server.client.info("keyspace")) == {"db1", "db2"}
        for login in ("", f":{wrong}@", f"app:{wrong}@"):
            fault = fault_of(limiter_on(f"redis://{login}{server.address}", POLICY))
            assert "refused the login" in fault
            assert wrong not in fault
    assert caplog.messages == []


def test_a_password_that_is_not_wanted_or_a_database_that_is_not_there_is_a_fault(server, limiter_on):
    assert "refused the login" in fault_of(limiter_on(f"redis://:pw@{server.address}", POLICY))
    assert "DB index" in fault_of(limiter_on(f"redis://{server.address}/99", POLICY))
    assert server.client.dbsize() == 0


def test_a_server_that_quotes_the_login_back_leaks_no_password(limiter_on):
    password = "hunter2"
    with RedisServer('rename-command AUTH ""') as server:
        assert password not in fault_of(limiter_on(f"redis://:{password}@{server.address}", POLICY))


def test_a_unix_socket(limiter_on):
    with tempfile.TemporaryDirectory(dir="/tmp") as short, RedisServer(f"unixsocket {short}/redis.sock"):
        assert_works(limiter_on(f"unix://{short}/redis.sock", POLICY))


@pytest.fixture
def tls_server(tmp_path):
    """The file that is its certificate, key and authority, and its port."""
    pem, port = write_certificate(tmp_path / "localhost.pem"), free_port()
    with RedisServer(f"tls-port {port}", *(f"tls-{kind}-file {pem}" for kind in ("cert", "key", "ca-cert"))):
        yield pem, port


def test_tls_checks_the_certificate_and_the_name(limiter_on, tls_server):
    pem, port = tls_server
    mine = f"ssl_certfile={pem}&ssl_keyfile={pem}"
    assert_works(limiter_on(f"rediss://localhost:{port}?{mine}&ssl_ca_certs={pem}", POLICY))
    for url in (f"localhost:{port}?{mine}", f"127.0.0.1:{port}?{mine}&ssl_ca_certs={pem}"):
        assert "is not trusted" in fault_of(limiter_on(f"rediss://{url}", POLICY))
    for db, unchecked in enumerate([f"ssl_ca_certs={pem}&ssl_check_hostname=false", "ssl_cert_reqs=none"], 1):
        assert_works(limiter_on(f"rediss://127.0.0.1:{port}/{db}?{mine}&{unchecked}", POLICY))


def test_commands_and_replies_of_many_tls_records(limiter_on, tls_server):
    pem, port = tls_server
    policy = '[jobs.work]\nrunning = 1\nper = "client"\nphases = [{ name = "run", within = "1h" }]'
    jobs = limiter_on(f"rediss://localhost:{port}?ssl_certfile={pem}&ssl_ca_certs={pem}", policy).jobs
    job = asyncio.run(jobs.start_async("work", client="a", data="x" * 60_000))
    assert asyncio.run(jobs.get_async(job.id)).data == jobs.get(job.id).data == "x" * 60_000


@pytest.mark.parametrize("delay_s", [0, 0.1])
def test_no_client_certificate_is_a_fault_even_if_the_server_hangs_up_before_we_write(
    limiter_on, tls_server, monkeypatch, delay_s
):
    pem, port = tls_server
    sendall = ssl.SSLSocket.sendall
    monkeypatch.setattr(ssl.SSLSocket, "sendall", lambda *arguments: time.sleep(delay_s) or sendall(*arguments))
    assert "refused TLS" in fault_of(limiter_on(f"rediss://localhost:{port}?ssl_ca_certs={pem}", POLICY))


@pytest.mark.parametrize("option", ["ssl_ca_certs", "ssl_certfile"])
def test_a_broken_tls_file_is_a_fault_until_it_is_replaced(limiter_on, tls_server, tmp_path, option):
    pem, port = tls_server
    (broken := tmp_path / "broken.pem").write_text("nonsense")
    query = urlencode({"ssl_ca_certs": pem, "ssl_certfile": pem, option: broken})
    limiter = limiter_on(f"rediss://localhost:{port}?{query}", POLICY)
    assert "TLS files" in fault_of(limiter)
    broken.write_bytes(pem.read_bytes())
    assert_works(limiter)


def write_certificate(path):
    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=test"),
        datetime.now(UTC),
    )
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private)
    return path


def test_a_server_without_scripts_is_a_fault(limiter_on):
    with RedisServer("user default on nopass ~* +@all -@scripting") as server:
        assert "cannot be used" in fault_of(limiter_on(server.url, POLICY))


def test_a_damaged_key_is_a_fault_for_its_caller_alone(server, limiter_on):
    limiter = limiter_on(server.url, POLICY)
    limiter.admit("standard", client="damaged")
    server.client.set(*server.client.keys("*damaged"), "nonsense")

    async def together():
        calls = (limiter.admit_async("standard", client=client) for client in ("a", "damaged", "b"))
        return await asyncio.gather(*calls, return_exceptions=True)

    first, damaged, last = asyncio.run(together())
    assert isinstance(damaged, StoreFault)
    assert "script failed" in str(damaged)
    assert first.remaining == last.remaining == {"standard": 4}


def test_another_format_is_a_fault(server, limiter_on):
    assert_works(limiter_on(server.url, POLICY))
    server.client.setrange(*server.client.keys("*format"), 8, "2")
    assert "has format 2" in fault_of(limiter_on(server.url, POLICY))


def test_inspecting_tells_of_eviction_persistence_memory_and_an_outage(server, limiter_on):
    store = limiter_on(server.url, POLICY).store

    def complaints():
        return [(finding.level, finding.message) for finding in store.inspect() if finding.level != "ok"]

    ((level, message),) = complaints()
    assert (level, "appendonly yes" in message) == ("warning", True)
    server.client.config_set("appendonly", "yes")
    assert complaints() == []
    server.client.config_set("maxmemory", 1)
    assert ["Raise maxmemory" in message for _, message in complaints()] == [True]
    server.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    ((level, message),) = complaints()
    assert (level, "noeviction" in message) == ("error", True)
    server.kill()
    ((level, message),) = complaints()
    assert (level, "unavailable" in message) == ("error", True)


def test_redis_py_is_loaded_only_for_a_redis_url_and_its_absence_names_the_extra(policy_file):
    program = f"""
import sys
from caudal import Limiter
Limiter({str(policy_file(POLICY))!r}).admit("standard", client="a")
print("redis" in sys.modules)
sys.modules["redis"] = None
Limiter({str(policy_file(POLICY))!r}, store="redis://127.0.0.1:{free_port()}")
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stdout == "False\n"
    assert "install caudal[redis]" in ran.stderr
