"""`[queues.NAME.scaling]`: how the fleet grows and shrinks."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from headrace.config.fields import Count, Duration, PositiveDuration, Section, Whole
from headrace.core.errors import ConfigError

MAX_REPLICAS = 10_000


class ScalingConfig(Section):
    min_replicas: Annotated[Whole, Field(le=MAX_REPLICAS)] = 1
    """The fewest pods. 0 scales to zero while the queue is empty."""
    max_replicas: Annotated[Count, Field(le=MAX_REPLICAS)] = 50
    """The most pods. A downstream limit can lower it."""
    max_wait: PositiveDuration = 30.0
    """The longest that a message should wait for a handler."""
    target_backlog: Count | None = None
    """Messages per pod, waiting or running, that the autoscaler aims for. Left out, it is computed."""
    target_utilization: Annotated[float, Field(ge=0.01, le=1)] = 0.8
    """The share of a pod's throughput that steady arrivals should use."""
    max_connections: Count | None = None
    """Connections that the dependency allows in all. Each pod counts for `pool`."""
    startup_time: Annotated[Duration, Field(le=3600)] = 15.0
    """From the decision to add a pod until it consumes."""
    scale_up_step: Annotated[Count, Field(le=MAX_REPLICAS)] | None = None
    """The fleet may grow by this many pods every 15 s, or double if that is more. Left out, it is a
    quarter of the most pods, and at least 4."""
    scale_down_after: Annotated[Duration, Field(le=3600)] = 300.0
    """How long demand must stay low before pods are removed."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ConfigError(
                f"min_replicas ({self.min_replicas}) is more than max_replicas ({self.max_replicas})."
            )
        return self
