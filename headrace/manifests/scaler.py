"""The scaler's Deployment and Service, for the queues in measured mode."""

from urllib.parse import quote

from headrace.capacity.fleets import Fleet
from headrace.config.k8s import NAME_LABEL
from headrace.manifests import names
from headrace.manifests.pod_config import PodSetup, digest
from headrace.manifests.pods import SMALL, container, deployment, disruption_budget, serving
from headrace.manifests.render import Because
from headrace.manifests.site import Object

NAMESPACE = "headrace/namespace"  # kustomize updates this annotation even where an object has no namespace
_GRACE_SECONDS = 20
_WARM_SECONDS = 30


def scaler_objects(fleets: list[Fleet], setup: PodSetup) -> list[Object]:
    """`fleets` are those in measured mode."""
    name = setup.own_name(names.SCALER)
    args = ["scaler", *(f"--queue={fleet.queue}" for fleet in fleets)]
    resources = Because(SMALL, "It runs none of your code, and holds one report for each worker.")
    probes = serving(
        setup, 0, _GRACE_SECONDS, ready="Ready means that it reads the broker and has an answer."
    )
    pod = {
        "terminationGracePeriodSeconds": Because(_GRACE_SECONDS, "A scaler exits within 15s."),
        "containers": [container(setup, "scaler", args, resources) | probes],
    }
    routing = {
        "selector": {NAME_LABEL: name},
        "ports": [{"name": "metrics", "port": setup.port, "targetPort": "metrics"}],
    }
    service = setup.site.object("v1", "Service", name, spec=routing)
    service["metadata"]["annotations"] = {NAMESPACE: Because(_namespace(setup), "Where KEDA looks for it.")}
    return [
        deployment(
            setup,
            name,
            pod,
            digest=digest([setup.sections["pod"], *map(setup.worker_digest, fleets)]),
            note="Says how many pods the measured work needs. It keeps nothing across a restart.",
            replicas=Because(2, "Each hears every report and answers alone, so one may be lost."),
            minReadySeconds=Because(
                _WARM_SECONDS, "In a rollout, a new one measures before an old one goes."
            ),
        ),
        service,
        disruption_budget(setup.site, name),
    ]


def scaler_url(fleet: Fleet, setup: PodSetup) -> str:
    """With a namespace, because KEDA calls from another."""
    host = f"{setup.own_name(names.SCALER)}.{_namespace(setup)}.svc"
    return f"http://{host}:{setup.port}/scale/{quote(fleet.queue, safe='')}"


def _namespace(setup: PodSetup) -> str:
    return setup.site.runs_in or "default"
