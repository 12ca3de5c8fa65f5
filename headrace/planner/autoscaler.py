"""KEDA in front of the HPA. The fleet model and a rehearsal both take their decisions from here."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

from headrace.capacity.scaling import (
    DEPTH_LAG_SECONDS,
    RATE_LAG_SECONDS,
    RATE_WINDOW_SECONDS,
    SYNC_SECONDS,
    Scaling,
)
from headrace.planner.hpa import Hpa
from headrace.scenarios import Scenario

_HPA_WINDOW_SECONDS = 300


@dataclass(frozen=True)
class ScaledObject:
    """What KEDA is told. The defaults are KEDA's own: depth alone, and no `behavior`."""

    min_replicas: int
    max_replicas: int
    depth_target: float
    rate_target: float | None = None
    behavior: dict[str, Any] | None = None
    polling_interval: float = 30
    cooldown: float = 300

    @classmethod
    def of(cls, scaling: Scaling) -> "ScaledObject":
        return cls(**{name: getattr(scaling, name) for name in cls.__dataclass_fields__})

    @classmethod
    def fixed(cls, replicas: int) -> "ScaledObject":
        return cls(replicas, replicas, depth_target=1)

    @property
    def memory(self) -> float:
        """For how long the past can bear on a decision."""
        window = self.behavior["scaleDown"]["stabilizationWindowSeconds"] if self.behavior else None
        seconds = _HPA_WINDOW_SECONDS if window is None else window
        return max(seconds, 0 if self.min_replicas else self.cooldown) + 2 * SYNC_SECONDS


class Statistics(Protocol):
    """The queue's past."""

    def depth_at(self, time: float) -> float:
        """Messages waiting or unacked."""

    def published_by(self, time: float) -> float: ...


def unlucky_phase(scenario: Scenario) -> float:
    """When the HPA first looks, if one of its looks is to come just too early for the steepest rise."""
    rises = ((after.rate - before.rate, -after.start) for before, after in pairwise(scenario.stretches))
    return (-max(rises, default=(0, 0))[1] + DEPTH_LAG_SECONDS) % SYNC_SECONDS


class Autoscaler:
    """Call `step` at each `next_step`, and run `replicas` pods."""

    def __init__(self, spec: ScaledObject, replicas: int, phase: float) -> None:
        self.replicas = replicas
        self.seen = (0.0, 0.0)  # depth and rate, at the last sync
        self._spec = spec
        self._hpa = Hpa(
            min_replicas=max(1, spec.min_replicas),
            max_replicas=spec.max_replicas,
            targets=[spec.depth_target, spec.rate_target] if spec.rate_target else [spec.depth_target],
            behavior=spec.behavior,
            replicas=replicas,
        )
        self._next_sync = phase
        self._next_poll = math.inf if spec.min_replicas else phase
        self._last_active = 0.0
        self._skipped = 0.0

    @property
    def next_step(self) -> float:
        return min(self._next_sync, self._next_poll)

    def step(self, statistics: Statistics) -> None:
        now = self.next_step
        depth = statistics.depth_at(now - DEPTH_LAG_SECONDS)
        newest = now - RATE_LAG_SECONDS + RATE_WINDOW_SECONDS / 2
        published = statistics.published_by(newest), statistics.published_by(newest - RATE_WINDOW_SECONDS)
        if now == self._next_poll:
            self._next_poll += self._spec.polling_interval
            self._poll(now, active=depth >= 0.5 or self._sees_a_message(statistics, now, published))
        if now == self._next_sync:
            self._next_sync += SYNC_SECONDS
            rate = (published[0] - published[1]) / RATE_WINDOW_SECONDS
            self.seen = round(depth), round(rate, 3)
            if self._spec.min_replicas < self._spec.max_replicas:
                self._hpa.sync(now - self._skipped, self.seen if self._spec.rate_target else self.seen[:1])
        self.replicas = self._hpa.replicas

    def skip(self, seconds: float) -> None:
        """Leave out whole rounds of steps that would all repeat the last one."""
        spec = self._spec
        period = SYNC_SECONDS if spec.min_replicas else math.lcm(SYNC_SECONDS, int(spec.polling_interval))
        seconds = max(0, seconds // period * period)
        self._skipped += seconds
        self._next_sync += seconds
        self._next_poll += seconds
        self._last_active += seconds

    def _sees_a_message(self, statistics: Statistics, now: float, published: tuple[float, float]) -> bool:
        """Whether a whole message has come, although a fluid's depth may still be a fraction."""
        if not self.replicas:  # then all that came since the last poll is still there
            seen = now - DEPTH_LAG_SECONDS
            published = (
                statistics.published_by(seen),
                statistics.published_by(seen - self._spec.polling_interval),
            )
        elif not self._spec.rate_target:
            return False
        return math.floor(published[0] + 0.5) > math.floor(published[1] + 0.5)

    def _poll(self, now: float, *, active: bool) -> None:
        if active:
            self._last_active = now
            self._hpa.replicas = max(1, self._hpa.replicas)
        elif now - self._last_active >= self._spec.cooldown:
            self._hpa.replicas = 0
