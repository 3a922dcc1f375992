"""The ledger and the jobs, as Prometheus metrics. Labels come from the policy, never from a caller."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from caudal.engine.keys import SEPARATOR, slots_prefix
from caudal.errors import StoreFault, StoreUnavailable
from caudal.limiter import Limiter
from caudal.metrics.latency import BUCKETS
from caudal.metrics.ledger import DEGRADED, DEGRADED_FOR_S, LATENCY, LATENCY_SUM_NS, OUTCOMES, TRIPS, Series
from caudal.metrics.rationing import Rationed
from caudal.metrics.recorder import Recorder


class LimiterCollector(Collector):
    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter
        self._recorder = Recorder.of(limiter)
        self._expired_jobs = Rationed(lambda: Counter(job.kind for job in limiter.jobs.list(None, "expired")))

    def collect(self) -> Iterator[Metric]:
        self._recorder.publish()
        totals = self._recorder.ledger.totals()
        degraded = self._recorder.ledger.lately_degraded()
        yield self._decisions(totals)
        yield self._guard_trips(totals)
        try:
            yield from self._jobs()
        except (StoreUnavailable, StoreFault):  # the other metrics matter most during an outage
            degraded = True
        yield HistogramMetricFamily(
            "caudal_store_latency_seconds",
            "One trip to the store, sampled a few times a second in each process.",
            buckets=list(zip(BUCKETS, accumulate(totals[LATENCY, bound] for bound in BUCKETS), strict=True)),
            sum_value=totals[LATENCY_SUM_NS] / 1e9,
        )
        yield CounterMetricFamily(
            "caudal_degraded_decisions", "Decisions made without the store.", totals[DEGRADED]
        )
        yield GaugeMetricFamily(
            "caudal_store_degraded", f"1 if the store failed to answer in the last {DEGRADED_FOR_S} s.", degraded
        )

    def _decisions(self, totals: Counter[Series]) -> Metric:
        # The usual series start at 0, or `rate()` would miss a limit's first refusals.
        usual = {
            (f"shadow_{outcome}" if rule.shadow else outcome, name)
            for name, rule in self._limiter.policy.rules.items()
            for outcome in ("allowed", "refused")
        }
        family = CounterMetricFamily("caudal_decisions", "Decisions of each limit.", labels=["limit", "outcome"])
        for outcome, limit in sorted(usual | totals.keys()):
            if outcome in OUTCOMES:
                family.add_metric([limit, outcome], totals[outcome, limit])
        return family

    def _guard_trips(self, totals: Counter[Series]) -> Metric:
        guard = self._limiter.policy.guard
        family = CounterMetricFamily("caudal_guard_trips", "Refusals by the flood guard.", labels=["trigger"])
        for trigger in guard.__struct_fields__ if guard else ():
            family.add_metric([trigger], totals[TRIPS, trigger])
        return family

    def _jobs(self) -> Iterator[Metric]:
        store, kinds = self._limiter.store, self._limiter.policy.jobs
        if kinds:
            running = {
                kind: sum(n for _, n in store.scan_leases(slots_prefix(kind) + SEPARATOR)) for kind in kinds
            }
            yield self._by_kind("caudal_jobs_running", "Jobs that are running.", running)
            yield self._by_kind("caudal_jobs_expired", "Kept jobs that passed a deadline.", self._expired_jobs())

    def _by_kind(self, name: str, meaning: str, counts: Mapping[str, int]) -> Metric:
        family = GaugeMetricFamily(name, meaning, labels=["kind"])
        for kind in self._limiter.policy.jobs:
            family.add_metric([kind], counts.get(kind, 0))
        return family
