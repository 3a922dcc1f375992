"""What only the embedded store has to survive: forks, kills, reboots and disks."""

import errno
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import lmdb
import pytest

from caudal import Limiter, StoreFault
from caudal.stores.embedded import checkpoints, files, locks, upkeep
from caudal.stores.embedded.layout import CHECKPOINT
from caudal.testing import ManualClock
from tests.support.processes import running, wait_until

# Forking beside threads is the point of several of these tests.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

POLICY = """
[limits.standard]
rate = "600/minute"
per = "client"
[limits.left]
rate = "1000000000/minute"
per = "client"
[limits.right]
rate = "1000000000/month"
per = "client"
[jobs.export]
running = 1
per = "client"
phases = [{ name = "run", within = "1h" }]
"""


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture
def limiter(limiter_for):
    return limiter_for(POLICY)


@pytest.fixture
def folder(limiter, tmp_path):
    return tmp_path / "store" / limiter.policy.namespace


def race(limiter, threads=4, each=200):
    def admit(_):
        return sum(limiter.admit("standard", client="acme").allowed for _ in range(each))

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(admit, range(threads)))


def race_afresh(policy, store, now):
    return race(Limiter(policy, store=store, clock=ManualClock(now)))


@pytest.mark.parametrize("lmdb_locks", [True, False], ids=["linux", "file-locks"])
def test_forked_workers_and_their_threads_admit_exactly_the_limit(limiter_for, monkeypatch, lmdb_locks):
    monkeypatch.setattr(locks, "LMDB_LOCKS_RECOVER", lmdb_locks and locks.LMDB_LOCKS_RECOVER)
    limiter, context = limiter_for(POLICY), multiprocessing.get_context("fork")
    counts = context.SimpleQueue()
    workers = [context.Process(target=lambda: counts.put(race(limiter))) for _ in range(4)]
    for worker in workers:
        worker.start()
    assert race(limiter) + sum(counts.get() for _ in workers) == 600
    for worker in workers:
        worker.join()


@pytest.mark.parametrize(("shared", "admitted"), [(True, 600), (False, 2400)])
def test_spawned_workers_admit_exactly_the_limit_because_they_share_a_store(
    limiter, store, clock, shared, admitted
):
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        worker = limiter.policy.path, store if shared else "memory://", clock()
        assert sum(pool.starmap(race_afresh, [worker] * 4)) == admitted


def test_a_fork_beside_busy_threads_neither_hangs_nor_loses_counts(limiter):
    stop = threading.Event()

    def spin():
        count = 0
        while not stop.is_set():
            count += limiter.admit("left", client="acme").allowed
        return count

    with ThreadPoolExecutor(2) as pool:
        spinners = [pool.submit(spin) for _ in range(2)]
        try:
            for _ in range(30):
                child = multiprocessing.get_context("fork").Process(
                    target=lambda: limiter.admit("left", client="acme")
                )
                child.start()
                child.join(20)
                child.kill()
                assert child.exitcode == 0
        finally:
            stop.set()
    assert limiter.usage(client="acme")["left"].used == 30 + sum(spinner.result() for spinner in spinners)


def test_200_kills_leave_no_hang_no_half_charge_and_no_lost_grant(limiter):
    context, chance = multiprocessing.get_context("fork"), random.Random(9)
    acknowledged = context.RawArray("q", 204)

    def work(number):
        for turn in range(1, 10**9):
            limiter.admit("left", "right", client="acme")
            if turn % 50 == 1:
                limiter.grant("standard", turn, client=number)
                acknowledged[number] = turn

    def spawn(number):
        worker = context.Process(target=work, args=[number], daemon=True)
        worker.start()
        return number, worker

    workers = [spawn(number) for number in range(4)]
    for number in range(4, 208):
        oldest, victim = workers.pop(0)
        if oldest % 2:  # the rest may die while they are still opening the store
            wait_until(lambda: acknowledged[oldest], what="a worker to get the lock")  # noqa: B023
        time.sleep(chance.random() / 200)
        os.kill(victim.pid, signal.SIGKILL)
        victim.join()
        if number < 204:
            workers.append(spawn(number))

    usage = limiter.usage(client="acme")
    assert usage["left"].used == usage["right"].used > 200
    for number, granted in enumerate(acknowledged):
        if granted:
            assert limiter.usage(client=number)["standard"].ceiling in (granted, granted + 50)


def test_a_writer_killed_before_its_commit_hides_no_later_change(limiter):
    assert limiter.admit("standard", client="acme").ceilings == {"standard": 600}

    def announce_and_die():
        databases = limiter.store._files.open()
        databases.checker.announce(databases.records.write())
        os.kill(os.getpid(), signal.SIGKILL)

    writer = multiprocessing.get_context("fork").Process(target=announce_and_die)
    writer.start()
    writer.join()
    assert limiter.admit("standard", client="acme").ceilings == {"standard": 600}
    limiter.grant("standard", 700, client="acme")  # its transaction has the number that was announced
    assert limiter.admit("standard", client="acme").ceilings == {"standard": 700}


@pytest.mark.parametrize("damage", ["garbage", "emptied", "deleted", "intact"])
def test_after_a_reboot_the_counter_file_is_rebuilt_from_the_records(
    limiter, limiter_for, folder, monkeypatch, damage
):
    limiter.admit("left", "right", client="acme", cost=7)
    limiter.grant("standard", 700, client="acme")
    job = limiter.jobs.start("export", client="acme")
    limiter.close()
    monkeypatch.setattr(files, "boot_id", lambda: b"another boot")
    if damage == "deleted":
        (folder / "counters.mdb").unlink()
    elif damage != "intact":
        (folder / "counters.mdb").write_bytes(random.Random(1).randbytes(1 << 16 if damage == "garbage" else 0))

    rebooted = limiter_for(POLICY)

    usage = rebooted.usage(client="acme")
    assert (usage["left"].used, usage["right"].used, usage["export"].used) == (0, 7, 1)
    assert usage["standard"].ceiling == 700
    assert rebooted.jobs.get(job.id) == job


