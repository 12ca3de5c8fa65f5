"""The batch scheduler before a source with a prefetch, in virtual time."""

import asyncio

from headrace import Config, Worker
from headrace.amqp.receiving import RawMessage
from headrace.core.message import Message
from headrace.engine.source import Delivery
from headrace.worker.assembly import Assembly
from headrace.worker.scheduling import schedule
from headrace.worker.worker import application_of
from tests.support.virtual_time import virtual


class Replaced(Delivery):
    """A round trip after it is settled, the next message of an endless backlog arrives."""

    is_held = True

    def __init__(self, scheduler):
        self.message = Message(RawMessage.detached("q", b"", b"1"))
        self._scheduler = scheduler

    async def settle(self, outcome):
        asyncio.get_running_loop().call_later(0.005, self._scheduler.offer, Replaced(self._scheduler))

    async def release(self):
        raise AssertionError("settling does not fail here")


@virtual
async def test_under_a_backlog_a_short_batch_does_not_make_later_ones_short():
    worker, sizes = Worker(), []

    @worker.batch("q", size=10, wait="100ms")
    async def insert(rows: list[int]):
        sizes.append(len(rows))
        await asyncio.sleep(1)

    assembly = Assembly(application_of(worker), Config(), ["q"])
    pipeline, scheduler = schedule("q", assembly.routes["q"], assembly.config.queue("q"), 2, [])
    await pipeline.start(scheduler.keep_slot)
    for arriving in (3, 17):  # together, the prefetch of two batches
        for _ in range(arriving):
            scheduler.offer(Replaced(scheduler))
        await asyncio.sleep(0.5)
    await asyncio.sleep(4)
    scheduler.abandon()
    assert sizes == [3] + [10] * 9
