"""A counter for the per-message path, where prometheus-client's checks and lock are too slow."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from prometheus_client import Counter, Metric

_COLLECTING = threading.Lock()


@dataclass(slots=True)
class Tally:
    """Only an event loop may raise `count`, since it has no lock."""

    count: int = 0
    collected: int = 0


class TalliedCounter(Counter):
    """A `Counter` that also takes in, at each scrape, what its tallies have counted."""

    @cached_property
    def _tallies(self) -> dict[tuple[str, ...], Tally]:
        return {}

    def tally(self, *labels: str) -> Tally:
        with _COLLECTING:
            return self._tallies.setdefault(labels, Tally())

    def collect(self) -> Iterable[Metric]:
        with _COLLECTING:
            for labels, tally in self._tallies.items():
                count = tally.count
                self.labels(*labels).inc(count - tally.collected)
                tally.collected = count
        return super().collect()
