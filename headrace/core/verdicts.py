"""The exceptions with which a handler chooses what becomes of its message."""

import time
from collections.abc import Mapping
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


class PartialFailure(Exception):
    """Raise it from a batch handler to fail only the messages that it names, each with its own exception.

    The keys are positions in the batch. The other messages are acked, so providers commit as usual.
    """

    def __init__(self, errors: Mapping[int, BaseException]) -> None:
        super().__init__(errors)
        if not isinstance(errors, Mapping) or not all(
            hasattr(position, "__index__") and isinstance(error, BaseException)
            for position, error in errors.items()
        ):
            raise TypeError("PartialFailure takes an exception for each position, as in {3: Reject('why')}.")
        self.errors = {int(position): error for position, error in errors.items()}


def _seconds_in(text: str) -> float | None:
    """The text may come from a server, and a bad one must not turn a retry into another error."""
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError):
        return parse_duration(text)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return None
