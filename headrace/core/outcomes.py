"""What can become of a message, and the one pure function that chooses."""

import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from headrace.core.message import Message
from headrace.core.text import shorten, without_passwords
from headrace.core.verdicts import InvalidBody, Reject, Retry

JITTER = 0.1
MAX_ERROR_BYTES = 1000
_MAX_TRACE_BYTES = 16_000


@dataclass(frozen=True)
class Failure:
    """Why an attempt failed, as plain data that can leave a pool process."""

    reason: Literal["rejected", "invalid", "error", "timeout", "crash", "retry"]
    error: str
    trace: str = ""
    after: float | None = None

    @property
    def is_permanent(self) -> bool:
        return self.reason in ("rejected", "invalid")


@dataclass(frozen=True)
class Ack:
    result: object = None


@dataclass(frozen=True)
class DeadLetter:
    failure: Failure


@dataclass(frozen=True)
class Delay:
    """Come back as `attempt` in `wait` seconds, through the delay queue for `delay`.

    A `wait` longer than every delay takes several trips.
    """

    failure: Failure | None
    attempt: int
    delay: float
    wait: float


@dataclass(frozen=True)
class GiveBack:
    """Back to the queue, with no attempt used: to its place in line, or else behind the others."""

    keep_place: bool = True


@dataclass(frozen=True)
class Isolate:
    """To the suspect queue, to be run alone."""


Outcome = Ack | DeadLetter | Delay | GiveBack | Isolate
Attempt = Callable[[Message], Awaitable[Outcome]]

ACK = Ack()


def decide(failure: Failure, attempt: int, delays: Sequence[float], chance: float) -> DeadLetter | Delay:
    """The outcome of a failed attempt. `chance` is a random number from 0 to 1, for the jitter."""
    if failure.is_permanent or attempt > len(delays):
        return DeadLetter(failure)
    after = failure.after
    delay = delays[attempt - 1] if after is None else long_enough(after, delays)
    # Jitter only shortens, since a delay queue releases nothing later than its own delay.
    return Delay(failure, attempt + 1, delay, max(delay * (1 - JITTER * chance), after or 0))


def long_enough(wait: float, delays: Sequence[float]) -> float:
    """The shortest delay that covers `wait`, or the longest there is."""
    return min((delay for delay in delays if delay >= wait), default=max(delays))


def classify(error: BaseException, permanent: tuple[type[BaseException], ...]) -> Failure:
    """What a handler meant by raising `error`."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]  # as a TaskGroup wraps it
    if isinstance(error, InvalidBody):
        return Failure("invalid", _text(error))
    if isinstance(error, Reject):
        return Failure("rejected", _text(error))
    if isinstance(error, Retry):
        return Failure("retry", _text(error) or "the handler asked for a retry", after=error.after)
    trace = "".join(
        shorten(line, 2 * MAX_ERROR_BYTES) for line in traceback.format_exception(error, limit=-30)
    )
    return Failure(
        "rejected" if isinstance(error, permanent) else "error",
        shorten(f"{type(error).__name__}: {_text(error)}".removesuffix(": "), MAX_ERROR_BYTES),
        without_passwords(trace[-_MAX_TRACE_BYTES:]),
    )


def _text(error: BaseException) -> str:
    try:
        return shorten(without_passwords(str(error)[: 2 * MAX_ERROR_BYTES]), MAX_ERROR_BYTES)
    except Exception:
        return "<unprintable>"
