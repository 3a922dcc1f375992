"""Sets of slot holders. Each keeps a count, and its holders by name and by deadline, so no step scans it."""

from __future__ import annotations

from caudal.engine.steps import LEASE_US, Lease, LeaseAction
from caudal.stores.embedded.database import Transaction, entries_from
from caudal.stores.embedded.layout import LEASE_COUNT, LEASE_DEADLINE, LEASE_HOLDER, NUMBER

_END = b"\xfe"  # never in an engine key
_PURGE_AT_ONCE = 256


def room(transaction: Transaction, lease: Lease, now_us: int) -> int:
    """Drops expired holders on the way: for an acquire, only so many, unless it needs their room."""
    if lease.action not in (LeaseAction.ACQUIRE, LeaseAction.COUNT):
        return 0
    free = lease.ceiling - _count(transaction, lease.key)
    prefix = LEASE_DEADLINE + lease.key + _END
    expired: list[bytes] = []
    for entry, _ in entries_from(transaction, prefix, prefix):
        enough = lease.action is LeaseAction.ACQUIRE and len(expired) >= _PURGE_AT_ONCE and free > 0
        if enough or now_us < deadline_us(entry):
            break
        expired.append(entry)
        free += 1
    for entry in expired:
        drop(transaction, entry)
    return free


def apply(transaction: Transaction, lease: Lease, now_us: int) -> None:
    if lease.action is LeaseAction.COUNT:
        return
    held = _remove(transaction, lease.key, lease.holder)
    if lease.action is LeaseAction.ACQUIRE or (lease.action is LeaseAction.RENEW and held):
        deadline = NUMBER.pack(lease.until_us or now_us + LEASE_US)
        transaction.put(LEASE_HOLDER + lease.key + _END + lease.holder, deadline)
        transaction.put(LEASE_DEADLINE + lease.key + _END + deadline + lease.holder, b"")
        _add_to_count(transaction, lease.key, 1)


def set_key(deadline_entry: bytes) -> bytes:
    return deadline_entry[1:].partition(_END)[0]


def deadline_us(deadline_entry: bytes) -> int:
    return int.from_bytes(deadline_entry.partition(_END)[2][: NUMBER.size])


def drop(transaction: Transaction, deadline_entry: bytes) -> None:
    key, _, rest = deadline_entry[1:].partition(_END)
    _remove(transaction, key, rest[NUMBER.size :])


def _remove(transaction: Transaction, key: bytes, holder: bytes) -> bool:
    deadline = transaction.pop(LEASE_HOLDER + key + _END + holder)
    if deadline is not None:
        transaction.delete(LEASE_DEADLINE + key + _END + deadline + holder)
        _add_to_count(transaction, key, -1)
    return deadline is not None


def _count(transaction: Transaction, key: bytes) -> int:
    return int.from_bytes(transaction.get(LEASE_COUNT + key, b""))


def _add_to_count(transaction: Transaction, key: bytes, change: int) -> None:
    if count := _count(transaction, key) + change:
        transaction.put(LEASE_COUNT + key, NUMBER.pack(count))
    else:
        transaction.delete(LEASE_COUNT + key)
