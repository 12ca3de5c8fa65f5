"""Finding a publisher's connection for the event loop and the process that it is used in."""

import asyncio
import os
import weakref
from contextlib import suppress

from headrace.config import Config
from headrace.config.root import given_or_loaded
from headrace.core.errors import ConfigError
from headrace.publisher.outgoing import Duration, seconds
from headrace.publisher.recording import Recorder, active_recorder
from headrace.publisher.session import Session

_ByLoop = dict[asyncio.AbstractEventLoop, tuple[int, Session]]  # each with the process that made it

_closing: set[asyncio.Task[None]] = set()


class Sessions:
    """A connection works on one loop in one process, so a publisher has one for each loop that uses it."""

    def __init__(self, config: Config | None, window: int, timeout: Duration) -> None:
        timeout = timeout if isinstance(timeout, int | float) else seconds("timeout", timeout)
        if window < 1 or not timeout > 0:
            raise ConfigError(f"window and timeout must be more than 0, not {window!r} and {timeout!r}.")
        self.config = given_or_loaded(config)
        self.timeout = timeout
        self.is_closed = self.is_entered = False
        self._window = window
        self._by_loop: _ByLoop = {}
        if self.config.tracing.enabled:
            import headrace.telemetry.tracing  # noqa: F401  A missing extra is reported here, not in a view.
        weakref.finalize(self, _close_soon, self._by_loop).atexit = False

    def current(self) -> Session | Recorder:
        if (recorder := active_recorder.get()) and not (self.is_entered and recorder.spares_entered):
            return recorder
        if self.is_closed:
            raise RuntimeError("The publisher is closed. Use it inside its `with` block, or without one.")
        loop = asyncio.get_running_loop()
        pid, session = self._by_loop.get(loop) or self._add(loop)
        if pid != os.getpid():
            raise RuntimeError(
                "This event loop was inherited through a fork, and its connections belong to the parent. "
                "Publish on a new event loop, or use SyncPublisher."
            )
        return session

    async def disconnect(self, *, flush: bool = True) -> None:
        """Close this loop's session, and have every other loop close its own."""
        loop = asyncio.get_running_loop()
        own = self._by_loop.pop(loop)[1] if self._by_loop.get(loop, (0,))[0] == os.getpid() else None
        _close_soon(self._by_loop)
        if own:
            await own.close(flush=flush)

    def _add(self, loop: asyncio.AbstractEventLoop) -> tuple[int, Session]:
        for other in list(self._by_loop):
            if other.is_closed():
                self._by_loop.pop(other, None)
        self._by_loop[loop] = entry = os.getpid(), Session(self.config, self._window, self.timeout)
        return entry


async def wait_for_closing() -> None:
    """Wait for the sessions of this loop whose publishers were dropped without being closed."""
    loop = asyncio.get_running_loop()
    if tasks := [task for task in list(_closing) if task.get_loop() is loop]:
        await asyncio.wait(tasks)


def _close_soon(by_loop: _ByLoop) -> None:
    """A parent's sessions are left alone: their sockets and their selector are shared with the parent."""
    for loop, (pid, session) in list(by_loop.items()):
        if pid == os.getpid():
            by_loop.pop(loop, None)
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(_start_closing, session)


def _start_closing(session: Session) -> None:
    task = asyncio.create_task(session.close())
    _closing.add(task)
    task.add_done_callback(_closing.discard)
