import asyncio
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from redis.crc import key_slot

from caudal import Refused, StoreFault
from caudal.engine.keys import key_part
from caudal.stores.redis.keyspace import COUNTER, Keyspace
from tests.support.processes import wait_until
from tests.support.redis_faults import ADDRESSES, POLICY, TIMEOUT, Traffic, counters_without_expiry
from tests.support.redis_servers import cluster, cluster_url

SPANNING = """
[limits.standard]
rate = "40/10y"
per = "client"
[limits.everyone]
rate = "150/10y"
per = []
[jobs.assembly]
running = 5
per = "client"
charges = ["standard", "everyone"]
phases = [{ name = "upload", within = "1h" }, { name = "work", within = "5h" }]
"""


def slot_of(address):
    return key_slot(Keyspace("any").name(COUNTER, key_part("ip", address)))


def shard_of(address):
    return next(index for index in range(3) if slot_of(address) < 16384 * (index + 1) // 3)


def race(count, work):
    start = threading.Barrier(count)

    def run(index):
        start.wait()
        return work(index)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))


def test_a_client_limit_and_a_global_one_never_admit_too_many_and_give_back_the_rest(shared_cluster, limiter_on):
    limiter = limiter_on(cluster_url(shared_cluster), SPANNING)
    clients = ["greedy"] * 5 + ["a", "{b}", "c}", "d", "e"]

    async def burst():
        calls = (limiter.admit_async("standard", "everyone", client=client) for client in clients * 8)
        return await asyncio.gather(*calls)

    def work(index):
        if index % 2:
            return asyncio.run(burst())
        return [limiter.admit("standard", "everyone", client=client) for client in clients * 8]

    admitted = Counter(decision.subject["client"] for some in race(6, work) for decision in some if decision)
    assert (admitted.total(), max(admitted.values())) == (150, 40)
    assert {client: limiter.usage(client=client)["standard"].used for client in admitted} == admitted
    assert limiter.usage()["everyone"].used == 150


def test_threads_can_look_up_the_shards_at_once(shared_cluster, limiter_on):
    store = limiter_on(cluster_url(shared_cluster), SPANNING).store
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        scans = race(8, lambda _: [list(store.scan_leases(b"")) for _ in range(60)])
    finally:
        sys.setswitchinterval(interval)
    assert scans == [[[]] * 60] * 8


def test_customers_spread_over_the_shards_and_scans_find_them_all(shared_cluster, limiter_on):
    limiter = limiter_on(cluster_url(shared_cluster)[: -len(shared_cluster[2].address) - 1], SPANNING)
    for number in range(60):
        limiter.admit("standard", client=f"{{same}}-{number}")
    assert all(node.client.keys(f"caudal:{limiter.policy.namespace}:*c:*") for node in shared_cluster)
    assert len(list(limiter.store.scan_counters(b"standard"))) == 60
    assert sum("reachable" in finding.message for finding in limiter.store.inspect()) == 3


def test_racing_starts_keep_the_cap_and_a_job_keeps_its_slot_as_it_moves(shared_cluster, limiter_on, clock):
    limiter = limiter_on(cluster_url(shared_cluster), SPANNING, clock=clock)

    def start(_):
        with suppress(Refused):
            return limiter.jobs.start("assembly", client="acme")

    jobs = list(filter(None, race(12, start)))
    assert len(jobs) == len(list(limiter.jobs.list())) == limiter.usage()["everyone"].used == 5
    for job in jobs[:2]:
        limiter.jobs.advance(job.id, "work")
    limiter.jobs.finish(jobs[0].id)
    clock.advance(3600)
    assert limiter.usage(client="acme")["assembly"].used == 1


@pytest.mark.parametrize("claim", ["idempotency_key", "id"])
def test_racing_repeats_of_a_start_make_one_job(shared_cluster, limiter_on, claim):
    limiter = limiter_on(cluster_url(shared_cluster), SPANNING)
    jobs = race(5, lambda _: limiter.jobs.start("assembly", client="acme", **{claim: "once"}))
    assert {job.id for job in jobs} == {job.id for job in limiter.jobs.list()}
    assert {name: usage.used for name, usage in limiter.usage(client="acme").items()} == dict.fromkeys(
        ["standard", "everyone", "assembly"], 1
    )


