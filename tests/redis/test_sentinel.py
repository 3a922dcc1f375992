from contextlib import suppress

import pytest
import redis

from caudal import StoreFault
from tests.support.processes import free_port, wait_until
from tests.support.redis_faults import POLICY, TIMEOUT, Traffic, counters_without_expiry
from tests.support.redis_servers import RedisServer, wait_for_replica


@pytest.fixture
def watched():
    """A primary, its replica, their Sentinel, and a URL whose first Sentinel is not running."""
    with (
        RedisServer(password="data") as primary,
        RedisServer(f"replicaof 127.0.0.1 {primary.port}", "masterauth data", password="data") as replica,
    ):
        wait_for_replica(replica)
        settings = [
            f"sentinel monitor main 127.0.0.1 {primary.port} 1",
            "sentinel auth-pass main data",
            "sentinel down-after-milliseconds main 1500",
            "sentinel failover-timeout main 3000",
        ]
        with RedisServer(*settings, sentinel=True, password="watch") as sentinel:
            wait_until(lambda: any(b"ok" in fields for fields in sentinel.ask("SENTINEL", "REPLICAS", "main")))
            hosts = f"127.0.0.1:{free_port()},{sentinel.address}"
            yield primary, replica, sentinel, f"redis+sentinel://:data@{hosts}/main?sentinel_password=watch"


def test_the_primary_is_killed_and_its_replica_takes_over(watched, limiter_on, caplog):
    primary, replica, _, url = watched
    limiter = limiter_on(url, POLICY, TIMEOUT)
    limiter.grant("standard", 2_000_000, ip="192.0.2.1")
    with Traffic(limiter) as traffic:
        wait_until(lambda: replica.client.dbsize() == primary.client.dbsize())
        primary.kill()
        traffic.wait_for(traffic.degraded)
        traffic.wait_for(traffic.shared)
    assert max(traffic.overcharges()) <= 1  # below 0 is what the replica had not yet received
    assert limiter.usage(ip="192.0.2.1")["standard"].ceiling == 2_000_000
    assert counters_without_expiry(replica) == []
    assert len(caplog.messages) == 2


def test_a_planned_failover_is_followed_while_the_old_primary_still_takes_writes(watched, limiter_on):
    primary, replica, sentinel, url = watched

    def fail_over():
        with suppress(redis.ResponseError):  # until it has heard enough from the replica
            return sentinel.ask("SENTINEL", "FAILOVER", "main")

    def replica_decides():
        with suppress(redis.ConnectionError):  # Sentinel hangs up on a replica's clients as it promotes it
            return any(name.startswith("cmdstat_eval") for name in replica.client.info("commandstats"))

    with Traffic(limiter_on(url, POLICY, TIMEOUT)) as traffic:
        wait_until(fail_over)
        wait_until(replica_decides)
        assert primary.client.info()["role"] == "master"
        traffic.wait_for(traffic.shared)
    assert max(traffic.overcharges()) <= 1


def test_a_wrong_service_is_a_fault_and_losing_the_sentinels_is_no_outage(watched, limiter_on, caplog):
    _, _, sentinel, url = watched
    with pytest.raises(StoreFault, match="mian"):
        limiter_on(url.replace("/main", "/mian"), POLICY).admit("standard", ip="192.0.2.1")
    limiter = limiter_on(url, POLICY)
    with Traffic(limiter) as traffic:
        sentinel.kill()
        assert limiter.store.inspect()[0].level == "ok"
        traffic.wait_for(traffic.shared)
    assert not traffic.degraded
    assert caplog.messages == []
    assert limiter_on(url, POLICY).admit("standard", ip="192.0.2.1").degraded  # it never learned the primary
