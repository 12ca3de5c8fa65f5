"""Hearing SIGTERM and SIGINT, also while a handler blocks the main thread."""

import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from headrace.core.forks import STOP_SIGNALS, handle_stop_signals


class StopSignals:
    """Calls `on_signal` with 1 for the first signal and 2 for the second, from any thread.

    Python runs a signal handler only between two bytecodes of the main thread, so never during a long call
    into C. But it writes the signal's number to the wake-up socket at once, and a thread reads it there.
    A signal is counted by whichever of the two sees it first.
    """

    def __init__(self, on_signal: Callable[[int], object]) -> None:
        self.count = 0
        self._on_signal = on_signal
        self._seen = {"handler": 0, "socket": 0}
        self._counting = threading.RLock()  # a handler can interrupt another
        self._reading, self._writing = socket.socketpair()
        self._reading.setblocking(True)  # the application may have set a default timeout
        self._writing.setblocking(False)
        self._loops_socket = -1
        handle_stop_signals(lambda *_: self._see("handler"))
        threading.Thread(target=self._read, name="headrace-signals", daemon=True).start()

    def listen(self) -> None:
        """Take the wake-up socket over from the event loop. Call it in the loop, each time that starts."""
        previous = signal.set_wakeup_fd(self._writing.fileno(), warn_on_full_buffer=False)
        if previous != self._writing.fileno():
            self._loops_socket = previous

    def _read(self) -> None:
        while numbers := self._reading.recv(64):
            with suppress(OSError):
                os.write(self._loops_socket, numbers)  # for the application's own `add_signal_handler`
            for number in numbers:
                if number in STOP_SIGNALS:
                    self._see("socket")

    def _see(self, way: str) -> None:
        with self._counting:
            self._seen[way] += 1
            if is_new := self._seen[way] > self.count:
                self.count = count = self._seen[way]
        if is_new:
            self._on_signal(count)
