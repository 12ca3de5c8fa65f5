"""The alerts on the scaler, for one queue in measured mode."""

from collections.abc import Iterator

from headrace.capacity.fleets import Fleet
from headrace.manifests.alerts.alert import Alert
from headrace.manifests.promql import Scope


def scaler_alerts(fleet: Fleet, scope: Scope) -> Iterator[Alert]:
    def gauge(name: str, **labels: str) -> str:
        return scope.worker(f"headrace_scaler_{name}", queue=fleet.queue, **labels)

    yield Alert(
        "HeadraceScalerBlind",
        "critical",
        f"absent({gauge('replicas')})",
        3,
        f"No scaler has an answer for {fleet.queue}, so its fleet does not follow the work.",
        "A scaler that is blind drops this series, and so does one that is down.",
        "The scaler's log gives the cause. If it has no pods, look at its Deployment.",
    )
    yield Alert(
        "HeadraceDependencySaturated",
        "warning",
        f"max({gauge('saturated')}) == 1",
        5,
        f"More workers add no throughput to {fleet.queue}, so the scaler has stopped adding them.",
        "A slower dependency still gets more pods. This one did no more for them.",
        "Find what the handler waits for, and give it more capacity. Scaling resumes by itself.",
    )
    yield Alert(
        "HeadraceWorkersSilent",
        "warning",
        f"min({gauge('workers', state='silent')}) > 0\nand max({gauge('workers', state='reporting')}) == 0",
        10,
        f"No worker of {fleet.queue} reports, so its fleet grows by handler_time and never shrinks.",
        "A few silent workers do no harm: they are taken to be like the others.",
        "Check the permissions on NAME.reports*, the broker's alarms, and the workers' version.",
    )
