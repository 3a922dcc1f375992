"""Work that takes several trips to the store is written once, as a generator of batches.

The same program then runs from sync and from async code.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from msgspec.structs import replace

from caudal.engine.planner import Cost, Plan, Planner
from caudal.engine.steps import NEVER_US, Batch, Outcome
from caudal.engine.subjects import Value
from caudal.stores import Store

T = TypeVar("T")
P = ParamSpec("P")
Program = Generator[Batch, Outcome, T]


class HasStore(Protocol):
    @property
    def store(self) -> Store: ...


Owner = TypeVar("Owner", bound=HasStore)


def run(store: Store, program: Program[T]) -> T:
    try:
        batch = next(program)
        while True:
            batch = program.send(store.apply(batch))
    except StopIteration as end:
        result: T = end.value
        return result


async def run_async(store: Store, program: Program[T]) -> T:
    try:
        batch = next(program)
        while True:
            batch = program.send(await store.apply_async(batch))
    except StopIteration as end:
        result: T = end.value
        return result


def blocking(method: Callable[Concatenate[Owner, P], Program[T]]) -> Callable[Concatenate[Owner, P], T]:
    """A program as an ordinary method."""

    @wraps(method)
    def call(owner: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(owner.store, method(owner, *args, **kwargs))

    return call


def awaitable(
    method: Callable[Concatenate[Owner, P], Program[T]],
) -> Callable[Concatenate[Owner, P], Coroutine[Any, Any, T]]:
    """A program as an async method."""

    @wraps(method)
    async def call(owner: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await run_async(owner.store, method(owner, *args, **kwargs))

    return call


def read(keys: Sequence[bytes]) -> Program[tuple[list[bytes | None], int]]:
    """These records and the store's time. A check that expects nothing finds whatever is there."""
    outcome = yield Batch(checks=tuple((key, None, NEVER_US) for key in keys), dry_run=True)
    return outcome.found or [None] * len(keys), outcome.now_us


def preview(
    planner: Planner, names: tuple[str, ...], subject: Mapping[str, Value], cost: Cost
) -> Program[tuple[Plan, Outcome]]:
    """What would happen to a call, without charging it."""
    plan = planner.plan(names, subject, cost)
    while (outcome := (yield replace(plan.batch, dry_run=True))).found is not None:
        planner.learn(plan.batch.checks, outcome)
        plan = planner.plan(names, subject, cost, stale=plan)
    return plan, outcome
