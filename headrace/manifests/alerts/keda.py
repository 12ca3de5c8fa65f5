"""The alerts on KEDA's own metrics, for one queue's ScaledObject."""

from collections.abc import Iterator

from headrace.capacity.fleets import Fleet
from headrace.manifests.alerts.alert import Alert
from headrace.manifests.promql import KEDA_ERRORS, KEDA_READING, Scope

FAILED_READINGS = 3
_RUNBOOK = "`kubectl describe scaledobject` gives the error. Check management-url, and that the queue exists."


def keda_alerts(fleet: Fleet, scaled_object: str, scope: Scope) -> Iterator[Alert]:
    readings = scope.keda(KEDA_READING, scaled_object, scaler="backlog")
    errors = " or ".join(f"increase({series}[5m])" for series in scope.keda(KEDA_ERRORS, scaled_object))
    yield Alert(
        "HeadraceKedaErrors",
        "warning",
        f"max by (scaledObject) ({errors}) > {FAILED_READINGS}",
        2,
        f"KEDA cannot read {fleet.queue}, so its fleet does not follow the work.",
        "KEDA stops counting errors when its fallback begins. The next alert takes over then.",
        _RUNBOOK,
    )
    yield _fallback(fleet, readings, scope)
    yield Alert(
        "HeadraceKedaMissing",
        "warning",
        f"absent({_reading(readings)})",
        15,
        f"KEDA reports no reading for {fleet.queue}.",
        "Without a reading, either nothing scales or the other alerts on KEDA cannot fire.",
        "Check that KEDA runs, has the ScaledObject, and was installed with prometheus.operator.enabled.",
    )


def _reading(forms: list[str], offset: str = "") -> str:
    return f"max by (scaledObject) ({' or '.join(series + offset for series in forms)})"


def _fallback(fleet: Fleet, readings: list[str], scope: Scope) -> Alert:
    reading = _reading(readings)
    target, pods = fleet.backlog_target[0], fleet.scaling.fallback_replicas
    depth = f"{scope.depth(fleet, with_running=True)}[2m:]"
    return Alert(
        "HeadraceKedaFallback",
        "critical",
        f"({reading} >= {pods * target}\n"
        f"  == {_reading(readings, ' offset 1m')}) % {target} == 0\n"
        f"unless {reading}\n"
        f"  >= on () group_left () min_over_time({depth})\n"
        f"  <= on () group_left () max_over_time({depth})",
        2,
        f"KEDA is in fallback for {fleet.queue}: it holds a fixed fleet, whatever the backlog.",
        f"KEDA has no metric for its fallback, but reports the target ({target:,}) × {pods:,} or more pods "
        "as the backlog. This fires when such a reading holds while the broker counts something else.",
        _RUNBOOK,
    )
