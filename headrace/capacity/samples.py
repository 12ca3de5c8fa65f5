"""What the measured rule is told: the queue's depth, and the sum of the workers' latest reports."""

from collections.abc import Sequence
from typing import NamedTuple

SAMPLE_SECONDS = 1  # how often the queue's depth is read
REPORT_SECONDS = 2  # how often a worker reports


class Load(NamedTuple):
    """One worker's latest report on a queue, or the sum of several.

    A call is one run of the handler for one message, whether it succeeds or fails. The two rates cover
    the time since the worker's report before, so a lost report loses nothing.
    """

    slots: float = 0.0  # messages that can run at once
    calls_per_second: float = 0.0  # that ended
    work_per_second: float = 0.0  # the whole handler time of those calls
    running: float = 0.0
    running_seconds: float = 0.0  # the sum of the running calls' ages
    buffered: float = 0.0  # delivered to the worker, and not started


class Sample(NamedTuple):
    """A queue and its fleet at one moment. `time` is in seconds, on any clock that never runs back."""

    time: float
    waiting: float | None  # ready in the broker; None if it could not be read
    pods: int  # that consume, or would if they were not paused
    load: Load | None  # of all those pods; None if none of them reports
    paused: bool = False

    @classmethod
    def of(
        cls, time: float, waiting: int | None, consumers: int, reports: Sequence[Load], paused: int = 0
    ) -> "Sample":
        """`consumers` is the broker's count of workers, and `paused` is how many of the reporters pause.

        A worker that does not report is taken to be like those that do.
        """
        pods = max(consumers, len(reports))
        if not reports:
            return cls(time, waiting, pods, None)
        load = Load(*(sum(values) * pods / len(reports) for values in zip(*reports, strict=True)))
        return cls(time, waiting, pods, load, paused=2 * paused > len(reports))
