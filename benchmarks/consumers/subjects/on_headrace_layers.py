"""Run by `headrace run`: with one middleware and one dependency, or in batches."""

from collections.abc import AsyncIterator

from benchmarks.consumers.subjects.work import Order, Session, meter
from headrace import Message, Worker

worker, batched = Worker(), Worker()


@worker.around
async def observe(message: Message) -> AsyncIterator[None]:
    yield


@worker.provide
async def session() -> AsyncIterator[Session]:
    yield Session()


@worker.handler("q")
async def handle(order: Order, db: Session) -> None:
    meter.count(order)


@batched.batch("q")
async def handle_many(orders: list[Order]) -> None:
    for order in orders:
        meter.count(order)
