"""The generated objects as a kustomize folder."""

from headrace.capacity.fleets import Fleet
from headrace.config import Config
from headrace.manifests import overlays, pod_settings
from headrace.manifests.folder import INDEX, NAME_REFERENCES
from headrace.manifests.objects import object_files
from headrace.manifests.render import Because, to_yaml
from headrace.manifests.site import Site

_HASH_SUFFIX = {
    "internal.config.kubernetes.io/needsHashSuffix": Because(
        "enabled", "kustomize adds a hash of its own, so an overlay that changes this Job also renames it."
    )
}


def kustomize_files(config: Config, fleets: list[Fleet], site: Site) -> dict[str, str]:
    """Each file's text, by name."""
    shared = config.k8s.model_copy(update={"image": site.image})
    files, objects = {}, []
    for file in object_files(config, fleets, site):
        values = pod_settings.as_values(shared.under(config.queue(file.queue).k8s) if file.queue else shared)
        for found in file.objects:
            pod_settings.apply(values, found)
            if found["kind"] == "Job":
                found["metadata"]["annotations"] = _HASH_SUFFIX
        files[file.name] = to_yaml(file.objects)
        objects += file.objects
    index = {
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        **({"namespace": site.namespace} if site.namespace else {}),
        "resources": list(files),
    }
    if site.autoscaler == "keda":
        index |= {"configurations": [NAME_REFERENCES], **overlays.scaler_references(objects)}
        files[NAME_REFERENCES] = to_yaml([overlays.configuration()])
    return files | {INDEX: to_yaml([index])}
