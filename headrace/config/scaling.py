"""`[queues.NAME.scaling]`: how the fleet grows and shrinks."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from headrace.config.fields import AnyCase, Count, Duration, PositiveDuration, Section, Whole
from headrace.core.errors import ConfigError

MAX_REPLICAS = 10_000
MEASURED_UTILIZATION = 0.95


class ScalingConfig(Section):
    mode: Annotated[Literal["fixed", "measured"], AnyCase] = "fixed"
    """`fixed` derives the autoscaler's targets from `handler_time`. `measured` follows the handler time
    that the workers report."""
    min_replicas: Annotated[Whole, Field(le=MAX_REPLICAS)] = 1
    """The fewest pods. 0 scales to zero while the queue is empty."""
    max_replicas: Annotated[Count, Field(le=MAX_REPLICAS)] = 50
    """The most pods. A downstream limit can lower it."""
    max_wait: PositiveDuration = 30.0
    """The longest that a message should wait for a handler."""
    wait_percentile: Annotated[float, Field(ge=50, le=100)] = 100.0
    """`simulate` and `plan` hold this percentage of the messages to `max_wait`."""
    target_backlog: Count | None = None
    """Messages per pod, waiting or running, that the autoscaler aims for. Left out, it is computed.
    In measured mode it is the target of the safety net."""
    target_utilization: Annotated[float, Field(ge=0.01, le=1)] = 0.8
    """The share of a pod's throughput that steady arrivals should use. Left out in measured mode, it
    is 0.95."""
    max_connections: Count | None = None
    """Connections that the dependency allows in all. Each pod counts for `pool`."""
    startup_time: Annotated[Duration, Field(le=3600)] = 15.0
    """From the decision to add a pod until it consumes."""
    scale_up_step: Annotated[Count, Field(le=MAX_REPLICAS)] | None = None
    """The fleet may grow by this many pods every 15 s, or double if that is more. Left out, it is a
    quarter of the most pods, and at least 4; in measured mode it is the most pods."""
    scale_down_after: Annotated[Duration, Field(le=3600)] = 300.0
    """How long demand must stay low before pods are removed."""
    arrivals_trigger: bool = True
    """`false` scales on the backlog alone, which suits long jobs that arrive a few at a time."""
    fallback_replicas: Annotated[Count, Field(le=MAX_REPLICAS)] | None = None
    """The fewest pods while KEDA cannot read the queue. Left out, it is a quarter of the most pods."""
    fallback_after: Annotated[PositiveDuration, Field(le=86_400)] = 600.0
    """How long KEDA must fail to read the queue before the fallback begins. A queue that is not yet
    declared counts, so keep this longer than a first image pull."""

    @property
    def late_share(self) -> float:
        """The share of the messages that may wait longer than `max_wait`."""
        return 1 - self.wait_percentile / 100

    @model_validator(mode="before")
    @classmethod
    def _fill_measured_default(cls, data: Any) -> Any:
        """A measured handler time needs less room for error than a guessed one."""
        if isinstance(data, dict) and str(data.get("mode")).strip().lower() == "measured":
            return {"target_utilization": MEASURED_UTILIZATION} | data
        return data

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ConfigError(
                f"min_replicas ({self.min_replicas}) is more than max_replicas ({self.max_replicas})."
            )
        if (self.fallback_replicas or 0) > self.max_replicas:
            raise ConfigError(
                f"fallback_replicas ({self.fallback_replicas}) is more than "
                f"max_replicas ({self.max_replicas})."
            )
        return self
