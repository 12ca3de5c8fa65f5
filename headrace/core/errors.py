"""Errors that a user can act on. The CLI prints their text without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class HeadraceError(Exception):
    """A run or a check failed. Exit code 1."""


class ConfigError(HeadraceError, ValueError):
    """A config, a file or an argument is wrong. A command that meets one exits with code 2."""


class BrokerError(HeadraceError):
    """The broker cannot be reached, or refused an operation."""


class PublishError(BrokerError):
    """A message is not known to be stored."""


class PublishRefused(PublishError):
    """The broker refused the message: the queue is full, or the publish is not allowed."""


class PublishReturned(PublishError):
    """No queue took the message, so it was not stored."""


class PublishUnknown(PublishError):
    """No answer came. The message may be stored, so sending it again may duplicate it."""


class RequestFailed(HeadraceError):
    """The handler of a request failed for good. `reason` and `error` are those of its dead letter."""

    def __init__(self, reason: str, error: str) -> None:
        super().__init__(reason, error)
        self.reason = reason
        self.error = error

    def __str__(self) -> str:
        return f"The request failed ({self.reason}): {self.error}"


class RequestTimeout(HeadraceError, TimeoutError):
    """No reply came in time. The request may still be handled."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, with a leading space; empty if none is near."""
    by_folded = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import inside the block into advice on which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{purpose} needs the {extra!r} extra (no module {error.name!r}). "
            f'In the Headrace checkout, run: pip install ".[{extra}]"'
        ) from error
