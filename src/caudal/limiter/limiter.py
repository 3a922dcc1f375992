"""The public object."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self
from weakref import WeakSet

from caudal.engine.decision import Decision, Refused
from caudal.engine.planner import Cost, Planner
from caudal.engine.subjects import Value
from caudal.errors import PolicyError, suggest
from caudal.limiter import records
from caudal.limiter.admission import Admission, Watcher, settlement
from caudal.limiter.clock import Clock, ManualClock
from caudal.limiter.hold import Hold
from caudal.limiter.jobs import JobDesk
from caudal.limiter.opening import locate, open_host_store, open_store
from caudal.limiter.programs import Program, awaitable, blocking, preview
from caudal.limiter.records import Change, Duration
from caudal.limiter.usage import Usage, usage
from caudal.policy import Policy
from caudal.policy.model import IP
from caudal.stores import Store
from caudal.stores.embedded import EmbeddedStore

# A store is opened with these, so they cannot change under a running limiter.
_FIXED_AT_START = {
    "store": "store",
    "namespace": "namespace",
    "store_timeout": "store_timeout_us",
    "on_store_failure": "on_store_failure",
}


class Follower(Protocol):
    """Something built from a limiter's policy."""

    def follow_policy(self) -> None:
        """Build it again, or raise if the new policy will not do."""


