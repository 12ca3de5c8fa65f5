"""Finds out whether more pods still help, by comparing what fleets of different sizes got done.

A slower dependency and a saturated one both make each call longer. They differ in what added pods do:
with the first the throughput rises in proportion, and with the second it stays where it is.
"""

import math
from typing import NamedTuple

from headrace.capacity.samples import REPORT_SECONDS

PROBE_SECONDS = 120
_SETTLE_SECONDS = 2 * REPORT_SECONDS
_FEWEST_CALLS = 30
_STEP = 1.3  # a trial's change in size; the HPA ignores 10% or less
_SMALLEST_STEP = 1.12
_HEADROOM = 1.1
_HELPFUL_GAIN = 0.5
_FULL_GAIN = 0.8
_SHIFT = 1.2  # a change in throughput, at one size, that means the dependency has changed


class Level(NamedTuple):
    """What a fleet of one size got done while messages were waiting for it."""

    pods: int
    throughput: float
    calls: float


class LevelMeter:
    """Measures one level after another, leaving out the time in which a new size settles."""

    def __init__(self) -> None:
        self._pods = 0
        self._age = self._seconds = self._calls = 0.0

    def add(self, elapsed: float, pods: int, throughput: float, handler_seconds: float) -> Level | None:
        if pods != self._pods:
            self._pods, self._age, self._seconds, self._calls = pods, 0.0, 0.0, 0.0
            return None
        self._age += elapsed
        if self._age - elapsed < _SETTLE_SECONDS + handler_seconds:
            return None
        self._seconds += elapsed
        self._calls += throughput * elapsed
        if self._seconds < max(_SETTLE_SECONDS, 2 * handler_seconds) or self._calls < _FEWEST_CALLS:
            return None
        level = Level(pods, self._calls / self._seconds, self._calls)
        self._seconds = self._calls = 0.0
        return level


class Saturation:
    """The most pods worth running, as `limit`.

    One growth that did not help only slows the next, because the handler may have slowed at the same
    moment. After a second one the dependency counts as saturated, and the limit falls to the fewest
    pods that give the same throughput. From there a few more are tried every `PROBE_SECONDS`, and
    while they help the limit doubles.
    """

    def __init__(self, ceiling: int) -> None:
        self.limit = math.inf
        self.is_saturated = False
        self.throughput = 0.0  # the most that the dependency gave
        self._ceiling = ceiling
        self._last: Level | None = None
        self._doubted = False
        self._per_pod: float | None = None  # a pod's throughput in a fleet too small to saturate it
        self._probe_at = math.inf

    def add(self, time: float, level: Level) -> None:
        last = self._last
        if last and level.pods >= last.pods * _SMALLEST_STEP:
            self._grew(last, level)
        elif last and level.pods * _SMALLEST_STEP <= last.pods and self.is_saturated:
            self._shrank(last, level)
        elif self.is_saturated:
            self._stayed(time, level)
        self._last = level

    def _grew(self, few: Level, many: Level) -> None:
        gain, doubt = _gain(few, many)
        if gain + doubt >= _HELPFUL_GAIN:
            if gain >= _HELPFUL_GAIN or not self.is_saturated:
                self._lift(2 * many.pods if self.is_saturated or self._is_recovering else math.inf)
                return
        elif many.throughput > few.throughput * _SHIFT:
            self._per_pod = few.throughput / few.pods
        if self._doubted or many.pods * _SMALLEST_STEP > self._ceiling:
            self.is_saturated, self.throughput = True, many.throughput
            self._fall_back(few.pods)
        else:
            self.limit = math.ceil(many.pods * _STEP)
        self._doubted = True

    def _shrank(self, many: Level, few: Level) -> None:
        gain, _ = _gain(few, many)
        if gain >= _FULL_GAIN and many.pods > few.pods * 1.5:
            self._lift(2 * many.pods)  # the pods that went were all doing their share
            return
        if few.throughput * _HEADROOM < self.throughput:
            self._per_pod = few.throughput / few.pods
        self._fall_back(few.pods)

    def _stayed(self, time: float, level: Level) -> None:
        noise = 1 + 2 / math.sqrt(level.calls)
        if level.throughput > self.throughput * _SHIFT * noise:
            self._lift(2 * level.pods)
            return
        if level.pods > self.limit or self._probe_at == -math.inf:
            return  # the autoscaler has yet to follow
        self._probe_at = min(self._probe_at, time + PROBE_SECONDS)
        if level.pods == self.limit and level.throughput * _SHIFT * noise < self.throughput:
            self._probe_at, self._per_pod = time, None
        if time >= self._probe_at:
            self.limit, self._probe_at = math.ceil(self.limit * _STEP), -math.inf

    def _fall_back(self, pods: int) -> None:
        """Go just above the size at which throughput stops rising, or look for it below `pods`."""
        if self._per_pod:
            self.limit = math.ceil(round(self.throughput / self._per_pod * _HEADROOM, 6))
        else:
            self.limit = max(1, math.floor(pods / _STEP))
        self._probe_at = math.inf

    def _lift(self, limit: float) -> None:
        self.limit = limit if limit < self._ceiling else math.inf
        self.is_saturated = self._doubted = False
        self._per_pod = None

    @property
    def _is_recovering(self) -> bool:
        return self.limit < math.inf and not self._doubted


def _gain(few: Level, many: Level) -> tuple[float, float]:
    """The share of a proportional rise in throughput that the extra pods gave, and its margin of error."""
    ratio, growth = many.throughput / few.throughput, many.pods / few.pods - 1
    return (ratio - 1) / growth, 2 * ratio * math.sqrt(1 / few.calls + 1 / many.calls) / growth
