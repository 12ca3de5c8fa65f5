"""The generated objects as a kustomize folder."""

from headrace.capacity.fleets import Fleet
from headrace.config import Config
from headrace.manifests import pod_settings
from headrace.manifests.folder import INDEX, NAME_REFERENCES
from headrace.manifests.objects import object_files
from headrace.manifests.render import Because, to_yaml
from headrace.manifests.site import Object, Site

# The kind that is referred to, and each kind and field of KEDA's that names one.
_REFERENCES = {
    "Deployment": [
        ("ScaledObject", "spec/scaleTargetRef/name"),
        ("ScaledObject", "spec/advanced/horizontalPodAutoscalerConfig/name"),
    ],
    "TriggerAuthentication": [("ScaledObject", "spec/triggers/authenticationRef/name")],
    "Secret": [("TriggerAuthentication", "spec/secretTargetRef/name")],
    "ConfigMap": [("TriggerAuthentication", "spec/configMapTargetRef/name")],
}
_HASH_SUFFIX = {
    "internal.config.kubernetes.io/needsHashSuffix": Because(
        "enabled", "kustomize adds a hash of its own, so an overlay that changes this Job also renames it."
    )
}


def kustomize_files(config: Config, fleets: list[Fleet], site: Site) -> dict[str, str]:
    """Each file's text, by name."""
    shared = config.k8s.model_copy(update={"image": site.image})
    files = {}
    for file in object_files(config, fleets, site):
        values = pod_settings.as_values(shared.under(config.queue(file.queue).k8s) if file.queue else shared)
        for found in file.objects:
            pod_settings.apply(values, found)
            if found["kind"] == "Job":
                found["metadata"]["annotations"] = _HASH_SUFFIX
        files[file.name] = to_yaml(file.objects)
    files[INDEX] = to_yaml([_index(site, list(files))])
    if site.autoscaler == "keda":
        files[NAME_REFERENCES] = to_yaml([_name_references()])
    return files


def _index(site: Site, resources: list[str]) -> Object:
    return {
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        **({"namespace": site.namespace} if site.namespace else {}),
        "resources": resources,
        **({"configurations": [NAME_REFERENCES]} if site.autoscaler == "keda" else {}),
    }


def _name_references() -> Object:
    references = [
        {"kind": kind, "fieldSpecs": [{"kind": referrer, "path": path} for referrer, path in fields]}
        for kind, fields in _REFERENCES.items()
    ]
    return {"nameReference": Because(references, "With these, an overlay's namePrefix reaches KEDA too.")}
