"""The thread whose event loop carries the connections of every `SyncPublisher` in this process."""

import _thread
import asyncio
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, ParamSpec, TypeVar

import uvloop

P = ParamSpec("P")
T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process: a fork inherits the loop but not its thread
_starting: dict[int, Any] = {}
_tasks: set[asyncio.Task[Any]] = set()


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on the background loop, in a copy of the caller's context, and wait for its result."""
    loop = _loops.get(os.getpid()) or _start_loop()
    if asyncio._get_running_loop() is loop:  # noqa: SLF001  asyncio exports it
        work.close()
        raise RuntimeError(
            "A SyncPublisher cannot be used in its own thread, as from a future's callback: it would wait "
            "for itself. Hand the work to another thread."
        )
    # A bare lock costs a message far less than a `concurrent.futures.Future` does.
    ended = threading.Lock()
    ended.acquire()
    wake = in_this_thread(ended.release)
    tasks: list[asyncio.Task[T]] = []

    def begin() -> None:
        tasks.append(task := loop.create_task(work))
        _tasks.add(task)
        task.add_done_callback(end)

    def end(task: asyncio.Task[T]) -> None:
        _tasks.remove(task)
        if not task.cancelled():
            task.exception()  # or asyncio logs it if the caller has left
        wake()

    loop.call_soon_threadsafe(begin)
    try:
        ended.acquire()
    except BaseException:  # Ctrl-C, or a greenlet's timeout
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        raise
    return tasks.pop().result()


def in_this_thread(wake: Callable[P, object]) -> Callable[P, object]:
    """Make `wake`, which wakes this thread or greenlet, safe to call once from the background loop."""
    if not _under_gevent():
        return wake
    import gevent

    # gevent's locks belong to one thread, so the waiting greenlet's own hub has to release them.
    watcher = gevent.get_hub().loop.async_()
    calls: list[Callable[[], object]] = []

    def in_hub() -> None:
        watcher.close()
        calls.pop()()

    def signal(*args: P.args, **kwargs: P.kwargs) -> None:
        calls.append(partial(wake, *args, **kwargs))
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
    if _under_gevent():
        from gevent.monkey import get_original

        new_lock, new_thread = get_original("_thread", ["allocate_lock", "start_new_thread"])
    pid, started, failure = os.getpid(), new_lock(), []

    def serve() -> None:
        try:
            # uvloop waits and resolves names by itself, with nothing that gevent patches.
            loop = _loops[pid] = uvloop.new_event_loop()
        except OSError as error:  # no file descriptor is left
            failure.append(error)
            return
        finally:
            started.release()
        loop.run_forever()

    with _starting.setdefault(pid, new_lock()):
        if pid not in _loops:
            started.acquire()
            new_thread(serve, ())
            started.acquire()
    if failure:
        raise failure[0]
    return _loops[pid]


def is_running() -> bool:
    return os.getpid() in _loops