def test_a_counter_file_of_garbage_is_rebuilt_without_a_reboot_too(limiter, limiter_for, folder):
    limiter.admit("right", client="acme", cost=7)
    limiter.close()
    (folder / "counters.mdb").write_bytes(b"garbage" * 9999)
    assert limiter_for(POLICY).usage(client="acme")["right"].used == 7


def test_long_quotas_are_checkpointed_with_no_further_calls(limiter, store, clock, folder):
    limiter.close()
    code = f"""
import time, caudal
limiter = caudal.Limiter({str(limiter.policy.path)!r}, clock=caudal.testing.ManualClock({clock()}))
limiter.admit("right", client="acme", cost=7)
time.sleep({checkpoints.EVERY_S + 1.5})
print("idle", flush=True)
time.sleep(60)
"""
    with running([sys.executable, "-c", code], env={"CAUDAL_STORE": store}) as process:
        wait_until(lambda: "idle" in process.output())
    (folder / "counters.mdb").unlink()
    with Limiter(limiter.policy, store=store, clock=clock) as rebuilt:
        assert rebuilt.usage(client="acme")["right"].used == 7


def test_spent_counters_and_records_are_swept_so_the_files_level_off(limiter, clock, folder):
    sizes = []
    for minute in range(8):
        for number in range(2000):
            limiter.admit("standard", client=f"{random.Random(minute * 2000 + number).random()}")
        for number in range(10):
            limiter.jobs.start("export", client=f"{minute}-{number}")
        clock.advance(8 * 86400)
        sizes.append([part.env.stat()["entries"] for part in limiter.store._files.both()])
    assert max(counters for _, counters in sizes) < 4000
    assert max(records for records, _ in sizes) < 100


def test_a_full_store_keeps_known_callers_and_new_ones_share_a_counter(limiter, clock, monkeypatch, caplog):
    monkeypatch.setattr(upkeep, "CAPACITY_BYTES", 64 << 10)
    limiter.admit("standard", client="known", cost=599)
    flood = sum(limiter.admit("standard", client=f"flood-{number}").allowed for number in range(5000))
    assert 600 < flood < 2500
    assert [limiter.admit("standard", client="known").allowed for _ in range(2)] == [True, False]
    assert caplog.text.count("CAUDAL_STORE") == 1
    clock.advance(60)
    wait_until(
        lambda: (
            limiter.admit("standard", client=os.urandom(4).hex()).remaining["standard"] == 599
            and not limiter.store._upkeep.full
        )
    )


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_names_the_setting(limiter_for, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "posix_fallocate", fail)
    with pytest.raises(StoreFault, match=f"{os.strerror(code)}.*CAUDAL_STORE"):
        limiter_for(POLICY)


def test_a_file_in_the_folders_place_names_the_setting(limiter_for, tmp_path):
    (tmp_path / "store").touch()
    with pytest.raises(StoreFault, match="CAUDAL_STORE"):
        limiter_for(POLICY)


@pytest.mark.skipif(not locks.LMDB_LOCKS_RECOVER, reason="LMDB's own locks are used only on Linux")
def test_another_container_with_our_process_id_is_named_as_the_cause(limiter, limiter_for, folder):
    limiter.close()
    twin = f"""
import fcntl, time
file = open({str(folder / "records.mdb-lock")!r}, "r+b")
fcntl.lockf(file, fcntl.LOCK_EX, 1, {os.getpid()})
print("locked", flush=True)
time.sleep(60)
"""
    with running([sys.executable, "-c", twin]) as process:
        wait_until(lambda: "locked" in process.output())
        with pytest.raises(StoreFault, match="PID namespace"):
            limiter_for(POLICY)


def test_a_later_format_is_refused_and_left_alone(limiter, limiter_for, folder):
    limiter.close()
    with lmdb.open(str(folder / "records.mdb"), subdir=False) as env, env.begin(write=True) as transaction:
        assert transaction.replace(b"\x00format", b"2") == b"1"
    before = (folder / "records.mdb").read_bytes()
    with pytest.raises(StoreFault, match="has format 2"):
        limiter_for(POLICY)
    assert (folder / "records.mdb").read_bytes() == before


def test_a_throwaway_store_leaves_nothing_behind(tmp_path):
    code = "import caudal, os; l = caudal.Limiter(caudal.Policy(), store='memory://'); print(os.listdir())"
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    assert b"caudal-" in output
    assert not list(tmp_path.iterdir())


def test_the_interpreters_switch_interval_is_left_as_it_was(limiter):
    before = sys.getswitchinterval()
    race(limiter, threads=8)
    assert sys.getswitchinterval() == before


def test_spent_checkpoints_are_swept_even_if_no_record_is_ever_changed(limiter, clock):
    sizes = []
    for round_ in range(6):
        for number in range(300):
            limiter.admit("right", client=f"{round_}-{number}")
        limiter.store._checkpointer.flush()
        sizes.append(len(list(limiter.store._files.both()[0].scan(CHECKPOINT))))
        clock.advance(40 * 86400)
    assert min(sizes) >= 300
    assert max(sizes) <= 600


def test_a_closed_stores_folder_can_be_moved_and_opened_again(limiter, limiter_for, tmp_path):
    limiter.admit("standard", client="acme", cost=7)
    limiter.close()
    moved = (tmp_path / "store").rename(tmp_path / "moved")
    assert limiter_for(POLICY, store=moved).usage(client="acme")["standard"].used == 7
