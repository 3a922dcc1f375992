"""The language between the engine and a store: a Batch of primitive steps in, an Outcome back.

A store applies a batch atomically, on its own clock:

1. If any check fails, it changes nothing and returns the checked records in `found`.
2. It works out the room for each charge, then for each lease. A step fits if its room covers its amount.
3. The batch is allowed if every step fits, shadow steps aside.
4. Unless it is a dry run: if allowed, the steps that fit and the writes take effect. Allowed or not, a
   charge that does not fit leaves what its operation's `refuse` returns.
"""

from __future__ import annotations

from enum import IntEnum

from msgspec import Struct

from caudal.engine.meters import Operation, State
from caudal.policy.units import SECOND_US

NEVER_US = 2**53 - 1  # the largest time that Lua holds exactly
LEASE_US = 15 * SECOND_US
# Spent counters linger this long, so that a clock set back still finds them.
LINGER_US = 60 * SECOND_US

# The hot steps are plain tuples, which unpack fastest.
# (key, value, until_us): fails unless the record has this value (None: absent) and now < until_us.
Check = tuple[bytes, bytes | None, int]
# (key, operation, amount)
Charge = tuple[bytes, Operation, int]


class LeaseAction(IntEnum):
    ACQUIRE = 0  # amount 1; its room is the ceiling less the unexpired holders
    COUNT = 1  # the same room, but it always fits and takes nothing
    RENEW = 2  # moves the deadline of a holder that has not been removed; always fits, with room 0
    RELEASE = 3  # always fits, with room 0


class Lease(Struct, frozen=True, gc=False):
    """A step on the set of slot holders under `key`. A holder counts while now < its deadline."""

    key: bytes
    action: LeaseAction
    holder: bytes = b""  # 16 random bytes
    ceiling: int = 0
    until_us: int = 0  # the deadline; 0 means LEASE_US from now
    shadow: bool = False
    durable: bool = False  # a job's slot, which outlives a reboot


class Write(Struct, frozen=True, gc=False):
    """Sets a record, which reads as absent from `expires_us` on. None deletes it."""

    key: bytes
    value: bytes | None
    expires_us: int = NEVER_US


class Batch(Struct, gc=False):
    checks: tuple[Check, ...] = ()
    charges: tuple[Charge, ...] = ()
    leases: tuple[Lease, ...] = ()
    writes: tuple[Write, ...] = ()
    dry_run: bool = False
    # A decision on a request, or its follow-up: `on_store_failure` answers it if the store cannot.
    degradable: bool = False
    # Follows up a degraded decision, so it belongs where that was counted.
    degraded: bool = False
    # The embedded store's note of when these checks held, so that it need not read the records on each use.
    held_in_transaction: int = -1
    held_until_us: int = 0


class Outcome(Struct, gc=False):
    now_us: int
    allowed: bool
    rooms: list[int]  # before the batch: for each charge, then each lease
    states: list[State | None]  # after the batch, for each charge
    found: list[bytes | None] | None = None  # for each check, if any of them failed
    degraded: bool = False  # answered by `on_store_failure`
    unavailable: bool = False  # and the answer was "deny"
