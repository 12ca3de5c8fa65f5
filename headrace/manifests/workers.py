"""The Deployment and PodDisruptionBudget of a queue's workers, and of the jobs relay."""

import math
from typing import Any

from headrace.capacity.fleets import Fleet
from headrace.manifests.pod_config import FOLDER, PodSetup, limits
from headrace.manifests.render import Because
from headrace.manifests.site import NAME_LABEL, Object, Site

USER = 10_001  # as in deploy/Dockerfile
_PROBE_SECONDS = 10
_STARTUP_SECONDS = 300
_RELAY_GRACE_SECONDS = 20


def worker_deployment(fleet: Fleet, setup: PodSetup) -> Object:
    resources = Because(
        {"requests": limits(fleet.pod), "limits": limits(fleet.pod)},
        f"What the prefetch of {fleet.sizing.prefetch.prefetch:,} was computed from. {fleet.prefetch_reason}",
    )
    args = ["bus", "run"] if fleet.is_router else ["run", setup.site.app, "--queue", fleet.queue]
    serving = _serving(setup, fleet.settings.scaling.startup_time, fleet.sizing.grace_seconds)
    pod = {
        "terminationGracePeriodSeconds": Because(fleet.sizing.grace_seconds, fleet.grace_reason),
        "containers": [_container(setup, "worker", args, resources) | serving],
    }
    note = "There is no replicas: the autoscaler owns the count, and every apply would reset it."
    strategy = {"type": "RollingUpdate", "rollingUpdate": _rollout(fleet)}
    return _deployment(setup, setup.site.name_of(fleet), pod, note, strategy=strategy)


def relay_deployment(setup: PodSetup) -> Object:
    resources = Because(
        {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
        "It runs none of your code, and holds one batch per queue.",
    )
    relay = _container(setup, "relay", ["jobs", "relay"], resources)
    pod = {
        "terminationGracePeriodSeconds": Because(_RELAY_GRACE_SECONDS, "A relay exits within 15s."),
        "initContainers": Because(
            [_container(setup, "migrate", ["jobs", "migrate"], resources)],
            "Safe to run twice at once. Workers exit and restart until it has run.",
        ),
        "containers": [relay | _serving(setup, 0, _RELAY_GRACE_SECONDS)],
    }
    note = "Publishes due jobs and runs the schedules."
    replicas = Because(2, "One would keep up. The second covers a rollout or a lost node.")
    return _deployment(setup, setup.site.relay_name, pod, note, replicas=replicas)


def disruption_budget(site: Site, name: str) -> Object:
    spec = {
        "selector": {"matchLabels": {NAME_LABEL: name}},
        "maxUnavailable": Because(
            "25%", "Node drains take a quarter at a time, rounded up. Scale-in is not limited by this."
        ),
        "unhealthyPodEvictionPolicy": Because(
            "AlwaysAllow", "A paused or disconnected worker is not ready, and must not block a node drain."
        ),
    }
    return site.object("policy/v1", "PodDisruptionBudget", name, spec=spec)


def _deployment(setup: PodSetup, name: str, pod: Object, note: str, **spec: Any) -> Object:
    metadata = {
        "labels": {NAME_LABEL: name} | setup.site.labels,
        "annotations": {"headrace/config": Because(setup.digest, "A changed config rolls the pods.")},
    }
    pod = pod | {
        "shareProcessNamespace": Because(
            True, "As process 1, a worker would lose a SIGTERM that came during its imports, and not drain."
        ),
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumes": [{"name": "config", **setup.volume()}, {"name": "tmp", "emptyDir": {}}],
    }
    spec |= {"selector": {"matchLabels": {NAME_LABEL: name}}, "template": {"metadata": metadata, "spec": pod}}
    return setup.site.object("apps/v1", "Deployment", name, spec=Because(spec, note))


def _container(setup: PodSetup, name: str, args: list[str], resources: Because) -> Object:
    return {
        "name": name,
        "image": setup.site.image,
        "command": ["headrace"],
        "args": args,
        "resources": resources,
        "env": setup.environment(),
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [
            {"name": "config", "mountPath": FOLDER, "readOnly": True},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    }


def _rollout(fleet: Fleet) -> Because:
    if fleet.settings.scaling.max_connections:
        return Because(
            {"maxSurge": 0, "maxUnavailable": "25%"}, "Extra pods in a rollout would pass max_connections."
        )
    return Because({"maxSurge": "25%", "maxUnavailable": 0}, "A new pod consumes before an old one stops.")


def _serving(setup: PodSetup, startup_time: float, grace: int) -> Object:
    startup = max(_STARTUP_SECONDS, 4 * startup_time)
    return {
        "ports": [{"name": "metrics", "containerPort": setup.port}],
        "startupProbe": Because(
            _probe("/healthz", 2, startup), "Five minutes to start, or four times startup_time if longer."
        ),
        "livenessProbe": Because(
            _probe("/healthz", _PROBE_SECONDS, max(grace, 3 * _PROBE_SECONDS)),
            "It may fail for a grace period, so a handler that blocks the loop can finish. "
            "Losing the broker does not fail it.",
        ),
        "readinessProbe": Because(_probe("/readyz", 5, 15), "Ready means connected and taking work."),
    }


def _probe(path: str, period: int, patience: float) -> Object:
    return {
        "httpGet": {"path": path, "port": "metrics"},
        "periodSeconds": period,
        "timeoutSeconds": min(period, 5),
        "failureThreshold": math.ceil(patience / period),
    }
