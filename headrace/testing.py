"""Test a handler with no broker, through the code that a worker runs."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Literal

from headrace.amqp.properties import Properties
from headrace.amqp.receiving import RawMessage
from headrace.config import Config
from headrace.core.bodies import encode_body
from headrace.core.errors import HeadraceError
from headrace.core.message import Message
from headrace.core.outcomes import Ack, DeadLetter, Delay, Settled
from headrace.core.tasks import cancel_the_rest, run_through_exits
from headrace.engine.pipeline import Pipeline
from headrace.engine.scheduler import Scheduler
from headrace.engine.source import Delivery
from headrace.worker.assembly import Assembly
from headrace.worker.stages import traced
from headrace.worker.worker import Worker, application_of

__all__ = ["Result", "deliver", "deliver_async"]


@dataclass(frozen=True)
class Result:
    """What a worker would do with the message."""

    outcome: Literal["ack", "retry", "dead_letter"]
    value: object = None
    """What the handler returned."""
    reason: str | None = None
    """`rejected`, `invalid`, `error`, `timeout`, `crash` or `retry`."""
    error: str | None = None
    """What failed. With `ack`, why the value could not be brought back from a pool process."""
    delay: float | None = None
    """The seconds until a retry, before jitter."""


class _Recorded(Delivery):
    """A delivery from no source, which only keeps its outcome."""

    def __init__(self, message: Message) -> None:
        self.message = message
        self.outcome: asyncio.Future[Settled] = asyncio.get_running_loop().create_future()

    @property
    def is_held(self) -> bool:
        return not self.outcome.done()

    async def settle(self, outcome: Settled) -> None:
        self.outcome.set_result(outcome)

    async def release(self) -> None:
        self.outcome.cancel()


async def deliver_async(
    worker: Worker,
    queue: str,
    body: object,
    *,
    attempt: int = 1,
    id: str | None = "test",
    headers: Mapping[str, object] | None = None,
    routing_key: str | None = None,
    config: Config | None = None,
) -> Result:
    """Run the queue's handler once, inside the worker's lifespan. `config` defaults to `Config.load()`."""
    application, config = application_of(worker), config or Config.load()
    stages = [partial(traced, queue)] if config.tracing.enabled else []
    assembly = Assembly(application, config, [queue])
    pipeline = Pipeline(queue, assembly.routes[queue], config.queue(queue), 1, stages)
    data, content_type = encode_body(body)
    properties = Properties.persistent(headers or {}, message_id=id, content_type=content_type).encode()
    delivery = _Recorded(Message(RawMessage.detached(routing_key or queue, properties, data), attempt))
    async with AsyncExitStack() as stack:
        await assembly.open(stack)
        scheduler = Scheduler(queue, pipeline.attempt, 1)
        try:
            await pipeline.start(scheduler.keep_slot)
            scheduler.offer(delivery)
            outcome = await delivery.outcome
        finally:
            pipeline.close()
            scheduler.abandon()
    if isinstance(outcome, Ack):
        return Result("ack", outcome.result, error=outcome.lost_result)
    if not isinstance(outcome, Delay | DeadLetter) or outcome.failure is None:
        raise HeadraceError("The attempt ended with an error outside the handler, which is in the log.")
    reason, error = outcome.failure.reason, outcome.failure.error
    if isinstance(outcome, DeadLetter):
        return Result("dead_letter", None, reason, error)
    return Result("retry", None, reason, error, max(outcome.delay, outcome.wait))


def deliver(
    worker: Worker,
    queue: str,
    body: object,
    *,
    attempt: int = 1,
    id: str | None = "test",
    headers: Mapping[str, object] | None = None,
    routing_key: str | None = None,
    config: Config | None = None,
) -> Result:
    """`deliver_async` for a test that is a plain function."""
    delivering = deliver_async(
        worker, queue, body, attempt=attempt, id=id, headers=headers, routing_key=routing_key, config=config
    )
    with closing(asyncio.new_event_loop()) as loop:
        try:
            return run_through_exits(loop, loop.create_task(delivering), SystemExit)
        finally:
            cancel_the_rest(loop)
