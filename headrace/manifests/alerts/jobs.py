"""The alerts of PostgreSQL jobs. Every relay reports the same gauges, so they are not added up."""

from collections.abc import Iterator

from headrace.manifests.alerts.alert import Alert
from headrace.manifests.promql import Scope

RECENT_SECONDS = 900
LAG_SECONDS = 60


def job_alerts(scope: Scope, has_relay: bool) -> Iterator[Alert]:
    failed_at = scope.worker("headrace_jobs_last_failure_timestamp_seconds")
    lag = scope.worker("headrace_jobs_relay_lag_seconds")
    yield Alert(
        "HeadraceJobsFailed",
        "warning",
        f"time() - max by (namespace, queue) ({failed_at}) < {RECENT_SECONDS}",
        1,
        "A job in {{ $labels.queue }} has failed for good.",
        "By the time of the last failure, since pruning can hide a rise in their count.",
        "Read it with `headrace jobs list --state failed`, mend the cause, then `headrace jobs retry`.",
    )
    if not has_relay:
        return
    yield Alert(
        "HeadraceJobsRelayLag",
        "critical",
        f"max by (namespace, queue) ({lag}) > {LAG_SECONDS}",
        5,
        "Due jobs for {{ $labels.queue }} are not reaching the broker.",
        "A relay that keeps up is behind by less than a second.",
        "The relay's log says why: the broker is unreachable, or the queue is full.",
    )
    yield Alert(
        "HeadraceJobsRelayDown",
        "critical",
        f"absent({lag})",
        5,
        "No relay is reporting, so no job starts.",
        "A relay drops its gauges while it cannot read PostgreSQL.",
        "Check the relay's pods and their migrate container, then PostgreSQL.",
    )
