"""Recording what publishers would send, in place of sending it. `headrace.testing` builds on this."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from headrace.core.errors import RequestTimeout
from headrace.publisher.confirm import Confirm
from headrace.publisher.outgoing import Outgoing


class Recorder:
    """Stands in for a session. It confirms every message, and asks `answer` for the reply to a request."""

    def __init__(self, answer: Callable[[Outgoing], object] | None, spares_entered: bool) -> None:
        self.spares_entered = spares_entered
        self.sent: list[Outgoing] = []
        self._answer = answer

    async def open(self) -> None:
        pass

    async def declare(self, queue: str) -> None:
        pass

    async def send(self, outgoing: Outgoing) -> Confirm:
        self.sent.append(outgoing)
        confirm = Confirm(outgoing, WeakSet())
        confirm.set_result(None)
        return confirm

    async def request(self, outgoing: Outgoing, timeout: float) -> Any:
        self.sent.append(outgoing)
        if self._answer is None:
            raise RequestTimeout(f"No reply from {outgoing.queue!r}: messages are being recorded, not sent.")
        return self._answer(outgoing)


active_recorder: ContextVar[Recorder | None] = ContextVar("headrace_recorder", default=None)


@contextmanager
def recording(
    answer: Callable[[Outgoing], object] | None = None, *, spares_entered: bool = False
) -> Iterator[list[Outgoing]]:
    """In this context, and in the tasks and threads that inherit it, no publisher reaches a broker.

    With `spares_entered`, a `Publisher` that was opened by `async with` still does.
    """
    recorder = Recorder(answer, spares_entered)
    token = active_recorder.set(recorder)
    try:
        yield recorder.sent
    finally:
        active_recorder.reset(token)
