"""What `headrace run` loads in a rehearsal: the user's handler or the synthetic one, timed and journaled.

The process connects ahead of its turn and stands by until SIGUSR1. A Python that starts in a second
would otherwise count as a slow pod once time is compressed.
"""

import asyncio
import os
import signal
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from headrace.core.message import Message
from headrace.local import synthetic
from headrace.publisher.ledger import Journal
from headrace.rehearsal import standby
from headrace.rehearsal.run import read_id
from headrace.worker.loading import load_worker
from headrace.worker.worker import Worker, application_of

queue, journal = synthetic.assignment()
timings = Journal(standby.timings_folder())
dependency = synthetic.dependency()
calls = Journal(standby.timings_folder() / standby.WHOLE_CALLS)
target = os.environ.get(standby.TARGET_VARIABLE)
users = application_of(load_worker(target)) if target else None


async def stand_by() -> None:
    released = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, released.set)
    standby.marker(os.getpid()).touch()
    await released.wait()


@contextmanager
def timed(times: Journal) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        times.record(0, handled=True, wait=time.perf_counter() - started)


@contextmanager
def journaled(message: Message) -> Iterator[None]:
    number, sent_at = read_id(message.id)
    wait, handled = time.time() - sent_at if message.attempt == 1 else None, False
    try:
        yield
        handled = True
    finally:
        journal.record(number, handled=handled, wait=wait)


async def call_synthetic(job: synthetic.Job, message: Message) -> None:
    with timed(timings):
        await synthetic.perform(job, message.attempt, journal)


def observed(message: Message) -> Iterator[None]:
    with journaled(message), timed(timings):
        yield


async def depending() -> AsyncIterator[None]:
    """The scenario's slowdowns and its dependency's capacity, on top of the handler's own time."""
    assert dependency
    with timed(calls):
        async with dependency.call():
            yield


worker = Worker()
application = application_of(worker)
application.gate = stand_by
if dependency:
    application.integrations.append(lambda _queue, _handler: depending)
if users:
    application.include(users, {os.environ[standby.QUEUE_VARIABLE]: queue})
    application.integrations.append(lambda _queue, _handler: observed)
else:
    worker.handler(queue)(call_synthetic)
