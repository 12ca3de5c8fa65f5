"""The last quarter of an hour of one queue, for its charts and its rates."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from headrace.operations.status import Status
from headrace.telemetry.reports import Report

KEPT_SECONDS = 900
LONGEST_GAP = 45  # between two points that belong to one line
_RATE_SECONDS = 10
_DEATH_SECONDS = 60


class Point(NamedTuple):
    """What is not known is None. The backlog includes what workers hold and have not started."""

    time: float
    backlog: int | None
    wait: float | None
    handled: float | None
    pods: int | None
    dead: int | None
    arriving: float | None = None
    needed: float | None = None

    @classmethod
    def of(cls, time: float, status: Status, reports: Sequence[Report] | None, needed: float | None) -> Self:
        """`reports` is None while they cannot be heard."""
        if status.exists is False:
            return cls(time, None, None, None, None, status.dead)
        heard = reports or ()
        waits = [each.wait_seconds for each in heard if each.wait_seconds is not None]
        is_measured = reports is not None and bool(reports or not status.consumers)
        return cls(
            time,
            None if status.waiting is None else status.waiting + sum(each.buffered for each in heard),
            max(waits, default=None),
            sum(each.calls_per_second for each in heard) if is_measured else None,
            # A worker is a consumer of each partition, and none while it pauses, so its report counts better.
            sum(not each.stopping for each in heard) if heard else status.consumers,
            status.dead,
            needed=needed,
        )


class History:
    def __init__(self) -> None:
        self.points: deque[Point] = deque()
        self.emptied_at = 0.0
        """When the console last took letters out, after which a return to an earlier count is growth."""

    def add(self, point: Point) -> None:
        if self.points and point.time - self.points[-1].time <= LONGEST_GAP:
            point = point._replace(arriving=self._arrivals(point))
        self.points.append(point)
        while self.points[0].time < point.time - KEPT_SECONDS:
            self.points.popleft()

    def seconds_that(self, holds: Callable[[Point], object]) -> float:
        """For how long `holds` has been true of every point."""
        since = self.points[-1].time
        for point in reversed(self.points):
            if not holds(point) or since - point.time > LONGEST_GAP:
                break
            since = point.time
        return self.points[-1].time - since

    def latest_wait(self) -> float | None:
        """With a slow handler, few reports see a message start. Their wait holds while the backlog lasts."""
        for point in reversed(self.points):
            if point.wait is not None or not point.backlog:
                return point.wait
        return None

    def died_lately(self) -> int:
        """By how much the dead queue has grown in the last minute.

        Someone else's scan lowers the count while it holds letters, so a return to an earlier count is no
        growth.
        """
        start = self.points[-1].time - _DEATH_SECONDS
        since = max(start - 2 * _DEATH_SECONDS, self.emptied_at)
        counts = [
            (each.time, each.dead) for each in self.points if each.time >= since and each.dead is not None
        ]
        recent = [dead for time, dead in counts if time >= start]
        if not recent or any(dead == recent[-1] for time, dead in counts if time < start):
            return 0
        return max(0, recent[-1] - recent[0])

    def _arrivals(self, now: Point) -> float | None:
        """What was handled, and what the backlog grew by. Retries arrive too."""
        recent = [point for point in self.points if point.time >= now.time - _RATE_SECONDS]
        first, *rest = *(recent or [self.points[-1]]), now
        rates = [point.handled for point in rest if point.handled is not None]
        if now.backlog is None or first.backlog is None or len(rates) < len(rest) or now.time <= first.time:
            return None
        return max(0.0, sum(rates) / len(rates) + (now.backlog - first.backlog) / (now.time - first.time))
