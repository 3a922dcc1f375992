"""Deciding a call: the path that every request takes."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping

from caudal.engine.decision import Decision
from caudal.engine.meters import Correction
from caudal.engine.planner import Cost, Plan, Planner, checked_costs
from caudal.engine.steps import Batch, Lease, Outcome
from caudal.engine.subjects import Value
from caudal.errors import CallError
from caudal.limiter.keeper import LeaseKeeper, with_new_holder
from caudal.limiter.programs import Program
from caudal.policy.model import JobKind
from caudal.stores import Store

logger = logging.getLogger("caudal")

Watcher = Callable[[Decision], object]

_settling = threading.Lock()


class Admission:
    def __init__(self, planner: Planner, store: Store) -> None:
        self.planner = planner
        self.store = store
        self.keeper = LeaseKeeper(store)
        self.watchers: tuple[Watcher, ...] = ()
        self.trip_watchers: tuple[Callable[[str], object], ...] = ()  # told each trigger of the guard

    def decide(
        self,
        names: tuple[str, ...],
        subject: Mapping[str, Value],
        cost: Cost,
        holding: bool,
        planner: Planner | None = None,
    ) -> Decision:
        """Charge the limits in one step. A caller that is `holding` must release the decision's leases.

        A call keeps the `planner` that it began with, as a reload meanwhile may take its limits away.
        """
        planner = planner or self.planner
        plan = planner.plan(names, subject, cost)
        while True:
            batch = _ready_to_hold(plan, holding) if plan.batch.leases else plan.batch
            outcome = self.store.apply(batch)
            if outcome.found is None:
                return self.conclude(plan, outcome, batch.leases)
            planner.learn(batch.checks, outcome)
            plan = planner.plan(names, subject, cost, stale=plan)

    async def decide_async(
        self,
        names: tuple[str, ...],
        subject: Mapping[str, Value],
        cost: Cost,
        holding: bool,
        planner: Planner | None = None,
    ) -> Decision:
        planner = planner or self.planner
        plan = planner.plan(names, subject, cost)
        while True:
            batch = _ready_to_hold(plan, holding) if plan.batch.leases else plan.batch
            try:
                outcome = await self.store.apply_async(batch)
            except BaseException:
                if batch.leases:  # cancelled, but the store may still grant them
                    self.keeper.abandon(batch.leases)
                raise
            if outcome.found is None:
                return self.conclude(plan, outcome, batch.leases)
            planner.learn(batch.checks, outcome)
            plan = planner.plan(names, subject, cost, stale=plan)

    def conclude(self, plan: Plan, outcome: Outcome, leases: tuple[Lease, ...] = ()) -> Decision:
        decision = Decision(outcome.allowed and not plan.outline.banned_until_us, plan, outcome)
        if leases and decision.allowed:
            decision.leases = leases
            self.keeper.keep(leases, outcome.degraded)
        if self.watchers:
            for watcher in self.watchers:
                try:
                    watcher(decision)
                except Exception:
                    logger.exception("A hook failed. The decision stands.")
        return decision


def settlement(decision: Decision, cost: int | Mapping[str, int]) -> Program[None]:
    plan, outcome = decision.plan, decision.outcome
    costs = checked_costs([item.rule.name for item in plan.outline.items if item.meter], cost)
    with _settling:
        due = {name: real for name, real in costs.items() if real is not None and name not in decision.settled}
        decision.settled = decision.settled.union(due)
    corrections = []
    for index, (key, _, amount) in enumerate(plan.batch.charges):
        charged = decision.allowed and outcome.rooms[index] >= amount and not plan.outline.exempt
        item, state = plan.outline.items[index], outcome.states[index]
        if charged and (meter := item.meter) and state and (change := due.get(item.rule.name, amount) - amount):
            corrections.append((key, Correction(meter=meter, charged=state, durable=meter.durable), change))
    if corrections:
        yield Batch(charges=tuple(corrections), degradable=True, degraded=outcome.degraded)


def _ready_to_hold(plan: Plan, holding: bool) -> Batch:
    for item in plan.outline.items:
        if isinstance(item.rule, JobKind):
            raise CallError(f'"{item.rule.name}" is a kind of job. Start one with limiter.jobs.start(...).')
        if not item.meter and not holding:
            raise CallError(f'"{item.rule.name}" caps work in flight. Use `with limiter.hold(...)`.')
    return with_new_holder(plan.batch)
