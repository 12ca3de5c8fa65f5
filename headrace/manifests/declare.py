"""The Job that runs `headrace declare`, so that a new binding does not wait for a worker to start."""

from dataclasses import asdict

from headrace.capacity.fleets import Fleet, consumed_queues
from headrace.manifests.pod_config import PodSetup, digest
from headrace.manifests.pods import SMALL, container, pod_template
from headrace.manifests.render import Because
from headrace.manifests.site import Object
from headrace.operations.declare import topologies

_ATTEMPTS = 10
_KEEP_SECONDS = 86_400


def declare_job(fleets: list[Fleet], setup: PodSetup) -> Object | None:
    """None if there is nothing to declare.

    A Job cannot be changed, so its name ends in a hash of what it declares and of how it runs.
    """
    config, queues = setup.config, [fleet.queue for fleet in fleets]
    if not (declares := [asdict(each) for each in topologies(config, queues).values()]):
        return None
    args = ["declare", "--wait", "5m"]
    if queues != consumed_queues(config):
        args += [word for queue in queues for word in ("--queue", queue)]
    resources = Because(SMALL, "It runs none of your code.")
    pod = {"restartPolicy": "Never", "containers": [container(setup, "declare", args, resources)]}
    runs = [setup.shared_settings, config.k8s.model_dump(), repr(pod_template(setup, "", pod))]
    name = f"{setup.site.name}-declare-{digest([declares, runs])[-8:]}"
    template = pod_template(setup, name, pod)
    spec = {
        "backoffLimit": Because(_ATTEMPTS, "The broker, or an exchange to bind to, may not be there yet."),
        "ttlSecondsAfterFinished": Because(_KEEP_SECONDS, "Applied again after that, it does no harm."),
        "template": template,
    }
    note = "Declares the queues and bindings, also for a fleet at zero. A change to them gives it a new name."
    job = setup.site.object("batch/v1", "Job", name, spec=Because(spec, note))
    for metadata in (job["metadata"], template["metadata"]):
        metadata["labels"]["headrace/job"] = "declare"
    return job
