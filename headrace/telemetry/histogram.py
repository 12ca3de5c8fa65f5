"""A histogram for the per-message path, where prometheus-client's locks took an eighth of the CPU.

It has no lock, so only event loops may observe; a scrape from another thread only reads.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import REGISTRY
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600, 14400)
_LABELS = [*map(floatToGoString, _BOUNDS), "+Inf"]


class Seconds:
    __slots__ = ("counts", "sum")

    def __init__(self) -> None:
        self.counts = [0] * len(_LABELS)
        self.sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += times
        self.sum += seconds * times


class QueueHistogram(Collector):
    def __init__(self, name: str, documentation: str) -> None:
        self.name = name
        self._documentation = documentation
        self._queues: dict[str, Seconds] = {}
        REGISTRY.register(self)

    def labels(self, queue: str) -> Seconds:
        return self._queues.setdefault(queue, Seconds())

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self.name, self._documentation, labels=["queue"])
        for queue, seconds in self._queues.copy().items():
            family.add_metric(
                [queue], list(zip(_LABELS, accumulate(seconds.counts), strict=True)), seconds.sum
            )
        yield family
