"""Every object that `headrace k8s` generates, by file. A kustomize folder and a chart both hold these.

To deploy one more process, build its objects with the helpers in `pods` and list them in `object_files`.
It then gets the user's `[k8s]` settings and its place in the chart like any other.
"""

from dataclasses import dataclass

from headrace.capacity.fleets import Fleet, uses_relay
from headrace.config import Config
from headrace.manifests import hpa, keda, monitoring, postgres
from headrace.manifests.alerts import alert_groups
from headrace.manifests.console import console_objects
from headrace.manifests.declare import declare_job
from headrace.manifests.folder import BROKER_FILE
from headrace.manifests.pod_config import PodSetup
from headrace.manifests.pods import disruption_budget
from headrace.manifests.rabbitmq import broker_objects
from headrace.manifests.scaler import scaler_objects
from headrace.manifests.site import Object, Site
from headrace.manifests.workers import relay_deployment, worker_deployment

DASHBOARD_FILE = "dashboard.yaml"


@dataclass(frozen=True)
class ObjectFile:
    """The objects of one file, without the user's `[k8s]` settings. With a `queue`, its own apply too."""

    name: str
    objects: list[Object]
    queue: str | None = None


def object_files(config: Config, fleets: list[Fleet], site: Site) -> list[ObjectFile]:
    setup = PodSetup(site, config, fleets)
    uses_keda = site.autoscaler == "keda"
    shared = [setup.config_map()]
    if uses_keda and setup.uses_broker:
        shared.append(keda.trigger_authentication(setup))
    if uses_keda and not all(fleet.has_broker for fleet in fleets):
        shared.append(postgres.trigger_authentication(setup))
    files = [ObjectFile("config.yaml", shared)]
    if site.rabbitmq:
        files.append(ObjectFile(BROKER_FILE, broker_objects(site, config.broker)))
    if job := declare_job(fleets, setup):
        files.append(ObjectFile("declare.yaml", [job]))
    files += [_fleet_file(fleet, setup) for fleet in fleets]
    if measured := [fleet for fleet in fleets if fleet.scaling.rule]:
        files.append(ObjectFile("scaler.yaml", scaler_objects(measured, setup)))
    if uses_relay(config, fleets):
        relay = [relay_deployment(setup), disruption_budget(site, site.relay_name)]
        files.append(ObjectFile("relay.yaml", relay))
    if site.console:
        files.append(ObjectFile("console.yaml", console_objects(setup)))
    if site.monitoring:
        scaled_objects = {fleet.queue: site.name_of(fleet) for fleet in fleets if uses_keda}
        alerts = alert_groups(config, fleets, site.scope(config.broker.vhost), scaled_objects)
        monitors = [monitoring.pod_monitor(site), *([monitoring.keda_monitor(site)] if uses_keda else [])]
        files.append(ObjectFile("monitoring.yaml", [*monitors, *monitoring.prometheus_rules(site, alerts)]))
        files.append(ObjectFile(DASHBOARD_FILE, [monitoring.dashboard_config_map(site)]))
    return files


def _fleet_file(fleet: Fleet, setup: PodSetup) -> ObjectFile:
    site, name = setup.site, setup.site.name_of(fleet)
    scaler = keda.scaled_object(fleet, setup) if site.autoscaler == "keda" else hpa.autoscaler(fleet, site)
    objects = [worker_deployment(fleet, setup), scaler, disruption_budget(site, name)]
    return ObjectFile(f"{name}.yaml", objects, fleet.queue)
