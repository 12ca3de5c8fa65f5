"""The web console's Deployment and Service. Exposing it outside the cluster is left to the user."""

from headrace.config.console import PORT
from headrace.config.k8s import NAME_LABEL
from headrace.manifests import names
from headrace.manifests.pod_config import PodSetup, digest
from headrace.manifests.pods import SMALL, container, deployment, probe
from headrace.manifests.render import Because
from headrace.manifests.site import Object

_GRACE_SECONDS = 30


def console_objects(setup: PodSetup) -> list[Object]:
    name = setup.own_name(names.CONSOLE)
    args = ["console", "--host=0.0.0.0", f"--port={PORT}"]
    console = container(setup, "console", args, Because(SMALL, "Enough for 100,000 dead letters."))
    console["env"] += setup.console_login()
    console |= {
        "ports": [{"name": "http", "containerPort": PORT}],
        "startupProbe": probe("/healthz", 2, 300, "http"),
        "livenessProbe": probe("/healthz", 10, 60, "http"),
        "readinessProbe": Because(
            probe("/healthz", 5, 15, "http"), "It stays ready without the broker, to show that outage."
        ),
    }
    pod = {
        "terminationGracePeriodSeconds": Because(
            _GRACE_SECONDS, "It puts back what a redrive holds within 25s."
        ),
        "containers": [console],
    }
    routing = {
        "selector": {NAME_LABEL: name},
        "ports": [{"name": "http", "port": PORT, "targetPort": "http"}],
    }
    return [
        deployment(
            setup,
            name,
            pod,
            digest=digest(setup.sections),
            note="The web console. It refuses to start without its login.",
            replicas=Because(1, "Its charts and its reading of dead letters are in its memory."),
        ),
        setup.site.object("v1", "Service", name, spec=routing),
    ]