def test_a_plain_url_for_a_cluster_is_a_fault_with_the_fix(shared_cluster, limiter_on):
    limiter = limiter_on(shared_cluster[0].url, SPANNING)
    with pytest.raises(StoreFault, match=r"redis\+cluster://"):
        limiter.admit("standard", "everyone", client="acme")


def test_a_full_cluster_has_one_overflow_counter(shared_cluster, limiter_on):
    limiter = limiter_on(cluster_url(shared_cluster), SPANNING)
    limiter.admit("standard", "everyone", client="known")
    try:
        for node in shared_cluster:
            node.client.config_set("maxmemory", 1)
        assert sum(limiter.admit("standard", "everyone", client=f"new-{n}").allowed for n in range(50)) == 40
        assert limiter.admit("standard", "everyone", client="known").remaining == {"standard": 38, "everyone": 108}
    finally:
        for node in shared_cluster:
            node.client.config_set("maxmemory", 0)


def test_moving_a_slot_and_then_losing_a_primary(limiter_on, caplog):
    with cluster(replicas=True) as nodes:
        limiter = limiter_on(cluster_url(nodes), POLICY, TIMEOUT)

        def move(address, meanwhile):
            slot, source, target = slot_of(address), nodes[shard_of(address)], nodes[(shard_of(address) + 1) % 3]
            target.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
            source.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
            names = source.ask("CLUSTER", "GETKEYSINSLOT", slot, 100)
            source.ask("MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "KEYS", *names)
            meanwhile()
            for node in (target, source):
                node.ask("CLUSTER", "SETSLOT", slot, "NODE", target.id)

        with Traffic(limiter) as traffic:
            move(ADDRESSES[2], lambda: time.sleep(0.03))
            traffic.wait_for(traffic.shared)
            assert not traffic.degraded
            move(ADDRESSES[3], lambda: traffic.wait_for(traffic.degraded, [ADDRESSES[3]]))
            traffic.wait_for(traffic.shared)
        assert set(traffic.degraded) == {ADDRESSES[3]}
        assert traffic.overcharges() == {0}
        assert ["longer to move" in message for message in caplog.messages] == [True]

        lost = [address for address in ADDRESSES[4:] if shard_of(address) == 0]
        spared = [address for address in ADDRESSES[4:] if shard_of(address) != 0]
        assert lost
        assert spared
        with traffic:
            nodes[0].kill()
            traffic.wait_for(traffic.degraded, lost)
            traffic.wait_for(traffic.shared)
            wait_until(lambda: not limiter.store.degraded)
        assert not any(traffic.degraded[address] for address in spared)
        assert max(traffic.overcharges()) <= 1
        assert counters_without_expiry(nodes[3]) == []


def test_a_key_that_the_script_empties_while_its_slot_moves_is_no_fault(limiter_on, clock):
    with cluster() as nodes:
        policy = '[jobs.work]\nrunning = 2\nper = "ip"\nphases = [{ name = "run", within = "5s" }]'
        limiter, address = limiter_on(cluster_url(nodes), policy, clock=clock), ADDRESSES[0]
        limiter.grant("work", 3, ip=address)  # so that none of its keys is missing, and the script is let in
        limiter.jobs.start("work", ip=address)
        clock.advance(6)
        source, target = nodes[shard_of(address)], nodes[shard_of(address) - 1]
        source.ask("CLUSTER", "SETSLOT", slot_of(address), "MIGRATING", target.id)
        assert limiter.usage(ip=address)["work"].degraded


def test_a_node_with_too_many_clients_is_an_outage_and_no_fault(limiter_on):
    with cluster() as nodes:
        for node in nodes:
            node.client.config_set("maxclients", 1)
        limiter = limiter_on(cluster_url(nodes), POLICY)
        assert limiter.admit("standard", ip=ADDRESSES[0]).degraded
        for node in nodes:
            node.client.config_set("maxclients", 100)
        wait_until(lambda: not limiter.admit("standard", ip=ADDRESSES[0]).degraded)
