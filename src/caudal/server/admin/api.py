"""The JSON API. A subject always travels in a body, as it may hold an API key and URLs get logged."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from heapq import nlargest, nsmallest
from typing import Any, TypeVar

from caudal.engine.decision import Decision
from caudal.engine.jobs import Job
from caudal.engine.keys import SEPARATOR, subject_of
from caudal.engine.terms import decode_terms
from caudal.errors import CallError
from caudal.http.headers import limit_headers
from caudal.limiter import Limiter
from caudal.limiter.programs import Program, read, run_async
from caudal.limiter.records import Change, note_cancellation, show_ban, show_grant
from caudal.limiter.survey import HeavyCaller, heavy_callers
from caudal.metrics.history import History, history
from caudal.metrics.rationing import Rationed
from caudal.policy.model import RateLimit
from caudal.server.admin import messages as m
from caudal.server.admin.receipts import Receipts
from caudal.server.admin.routing import Router

T = TypeVar("T")

route = Router()

# Apart from asyncio's own threads, which the store needs for jobs however many scans are waiting.
_scanners = ThreadPoolExecutor(8, thread_name_prefix="caudal-scan")


async def scanning(scan: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_scanners.submit(scan))


class Api:
    def __init__(self, limiter: Limiter, token: str) -> None:
        self._limiter = limiter
        self._receipts = Receipts(token)
        self._heavy_callers = Rationed(lambda: heavy_callers(limiter, m.MOST_HEAVY_CALLERS))

    @route("GET", "/api/policy")
    async def policy(self) -> m.PolicyOutline:
        """The limits, kinds of job and plans in force."""
        policy = self._limiter.policy
        limits = {
            name: m.RuleOutline(
                rule.ceiling, str(rule.rate.period) if isinstance(rule, RateLimit) else None, rule.per, rule.shadow
            )
            for name, rule in policy.rules.items()
        }
        return m.PolicyOutline(policy.namespace, limits, list(policy.plans))

    @route("GET", "/api/traffic")
    async def traffic(self) -> History:
        """Admitted and refused on this host over the last hour, for each limit."""
        return await scanning(lambda: history(self._limiter))

    @route("GET", "/api/heavy-callers")
    async def heavy_callers(self, call: m.HeavyQuery) -> list[HeavyCaller]:
        """The callers that have used the largest share of their own ceiling, heaviest first."""
        return (await scanning(self._heavy_callers))[: call.top]

    @route("POST", "/api/usage")
    async def usage(self, call: m.SubjectCall) -> m.CallerUsage:
        """One subject's use of each limit that is counted by its dimensions."""
        subject = self._limiter.admission.planner.subjects.canonical(call.subject)
        try:
            return m.CallerUsage(subject, await self._limiter.usage_async(**call.subject))
        except CallError:  # no limit counts by just these dimensions, though the subject can have terms
            return m.CallerUsage(subject, {})

    @route("GET", "/api/terms")
    async def terms(self, call: m.ListQuery) -> list[m.CallerTerms]:
        """The subjects that have a plan, a grant or a ban."""
        scan = self._limiter.store.scan_records
        records = await scanning(lambda: nsmallest(call.top, scan(SEPARATOR), key=lambda record: record.key))
        _, now_us = await self._run(read([]))
        found = []
        for record in records:
            terms = decode_terms(record.value, now_us)
            grants = {name: show_grant(grant) for name, grant in terms.grants.items()}
            found.append(m.CallerTerms(subject_of(record.key), terms.plan, grants, show_ban(terms)))
        return found

    @route("POST", "/api/grant")
    async def grant(self, call: m.GrantCall) -> Change:
        """Give a subject its own ceiling. Its usage so far is kept."""
        return await self._limiter.grant_async(
            call.limit, call.ceiling, duration=call.duration, within=call.within, **self._subject(call)
        )

    @route("POST", "/api/revoke")
    async def revoke(self, call: m.LimitCall) -> Change:
        """End a grant."""
        return await self._limiter.revoke_async(call.limit, **self._subject(call))

    @route("POST", "/api/plan")
    async def set_plan(self, call: m.PlanCall) -> Change:
        """Put a subject on a plan. `overridden_by` names the grants that still beat it."""
        return await self._limiter.set_plan_async(call.plan, **self._subject(call))

    @route("POST", "/api/ban")
    async def ban(self, call: m.BanCall) -> Change:
        """Refuse every limited call of a subject."""
        return await self._limiter.ban_async(duration=call.duration, **self._subject(call))

    @route("POST", "/api/unban")
    async def unban(self, call: m.SubjectCall) -> Change:
        """End a ban."""
        return await self._limiter.unban_async(**self._subject(call))

    @route("POST", "/api/reset")
    async def reset(self, call: m.LimitCall) -> Change:
        """Forget a subject's usage of a rate limit, and its penalties."""
        return await self._limiter.reset_async(call.limit, **self._subject(call))

    @route("GET", "/api/changes")
    async def changes(self, call: m.ListQuery) -> list[Change]:
        """The audit trail, newest first."""
        return await scanning(lambda: nlargest(call.top, self._limiter.changes(), key=lambda change: change.at))

    @route("POST", "/api/admit")
    async def admit(self, call: m.AdmitCall) -> m.Verdict:
        """Charge all these limits, or none. A refusal is a 200 too: look at `allowed`."""
        decision = await self._limiter.admit_async(*call.limits, cost=call.cost, **self._subject(call))
        return _verdict(decision, self._receipts.issue(decision))

    @route("POST", "/api/peek")
    async def peek(self, call: m.AdmitCall) -> m.Verdict:
        """The decision that this call would get, without charging it."""
        return _verdict(await self._limiter.peek_async(*call.limits, cost=call.cost, **self._subject(call)), None)

    @route("POST", "/api/settle")
    async def settle(self, call: m.SettleCall) -> m.Settlement:
        """Put the real cost in place of what was charged, once, within a day. 0 gives the charge back."""
        planner = self._limiter.admission.planner
        return m.Settlement(await self._run(self._receipts.settle(planner, call.receipt, call.cost)))

    @route("GET", "/api/jobs")
    async def list_jobs(self, call: m.JobsQuery) -> list[Job]:
        """The jobs that are still kept, newest first."""
        jobs = self._limiter.jobs
        return await scanning(lambda: nlargest(call.top, jobs.list(call.kind, call.state), lambda j: j.started_at))

    @route("POST", "/api/jobs")
    async def start_job(self, call: m.StartCall) -> Job:
        """Take a running slot and the job's charges together. A refusal is a 429."""
        return await self._limiter.jobs.start_async(
            call.kind, id=call.id, idempotency_key=call.idempotency_key, data=call.data, **self._subject(call)
        )

    @route("GET", "/api/jobs/{id}")
    async def get_job(self, id: str) -> Job:
        """A job as it stands. One that has expired is a 200 too: look at `state`."""
        return await self._limiter.jobs.get_async(id)

    @route("POST", "/api/jobs/{id}/advance")
    async def advance_job(self, id: str, call: m.AdvanceCall) -> Job:
        """Begin a later phase, with its own deadline. An ended job stays ended."""
        return await self._limiter.jobs.advance_async(id, call.to)

    @route("POST", "/api/jobs/{id}/finish")
    async def finish_job(self, id: str) -> Job:
        """End a job and free its slot. If it has ended already, that ending stands."""
        return await self._limiter.jobs.finish_async(id)

    @route("POST", "/api/jobs/{id}/cancel")
    async def cancel_job(self, id: str) -> Job:
        """End a job as cancelled, and note that in the audit trail."""
        before = await self._limiter.jobs.get_async(id)
        job = await self._limiter.jobs.cancel_async(id)
        await self._run(note_cancellation(before, job))
        return job

    @route("POST", "/api/jobs/{id}/replay")
    async def replay_job(self, id: str, call: m.ReplayCall) -> Job:
        """Start a new job with an ended one's subject and data. A refusal is a 429."""
        return await self._limiter.jobs.replay_async(id, idempotency_key=call.idempotency_key)

    def _subject(self, call: m.SubjectCall) -> dict[str, Any]:
        """Checked first, so that no dimension can pass for one of a method's other arguments."""
        self._limiter.admission.planner.subjects.canonical(call.subject)
        return call.subject

    async def _run(self, program: Program[T]) -> T:
        return await run_async(self._limiter.store, program)


def _verdict(decision: Decision, receipt: str | None) -> m.Verdict:
    headers = dict(limit_headers([decision], decision.plan.outline.policy.x_ratelimit_headers))
    if retry_after := decision.retry_after:
        headers["retry-after"] = str(retry_after)
    return m.Verdict(
        allowed=decision.allowed,
        retry_after=retry_after,
        refused_by=decision.refused_by,
        shadow_refused_by=decision.shadow_refused_by,
        remaining=decision.remaining,
        reset_after=decision.reset_after,
        degraded=decision.degraded,
        headers=headers,
        receipt=receipt,
    )
