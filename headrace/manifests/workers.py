"""The Deployments of a queue's workers and of the jobs relay."""

from headrace.capacity.fleets import Fleet
from headrace.manifests.pod_config import PodSetup, limits
from headrace.manifests.pods import SMALL, container, deployment, serving
from headrace.manifests.render import Because
from headrace.manifests.site import Object

_RELAY_GRACE_SECONDS = 20
_NO_USER_CODE = Because(SMALL, "It runs none of your code.")


def worker_deployment(fleet: Fleet, setup: PodSetup) -> Object:
    resources = Because(
        {"requests": limits(fleet.pod), "limits": limits(fleet.pod)},
        f"What the prefetch of {fleet.sizing.prefetch.prefetch:,} was computed from. {fleet.prefetch_reason}",
    )
    app = fleet.settings.k8s.app or setup.site.app
    args = ["bus", "run"] if fleet.is_router else ["run", app, "--queue", fleet.queue]
    probes = serving(setup, fleet.settings.scaling.startup_time, fleet.sizing.grace_seconds)
    pod = {
        "terminationGracePeriodSeconds": Because(fleet.sizing.grace_seconds, fleet.grace_reason),
        **({} if fleet.has_broker else _migration(setup, "Safe to run twice at once.")),
        "containers": [container(setup, "worker", args, resources) | probes],
    }
    note = "There is no replicas: the autoscaler owns the count, and every apply would reset it."
    digest = setup.worker_digest(fleet)
    strategy = {"type": "RollingUpdate", "rollingUpdate": _rollout(fleet)}
    return deployment(setup, setup.site.name_of(fleet), pod, digest=digest, note=note, strategy=strategy)


def relay_deployment(setup: PodSetup) -> Object:
    resources = Because(SMALL, "It runs none of your code, and holds one batch per queue.")
    relay = container(setup, "relay", ["jobs", "relay"], resources)
    pod = {
        "terminationGracePeriodSeconds": Because(_RELAY_GRACE_SECONDS, "A relay exits within 15s."),
        **_migration(
            setup, "Safe to run twice at once. Workers exit and restart until it has run.", resources
        ),
        "containers": [relay | serving(setup, 0, _RELAY_GRACE_SECONDS)],
    }
    note = "Publishes due jobs and runs the schedules."
    replicas = Because(2, "One would keep up. The second covers a rollout or a lost node.")
    return deployment(
        setup, setup.site.relay_name, pod, digest=setup.relay_digest, note=note, replicas=replicas
    )


def _migration(setup: PodSetup, note: str, resources: Because = _NO_USER_CODE) -> Object:
    return {"initContainers": Because([container(setup, "migrate", ["jobs", "migrate"], resources)], note)}


def _rollout(fleet: Fleet) -> Because:
    if fleet.settings.scaling.max_connections:
        return Because(
            {"maxSurge": 0, "maxUnavailable": "25%"}, "Extra pods in a rollout would pass max_connections."
        )
    return Because({"maxSurge": "25%", "maxUnavailable": 0}, "A new pod consumes before an old one stops.")
