"""Prometheus alerts, with thresholds from the config. docs/reference/monitoring.md has the runbook."""

from typing import Any

from headrace.capacity.fleets import Fleet, uses_jobs, uses_relay
from headrace.config import Config
from headrace.manifests.alerts.bus import bus_alerts
from headrace.manifests.alerts.core import queue_alerts, reconnect_storm
from headrace.manifests.alerts.jobs import job_alerts
from headrace.manifests.alerts.keda import keda_alerts
from headrace.manifests.alerts.scaler import scaler_alerts
from headrace.manifests.promql import Scope


def alert_groups(
    config: Config, fleets: list[Fleet], scope: Scope, scaled_objects: dict[str, str] | None = None
) -> dict[str, Any]:
    """A Prometheus rule file, which is also a PrometheusRule's `spec`.

    `scaled_objects` names the ScaledObject of each queue that KEDA scales.
    """
    groups = {}
    for fleet in fleets:
        alerts = [*queue_alerts(fleet, scope), *(bus_alerts(config.bus, scope) if fleet.is_router else ())]
        if fleet.scaling.rule:
            alerts += scaler_alerts(fleet, scope)
        if scaled_objects:
            alerts += keda_alerts(fleet, scaled_objects[fleet.queue], scope)
        groups[f"headrace queue {fleet.queue}"] = [alert.rule(queue=fleet.queue) for alert in alerts]
    if uses_jobs(config):
        groups["headrace jobs"] = [alert.rule() for alert in job_alerts(scope, uses_relay(config, fleets))]
    groups["headrace workers"] = [reconnect_storm(scope).rule()]
    return {"groups": [{"name": name, "rules": rules} for name, rules in groups.items()]}
