"""RabbitMQ in a container, through testcontainers."""

import os
from pathlib import Path

from headrace.core.errors import HeadraceError, needs_extra
from headrace.local.node import Node
from headrace.local.ports import HOST


def has_engine_socket() -> bool:
    """Only an engine on this machine can publish ports on our loopback."""
    host = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    return host.startswith("unix://") and os.access(Path(host.removeprefix("unix://")), os.W_OK)


class ContainerBroker(Node):
    @property
    def running(self) -> bool:
        self._container.reload()
        return bool(self._container.status == "running")

    def ctl(self, *args: str, tool: str = "rabbitmqctl") -> str:
        code, output = self._container.exec([tool, *args])
        text: str = output.decode()
        if code:
            raise HeadraceError(f"{tool} {' '.join(args)} failed:\n{text}")
        return text

    def _boot(self) -> None:
        with needs_extra("local", "A local broker"):
            from testcontainers.core.container import DockerContainer
            from testcontainers.core.wait_strategies import LogMessageWaitStrategy

        published = {5672: self.port, 15672: self.management_port, 15692: self.prometheus_port}
        try:
            container = DockerContainer(f"rabbitmq:{self.version}-management")
            # with_bind_ports cannot name an address, and Docker's default is every interface.
            container.ports = {f"{inner}/tcp": (HOST, outer) for inner, outer in published.items()}  # type: ignore[misc, unused-ignore]
            container.with_env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", self._erlang_args)
            settings = "".join(f"{line}\n" for line in self._config)
            container.with_copy_into_container(settings.encode(), "/etc/rabbitmq/conf.d/90-headrace.conf")
            container.waiting_for(LogMessageWaitStrategy("Server startup complete"))
            self._container = self._cleanup.enter_context(container)
        except Exception as error:  # from docker, requests or testcontainers
            raise HeadraceError(f"Docker could not start RabbitMQ: {error}") from None
