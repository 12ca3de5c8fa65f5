"""The exceptions with which a handler chooses what becomes of its message."""

import time
from contextlib import suppress
from datetime import timedelta
from email.utils import parsedate_to_datetime

from headrace.core.units import MAX_DURATION, parse_duration


class Reject(Exception):
    """Raise it from a handler to dead-letter the message at once."""


class InvalidBody(Reject, ValueError):
    """The body does not parse or validate. Middleware sees it, and the message is dead-lettered at once."""


class Retry(Exception):
    """Raise it from a handler to retry no sooner than `after`: seconds, a timedelta or `"30s"`.

    The text of a Retry-After header works too. It uses an attempt. Without `after`, or with text
    that is none of these, the next of the queue's delays applies.
    """

    after: float | None = None  # also for a subclass that does not call this constructor

    def __init__(self, reason: str = "", *, after: float | timedelta | str | None = None) -> None:
        super().__init__(reason)
        if isinstance(after, timedelta):
            after = after.total_seconds()
        elif isinstance(after, str):
            after = _seconds_in(after)
        self.after = None if after is None else min(max(0.0, after), MAX_DURATION)


def _seconds_in(text: str) -> float | None:
    """The text may come from a server, and a bad one must not turn a retry into another error."""
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError):
        return parse_duration(text)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return None
