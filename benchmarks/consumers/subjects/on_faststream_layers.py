"""FastStream with one middleware and one dependency, and still no access log, decoding or type casting."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any

import uvloop
from faststream import BaseMiddleware, Depends
from faststream.rabbit import Channel, RabbitBroker, RabbitMessage, RabbitQueue

from benchmarks.consumers.subjects.work import PREFETCH, URL, Order, Session, meter


class Observe(BaseMiddleware):
    async def consume_scope(self, call_next: Callable[[Any], Awaitable[Any]], msg: Any) -> Any:
        return await call_next(msg)


async def as_bytes(message: RabbitMessage) -> bytes:
    return message.body


async def session() -> AsyncIterator[Session]:
    yield Session()


broker = RabbitBroker(URL, logger=None, serializer=None, decoder=as_bytes, middlewares=[Observe])


@broker.subscriber(RabbitQueue("q", declare=False), channel=Channel(prefetch_count=PREFETCH))
async def handle(body: bytes, db: Annotated[Session, Depends(session, cast=False)]) -> None:
    assert isinstance(db, Session)
    meter.count(Order.model_validate_json(body))


async def main() -> None:
    await broker.start()
    await asyncio.Future()


uvloop.run(main())
