"""Raising an exception inside a running task, as a time limit does."""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from celery.exceptions import SoftTimeLimitExceeded

_SOFT_LIMIT_SIGNAL = signal.SIGUSR1  # as in Celery's pool, so no task uses it for anything else


class Aborted(BaseException):
    """Ends the thread of a task that has been declared failed, before it can store or send anything."""


class Interruptible:
    """The calling thread, until `close`.

    In a pool process the task has the main thread, where a signal also ends a call that blocks. Any other
    thread gets the exception only when it next runs Python code.
    """

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()
        self._lock = threading.Lock()

    def throw(self, kind: type[BaseException]) -> None:
        with self._lock:
            if self._thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self._thread), ctypes.py_object(kind)
                )

    def close(self) -> None:
        with self._lock:
            self._thread = None

    @contextmanager
    def soft_limit(self, seconds: float) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            signal.signal(_SOFT_LIMIT_SIGNAL, self._on_signal)
            timer = threading.Timer(seconds, signal.pthread_kill, (self._thread, _SOFT_LIMIT_SIGNAL))
        else:
            timer = threading.Timer(seconds, self.throw, (SoftTimeLimitExceeded,))
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            self.close()
            timer.cancel()

    def _on_signal(self, *_: object) -> None:
        if self._thread is not None:
            raise SoftTimeLimitExceeded
