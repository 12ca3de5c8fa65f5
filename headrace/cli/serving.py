"""Running a long-lived coroutine under signals: the first asks it to stop, the second ends the process."""

import asyncio
import faulthandler
import gc
import logging
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import uvloop

from headrace.capacity.sizing import EXIT_SECONDS
from headrace.cli.exits import EXIT_FAILED, report
from headrace.cli.signals import StopSignals
from headrace.config import Config
from headrace.core.errors import HeadraceError
from headrace.core.tasks import cancel_the_rest, run_through_exits
from headrace.worker.runtime import Runtime
from headrace.worker.worker import Worker, application_of

log = logging.getLogger("headrace")

_LINGER_SECONDS = 2
_STANDARD_ERROR = 2


def serve_worker(worker: Worker, config: Config, queues: tuple[str, ...] = ()) -> NoReturn:
    runtime = Runtime(application_of(worker), config, queues)
    serve(runtime.run, stop_within=runtime.drain_seconds + EXIT_SECONDS)


def serve(main: Callable[[], Coroutine[Any, Any, None]], *, stop_within: float) -> NoReturn:
    """Run `main` until SIGTERM or SIGINT cancels it. The process ends `stop_within` seconds later at most."""
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(main())

    def on_signal(count: int) -> None:
        if count > 1:
            _exit_now(EXIT_FAILED, "Second signal: stopping at once. Unacked work goes back to the queue")
        # This timer needs no interpreter lock, so it also ends a handler that never lets go of that.
        faulthandler.dump_traceback_later(stop_within + 1, exit=True, file=_STANDARD_ERROR)
        _exit_after(
            stop_within, EXIT_FAILED, "Still running past the deadline. Unacked work goes back to the queue"
        )
        loop.call_soon_threadsafe(task.cancel)

    signals = StopSignals(on_signal)
    gc.freeze()  # or each full collection walks every imported module, in the middle of the traffic
    code = 0
    try:
        run_through_exits(loop, task, SystemExit, KeyboardInterrupt, on_start=signals.listen)
    except asyncio.CancelledError:
        if not signals.count:
            log.error("Stopped without a signal: the application's code cancelled the main task")
            code = EXIT_FAILED
    except HeadraceError as error:
        code = report(error)
    except BaseException:
        log.exception("Stopped by an error")
        code = EXIT_FAILED
    # A thread or a task that ignores cancellation must not keep the process alive.
    _exit_after(_LINGER_SECONDS, code)
    cancel_the_rest(loop)
    sys.exit(code)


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
