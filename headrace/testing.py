"""Test a handler with no broker, through the code that a worker runs."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from headrace.amqp.properties import Properties
from headrace.amqp.receiving import RawMessage
from headrace.config import Config
from headrace.consumer.attempts import Attempts, executor_for
from headrace.consumer.waits import Waits
from headrace.core.bodies import encode_body
from headrace.core.message import Message
from headrace.core.outcomes import Ack, DeadLetter, Delay
from headrace.worker.worker import Worker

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
    delay: float | None = None
    """The seconds until a retry, before jitter."""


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
    handler = worker._handler_of(queue)
    settings = (config or Config.load()).queue(queue)
    data, content_type = encode_body(body)
    properties = Properties.persistent(headers or {}, message_id=id, content_type=content_type).encode()
    message = Message(RawMessage.detached(routing_key or queue, properties, data), attempt)
    executor = executor_for(handler, settings, 1, Waits())
    async with worker._open_lifespan():
        try:
            await executor.start()
            outcome = await asyncio.create_task(Attempts(queue, settings, executor).run(message))
        finally:
            executor.close()
    if isinstance(outcome, Ack):
        return Result("ack", outcome.result)
    assert isinstance(outcome, Delay | DeadLetter) and outcome.failure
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
    return asyncio.run(
        deliver_async(
            worker,
            queue,
            body,
            attempt=attempt,
            id=id,
            headers=headers,
            routing_key=routing_key,
            config=config,
        )
    )
