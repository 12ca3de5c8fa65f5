"""A task's `rate_limit`, which holds for one worker, over all its queues and processes."""

import random
import time
from weakref import WeakSet

from headrace.core.message import Message
from headrace.core.outcomes import Defer, Postpone

_LONGEST_HOLD = 1.0  # a message that is held takes the room of one that could run
_LONGEST_TRIP = 120.0  # so that workers which start meanwhile get their share


class Pace:
    """Spaces the starts of one task evenly. A message whose turn is far off waits in the broker."""

    def __init__(self, per_second: float) -> None:
        self._gap = 1 / per_second
        self._next = 0.0
        self._last_return = 0.0
        self._promised: WeakSet[Message] = WeakSet()

    def admit(self, message: Message) -> Postpone | Defer | None:
        """None if the message may start now."""
        if message in self._promised:
            self._promised.remove(message)
            return None
        now = time.monotonic()
        if (wait := self._next - now) > _LONGEST_HOLD:
            return Defer(self._trip(now))
        self._next = max(self._next, now) + self._gap
        if wait <= 0:
            return None
        self._promised.add(message)
        return Postpone(wait)

    def _trip(self, now: float) -> float:
        """Messages come back one gap apart, a little before their turns, so that most make one trip."""
        returns = max(self._next - _LONGEST_HOLD / 2, self._last_return + self._gap)
        if returns - now > _LONGEST_TRIP:
            return _LONGEST_TRIP * random.uniform(0.5, 1)
        self._last_return = returns
        return returns - now
