"""A batch whose keys are in several Cluster slots, which no one script may touch.

1. Look: a dry run in every slot. Most refusals and failed checks end here, with nothing to give back.
2. Take, slot by slot; then write, in the order given.
3. Do what is never refused: corrections, renewals and releases.
4. If any of that was refused or failed, undo step 2.

Nothing is admitted until every part has been taken, so a race or a crash can only admit too few.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterable

from msgspec.structs import replace

from caudal.engine.meters import Correction, Meter, State
from caudal.engine.steps import NEVER_US, Batch, Charge, Check, Lease, LeaseAction, Outcome, Write
from caudal.stores.redis.keyspace import tag_of
from caudal.stores.redis.script import Result

Part = tuple[int, Batch]  # a hash tag, and steps whose keys all have it
# Yields parts that can be sent together, and is sent their results.
Program = Generator[list[Part], list[Result], Result]

_NEEDS_ROOM = (LeaseAction.ACQUIRE, LeaseAction.COUNT)


def apply_in_parts(batch: Batch) -> Program:
    whole = _split(batch.checks, batch.charges, batch.leases, batch.writes)
    if len(whole) <= 1:
        return (yield [(next(iter(whole), 0), batch)])[0]

    takes = _split(
        charges=[charge for charge in batch.charges if isinstance(charge[1], Meter)],
        leases=[lease for lease in batch.leases if lease.action in _NEEDS_ROOM],
    )
    certain = _split(
        charges=[charge for charge in batch.charges if not isinstance(charge[1], Meter)],
        leases=[lease for lease in batch.leases if lease.action not in _NEEDS_ROOM],
    )
    tally = _Tally(batch)
    # Bare renewals skip the look, so that one lost shard does not cost the others theirs.
    looked_at = whole if batch.dry_run or batch.checks or batch.writes or takes else {}
    yield from tally.send([(tag, replace(part, writes=(), dry_run=True)) for tag, part in looked_at.items()])
    if batch.dry_run or tally.error or tally.stale:
        return tally.result()
    if not tally.allowed:
        yield from tally.penalize()
        return tally.result()

    undoing: list[Part] = []
    for tag, steps in [*takes.items(), *_split(writes=batch.writes).items()]:
        part = replace(steps, checks=whole[tag].checks)
        yield from tally.send([(tag, part)])
        if not tally.allowed:
            break
        undoing.append((tag, tally.undoing(part)))
    else:
        yield from tally.send(list(certain.items()))
    if not tally.allowed:
        yield from tally.send(undoing, counts=False)
    return tally.result()


class _Tally:
    """What the parts have answered so far, by key."""

    def __init__(self, batch: Batch) -> None:
        self.allowed, self.stale = True, False
        self.error: Exception | None = None
        self._batch = batch
        self._now_us = 0
        self._found = {key: value for key, value, _ in batch.checks}  # a check that passes finds what it expects
        self._rooms: dict[bytes | Lease, int] = {}
        self._states: dict[bytes, State | None] = {}

    def send(self, parts: list[Part], counts: bool = True) -> Generator[list[Part], list[Result], None]:
        """Parts that do not count only tidy up after a verdict, and cannot change it."""
        for (_, part), result in zip(parts, (yield parts), strict=True):
            if isinstance(result, Outcome):
                self._states.update(zip([key for key, _, _ in part.charges], result.states, strict=False))
            if counts:
                self._count(part, result)

    def penalize(self) -> Generator[list[Part], list[Result], None]:
        """Leave what a refusal leaves. Beside a slot that nobody can have, a charge cannot go through."""
        parts = []
        for key, operation, amount in self._batch.charges:
            state = self._states[key]
            if self._rooms[key] < amount and operation.refuse(state, self._now_us, amount) != state:
                never = Lease(key, LeaseAction.ACQUIRE, ceiling=0)
                parts.append((tag_of(key), Batch(charges=((key, operation, amount),), leases=(never,))))
        yield from self.send(parts, counts=False)

    def undoing(self, part: Batch) -> Batch:
        refunds = [
            (key, Correction(meter=meter, charged=state), -amount)
            for key, meter, amount in part.charges
            if isinstance(meter, Meter) and self._rooms[key] >= amount and (state := self._states[key])
        ]
        written = [write for write in part.writes if write.key in self._found]
        return Batch(
            checks=tuple((write.key, write.value, NEVER_US) for write in written),
            charges=tuple(refunds),
            leases=tuple(replace(lease, action=LeaseAction.RELEASE) for lease in part.leases),
            writes=tuple(replace(write, value=self._found[write.key]) for write in written),
        )

    def result(self) -> Result:
        batch = self._batch
        if self.error:
            return self.error
        if self.stale:
            return Outcome(self._now_us, False, [], [], [self._found[key] for key, _, _ in batch.checks])
        keys = [key for key, _, _ in batch.charges]
        rooms = [self._rooms[key] for key in keys] + [self._rooms[lease] for lease in batch.leases]
        return Outcome(self._now_us, self.allowed, rooms, [self._states[key] for key in keys])

    def _count(self, part: Batch, result: Result) -> None:
        if isinstance(result, Exception):
            self.allowed, self.error = False, self.error or result
            return
        self.allowed = self.allowed and result.allowed
        self._now_us = max(self._now_us, result.now_us)
        if result.found is None:
            steps: list[bytes | Lease] = [*(key for key, _, _ in part.charges), *part.leases]
            self._rooms.update(zip(steps, result.rooms, strict=True))
        else:
            self.stale = True
            self._found.update(zip([key for key, _, _ in part.checks], result.found, strict=True))


def _split(
    checks: Iterable[Check] = (),
    charges: Iterable[Charge] = (),
    leases: Iterable[Lease] = (),
    writes: Iterable[Write] = (),
) -> dict[int, Batch]:
    parts: defaultdict[int, tuple[list[Check], list[Charge], list[Lease], list[Write]]]
    parts = defaultdict(lambda: ([], [], [], []))
    for check in checks:
        parts[tag_of(check[0])][0].append(check)
    for charge in charges:
        parts[tag_of(charge[0])][1].append(charge)
    for lease in leases:
        parts[tag_of(lease.key)][2].append(lease)
    for write in writes:
        parts[tag_of(write.key)][3].append(write)
    return {tag: Batch(tuple(a), tuple(b), tuple(c), tuple(d)) for tag, (a, b, c, d) in parts.items()}
