"""Running a long-lived coroutine under signals: the first asks it to stop, the second ends the process."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from headrace.capacity.sizing import EXIT_SECONDS
from headrace.cli.exits import EXIT_FAILED, report
from headrace.config import Config
from headrace.core.errors import HeadraceError
from headrace.worker.worker import Worker

log = logging.getLogger("headrace")

_LINGER_SECONDS = 2


def serve_worker(worker: Worker, config: Config, queues: tuple[str, ...] = ()) -> NoReturn:
    runtime = worker._runtime(config, queues)
    serve(runtime.run, stop_within=runtime.drain_seconds + EXIT_SECONDS)


def serve(main: Callable[[], Coroutine[Any, Any, None]], *, stop_within: float) -> NoReturn:
    """Run `main` until SIGTERM or SIGINT cancels it. The process ends `stop_within` seconds later at most."""
    loop = _new_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(main())
    signalled = False

    # A plain handler, not the loop's: it runs even while a handler blocks the loop.
    def on_signal(_number: int, _frame: object) -> None:
        nonlocal signalled
        if signalled:
            _exit_now(EXIT_FAILED, "Second signal: stopping at once. Unacked work goes back to the queue")
        signalled = True
        _exit_after(
            stop_within, EXIT_FAILED, "Still running past the deadline. Unacked work goes back to the queue"
        )
        loop.call_soon_threadsafe(task.cancel)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    gc.freeze()  # or each full collection walks every imported module, in the middle of the traffic
    code = 0
    try:
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
    except HeadraceError as error:
        code = report(error)
    except Exception:
        log.exception("Stopped by an error")
        code = EXIT_FAILED
    # A thread or a task that ignores cancellation must not keep the process alive.
    _exit_after(_LINGER_SECONDS, code)
    if left := asyncio.all_tasks(loop):
        for other in left:
            other.cancel()
        loop.run_until_complete(asyncio.wait(left))
    sys.exit(code)


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def _exit_after(seconds: float, code: int, why: str = "") -> None:
    timer = threading.Timer(seconds, _exit_now, (code, why))
    timer.daemon = True
    timer.start()


def _exit_now(code: int, why: str) -> NoReturn:
    try:
        if why:
            log.error("%s", why)
        sys.stdout.flush()
    finally:
        os._exit(code)
