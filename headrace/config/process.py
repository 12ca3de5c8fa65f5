"""The sections about the process itself: its resources, endpoints, logs and traces."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr, field_validator

from headrace.config.broker import check_url
from headrace.config.fields import AnyCase, Cpus, Section, Size
from headrace.core.units import check_memory


class PodConfig(Section):
    cpus: Cpus | None = None
    """The CPU limit, such as `2` or `"500m"`. Left out, it is read from the cgroup."""
    memory: Annotated[Size, AfterValidator(check_memory)] | None = None
    """The memory limit. Left out, it is read from the cgroup."""


class MetricsConfig(Section):
    enabled: bool = True
    """Whether to serve `/metrics`, `/healthz` and `/readyz`."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65_535)] = 9808
    """The port; 0 takes a free one. So does a worker that finds the default port taken."""


class LogConfig(Section):
    level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    """The least severe level that is logged."""
    format: Annotated[Literal["auto", "text", "json"], AnyCase] = "auto"
    """`auto` is text at a terminal and JSON elsewhere."""


class TracingConfig(Section):
    enabled: bool = False
    """Carry OpenTelemetry trace context from publisher to handler. Needs the `otel` extra."""


class RedisConfig(Section):
    url: SecretStr | None = None
    """The Redis that holds each `fleet_rate_limit`. Needs the `redis` extra."""
    url_file: Path | None = None
    """A file that holds `url`."""

    @field_validator("url")
    @classmethod
    def _check(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None:
            check_url(url.get_secret_value(), ("redis", "rediss"), "redis://:password@host:6379/0")
        return url
