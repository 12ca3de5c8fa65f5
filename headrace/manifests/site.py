"""Where the workers run, and what their objects have in common."""

from dataclasses import dataclass
from typing import Any, Literal

from headrace.capacity.fleets import Fleet
from headrace.manifests import names

Object = dict[str, Any]
NAME_LABEL = "app.kubernetes.io/name"
MANAGER_LABEL, MANAGER = "app.kubernetes.io/managed-by", "headrace"


@dataclass(frozen=True)
class Site:
    """The options of `headrace k8s`."""

    image: str
    app: str = "app:worker"
    name: str = "headrace"
    namespace: str | None = None
    autoscaler: Literal["keda", "hpa"] = "keda"
    monitoring: bool = True
    rabbitmq: bool = False

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/part-of": self.name, MANAGER_LABEL: MANAGER}

    @property
    def relay_name(self) -> str:
        return f"{self.name}-{names.RELAY}"

    @property
    def broker_name(self) -> str:
        return f"{self.name}-{names.BROKER}"

    @property
    def broker_host(self) -> str:
        """With its namespace, because KEDA calls from another."""
        return f"{self.broker_name}.{self.namespace}.svc"

    @property
    def broker_secret(self) -> str:
        """Made by the RabbitMQ operator, with the keys `username` and `password`."""
        return f"{self.broker_name}-default-user"

    def name_of(self, fleet: Fleet) -> str:
        return names.object_name(self.name, fleet.queue)

    def object(self, api_version: str, kind: str, name: str, **body: Any) -> Object:
        metadata = {"name": name, "labels": {NAME_LABEL: name} | self.labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}
