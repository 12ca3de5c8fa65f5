"""The whole folder that `headrace k8s` writes."""

from typing import Any

from headrace.capacity.fleets import Fleet, uses_jobs
from headrace.config import Config
from headrace.manifests import hpa, keda, monitoring
from headrace.manifests.alerts import alert_groups
from headrace.manifests.folder import INDEX
from headrace.manifests.pod_config import PodSetup
from headrace.manifests.promql import Scope
from headrace.manifests.rabbitmq import broker_objects
from headrace.manifests.render import to_yaml
from headrace.manifests.site import Object, Site
from headrace.manifests.workers import disruption_budget, relay_deployment, worker_deployment


def manifest_files(config: Config, fleets: list[Fleet], site: Site) -> dict[str, str]:
    """Each file's text, by name."""
    setup = PodSetup(site, config)
    scope = Scope(config.broker.vhost, site.namespace, site.namespace if site.rabbitmq else None)
    files: dict[str, list[Any]] = {"config.yaml": [setup.config_map()]}
    if site.autoscaler == "keda":
        files["config.yaml"].append(keda.trigger_authentication(setup))
    if site.rabbitmq:
        files["rabbitmq.yaml"] = broker_objects(site, config.broker)
    for fleet in fleets:
        files[f"{site.name_of(fleet)}.yaml"] = _fleet_objects(fleet, setup)
    if uses_jobs(config):
        files["relay.yaml"] = [relay_deployment(setup), disruption_budget(site, site.relay_name)]
    if site.monitoring:
        rules = monitoring.prometheus_rule(site, alert_groups(config, fleets, scope))
        files["monitoring.yaml"] = [monitoring.pod_monitor(site), rules]
        files["dashboard.yaml"] = [monitoring.dashboard_config_map(site)]
    files[INDEX] = [_index(site, list(files))]
    if site.autoscaler == "hpa":
        files[hpa.ADAPTER_FILE] = [hpa.adapter_values(fleets, site, scope)]
    return {name: to_yaml(documents) for name, documents in files.items()}


def _fleet_objects(fleet: Fleet, setup: PodSetup) -> list[Object]:
    site = setup.site
    scaler = keda.scaled_object(fleet, setup) if site.autoscaler == "keda" else hpa.autoscaler(fleet, site)
    return [worker_deployment(fleet, setup), scaler, disruption_budget(site, site.name_of(fleet))]


def _index(site: Site, resources: list[str]) -> Object:
    return {
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        **({"namespace": site.namespace} if site.namespace else {}),
        "resources": resources,
    }