class Limiter:
    """Enforces one policy. Make one and share it: it is safe across threads, tasks and forks.

    `policy` is a file (default: CAUDAL_POLICY, then ./caudal.toml) or a `Policy`.
    `identity` maps a dimension to a function, sync or async, from a `caudal.Request` to the caller or None.
    `on_refusal` is called with each refused `Decision`.
    `renderer` turns a `caudal.Refusal` into the content type and body to send.
    """

    in_this_process: ClassVar[WeakSet[Limiter]] = WeakSet()  # how `caudal serve --app` finds the app's own

    def __init__(
        self,
        policy: str | os.PathLike[str] | Policy | None = None,
        *,
        store: str | os.PathLike[str] | None = None,
        clock: Clock | None = None,
        identity: Mapping[str, Callable[[Any], Any]] | None = None,
        on_refusal: Watcher | None = None,
        renderer: Callable[[Any], tuple[str, bytes]] | None = None,
    ) -> None:
        if not isinstance(policy, Policy):
            policy = Policy.load(policy or os.environ.get("CAUDAL_POLICY") or "caudal.toml")
        self.identity = dict(identity or {})
        self.renderer = renderer
        self.clock: Clock = clock or time.time
        self._given_clock = clock
        planner = self._planner_for(policy)
        self.store: Store = open_store(locate(policy, store), policy, clock)
        self.admission = Admission(planner, self.store)
        self.jobs = JobDesk(self.admission)
        self.followers: WeakSet[Follower] = WeakSet()
        Limiter.in_this_process.add(self)
        self.closers: list[Callable[[], object]] = []  # called by `close`, while the stores are still open
        if isinstance(clock, ManualClock):
            clock.watch(self.admission.keeper.renew)
        if on_refusal:
            self.watch(lambda decision: decision or on_refusal(decision))

    @property
    def policy(self) -> Policy:
        return self.admission.planner.policy

    @cached_property
    def host_store(self) -> Store:
        """The embedded store of this host, where the guard counts."""
        if isinstance(self.store, EmbeddedStore):
            return self.store
        return open_host_store(self.policy, self._given_clock)

    def admit(self, /, *limits: str, cost: Cost = None, **subject: Value) -> Decision:
        """Charge all these limits, or none. `cost` is one number or a mapping by limit; default: the policy's."""
        return self.admission.decide(limits, subject, cost, False)

    async def admit_async(self, /, *limits: str, cost: Cost = None, **subject: Value) -> Decision:
        return await self.admission.decide_async(limits, subject, cost, False)

    def require(self, /, *limits: str, cost: Cost = None, **subject: Value) -> Decision:
        """As `admit`, but a refusal raises `Refused`."""
        if decision := self.admission.decide(limits, subject, cost, False):
            return decision
        raise Refused(decision)

    async def require_async(self, /, *limits: str, cost: Cost = None, **subject: Value) -> Decision:
        if decision := await self.admission.decide_async(limits, subject, cost, False):
            return decision
        raise Refused(decision)

    def hold(self, /, *limits: str, cost: Cost = None, **subject: Value) -> Hold:
        """Slots for the length of a `with` or `async with` block. Rate limits named too are charged with them."""
        return Hold(self.admission, limits, subject, cost)

    def _peek(self, /, *limits: str, cost: Cost = None, **subject: Value) -> Program[Decision]:
        """The decision that this call would get, without charging or penalizing it."""
        plan, outcome = yield from preview(self.admission.planner, limits, subject, cost)
        return Decision(
            outcome.allowed and not plan.outline.banned_until_us, plan, outcome, settled=frozenset(limits)
        )

    def _settle(self, decision: Decision, cost: int | Mapping[str, int]) -> Program[None]:
        """Put the real cost in place of what was charged, once, in the window charged. 0 gives it back."""
        return settlement(decision, cost)

    def _usage(self, /, **subject: Value) -> Program[dict[str, Usage]]:
        """Each limit that is counted by these dimensions, by name."""
        return usage(self.admission.planner, subject)

    def _grant(
        self,
        limit: str,
        ceiling: int | None = None,
        /,
        *,
        duration: Duration | None = None,
        within: Mapping[str, Duration] | None = None,
        **subject: Value,
    ) -> Program[Change]:
        """Give one subject its own ceiling, or for a job its own deadlines. The usage so far is kept."""
        return records.grant(self.admission.planner, limit, ceiling, duration, within, subject)

    def _revoke(self, limit: str, /, **subject: Value) -> Program[Change]:
        """End a grant."""
        return records.revoke(self.admission.planner, limit, subject)

    def set_plan(self, plan: str | None, /, **subject: Value) -> Change:
        """Put a subject on a plan, or with None on the defaults. `overridden_by` names grants that beat it."""
        return records.set_plan(self.admission.planner, self.store, plan, subject)

    async def set_plan_async(self, plan: str | None, /, **subject: Value) -> Change:
        import asyncio  # slow to load, for programs that never need it

        return await asyncio.to_thread(self.set_plan, plan, **subject)

    def _ban(self, /, *, duration: Duration | None = None, **subject: Value) -> Program[Change]:
        """Refuse every limited call of this subject."""
        return records.ban(self.admission.planner, duration, subject)

    def _unban(self, /, **subject: Value) -> Program[Change]:
        """End a ban."""
        return records.unban(self.admission.planner, subject)

    def _reset(self, limit: str, /, **subject: Value) -> Program[Change]:
        """Forget a subject's usage of a rate limit, and its penalties."""
        return records.reset(self.admission.planner, limit, subject)

    peek, peek_async = blocking(_peek), awaitable(_peek)
    settle, settle_async = blocking(_settle), awaitable(_settle)
    usage, usage_async = blocking(_usage), awaitable(_usage)
    grant, grant_async = blocking(_grant), awaitable(_grant)
    revoke, revoke_async = blocking(_revoke), awaitable(_revoke)
    ban, ban_async = blocking(_ban), awaitable(_ban)
    unban, unban_async = blocking(_unban), awaitable(_unban)
    reset, reset_async = blocking(_reset), awaitable(_reset)

    def changes(self) -> Iterator[Change]:
        """The audit trail, in no set order."""
        return records.audit_trail(self.store)

    def watch(self, watcher: Watcher) -> None:
        """Call `watcher` with every `Decision`, on the caller's thread. It must be quick."""
        self.admission.watchers += (watcher,)

    def reload(self, policy: Policy) -> None:
        """Enforce this policy from now on, with the usage so far. If this raises, the old one stays."""
        for key, attribute in _FIXED_AT_START.items():
            if getattr(policy, attribute) != getattr(self.policy, attribute):
                raise PolicyError(f"{policy.source}: {key}: cannot change while running. Restart to change it.")
        old, new = self.admission.planner, self._planner_for(policy)
        try:
            self._plan_with(new)
        except Exception:
            self._plan_with(old)
            raise

    def close(self) -> None:
        """Release held slots and close the store. A program that just ends need not call this."""
        for closer in self.closers:
            closer()
        self.admission.keeper.close()
        self.store.close()
        if host_store := vars(self).get("host_store"):
            host_store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _plan_with(self, planner: Planner) -> None:
        self.admission.planner = planner
        for follower in list(self.followers):
            follower.follow_policy()

    def _planner_for(self, policy: Policy) -> Planner:
        dimensions = {IP, *policy.named_dimensions}
        for name in self.identity.keys() - dimensions:
            raise PolicyError(
                f'{policy.source}: identity= has "{name}", which no limit counts by. {suggest(name, dimensions)}'
            )
        return Planner(policy)
