"""The thread whose event loop carries the connections of every `SyncPublisher` in this process."""

import _thread
import asyncio
import os
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process: a fork inherits the loop but not its thread
_starting: dict[int, Any] = {}
_tasks: set[asyncio.Task[Any]] = set()


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Run `work` on the background loop, in a copy of the caller's context."""
    result: Future[T] = Future()
    finish = finisher(result)

    def begin() -> None:
        task = asyncio.create_task(work)
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        task.add_done_callback(finish)

    (_loops.get(os.getpid()) or _start_loop()).call_soon_threadsafe(begin)
    return result


def finisher(result: Future[T]) -> Callable[[asyncio.Future[T]], None]:
    """A callback for the background loop that passes an outcome to `result`, which this thread waits for."""
    result.set_running_or_notify_cancel()  # a message cannot be called back

    def finish(done: asyncio.Future[T]) -> None:
        if error := CancelledError() if done.cancelled() else done.exception():
            result.set_exception(error)
        else:
            result.set_result(done.result())

    return _through_hub(finish) if _under_gevent() else finish


def _through_hub(finish: Callable[[T], None]) -> Callable[[T], None]:
    """gevent's locks belong to one thread, so the waiting greenlet's own hub has to wake it."""
    import gevent

    watcher = gevent.get_hub().loop.async_()
    outcomes: list[T] = []

    def in_hub() -> None:
        watcher.close()
        finish(outcomes.pop())

    def signal(outcome: T) -> None:
        outcomes.append(outcome)
        watcher.send()

    watcher.start(in_hub)
    return signal


def _under_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and monkey.is_module_patched("threading")


def _start_loop() -> asyncio.AbstractEventLoop:
    # It must be a real thread under gevent too. In a greenlet, all the others would see a running
    # event loop, and Django would refuse to run their queries.
    new_lock, new_thread = _thread.allocate_lock, _thread.start_new_thread
    new_loop: Callable[[], asyncio.AbstractEventLoop] = uvloop.new_event_loop
    if _under_gevent():
        from gevent.monkey import get_original

        new_lock, new_thread = get_original("_thread", ["allocate_lock", "start_new_thread"])
        new_loop = (
            asyncio.SelectorEventLoop
        )  # it waits through gevent, so what gevent has patched works in it
    pid, started, failure = os.getpid(), new_lock(), []

    def run() -> None:
        try:
            loop = _loops[pid] = new_loop()
        except OSError as error:  # no file descriptor is left
            failure.append(error)
            return
        finally:
            started.release()
        loop.run_forever()

    with _starting.setdefault(pid, new_lock()):
        if pid not in _loops:
            started.acquire()
            new_thread(run, ())
            started.acquire()
    if failure:
        raise failure[0]
    return _loops[pid]


def is_running() -> bool:
    return os.getpid() in _loops
