"""Batching of acks, without letting a slow message hold a finished one back."""

import math
from bisect import bisect


class Acks:
    """The delivery tags of one channel. Tags must be opened in rising order."""

    def __init__(self) -> None:
        self._open: dict[int, None] = {}
        self._finished: list[int] = []

    def open(self, tag: int) -> None:
        self._open[tag] = None

    def is_open(self, tag: int) -> bool:
        return tag in self._open

    def any_open(self) -> bool:
        return bool(self._open)

    def finish(self, tag: int) -> bool:
        """`tag` is to be acked by the next batch. False, and nothing changes, unless it is open."""
        if is_open := tag in self._open:
            del self._open[tag]
            self._finished.append(tag)
        return is_open

    def finish_all(self, tags: list[int]) -> bool:
        """False, and nothing changes, unless all are open."""
        if are_open := self._open.keys() >= set(tags):
            for tag in tags:
                del self._open[tag]
            self._finished += tags
        return are_open

    def forget(self, tag: int) -> None:
        """`tag` has been nacked. The nack must reach the broker before the next batch."""
        del self._open[tag]

    def batch(self) -> list[tuple[int, bool]]:
        """The acks to send now, as (tag, multiple).

        A multiple-ack covers unfinished tags too, so it goes only up to the oldest open one.
        """
        finished, self._finished = self._finished, []
        finished.sort()
        covered = bisect(finished, next(iter(self._open), math.inf))
        singles = [(tag, False) for tag in finished[covered:]]
        return [(finished[covered - 1], True), *singles] if covered else singles
