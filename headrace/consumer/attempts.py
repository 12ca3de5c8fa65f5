"""One attempt at one message: run the handler, measure it, and decide. It needs no broker."""

import logging
import random
import time

from headrace.amqp.properties import enqueued_at
from headrace.amqp.receiving import raw_of
from headrace.config.queue import QueueConfig
from headrace.consumer.executors import Executor, LoopExecutor, ThreadExecutor
from headrace.consumer.waits import Waits
from headrace.core.message import Message, label
from headrace.core.outcomes import ACK, Ack, DeadLetter, Delay, Failure, Outcome, decide
from headrace.engine.handler import Handler
from headrace.telemetry import metrics

log = logging.getLogger("headrace")


class Attempts:
    def __init__(self, queue: str, settings: QueueConfig, executor: Executor) -> None:
        self._queue = queue
        self._delays = settings.retry_delays
        self._executor = executor
        self._handler_seconds = metrics.HANDLER_SECONDS.labels(queue)
        self._wait_seconds = metrics.WAIT_SECONDS.labels(queue)
        self._failures = {reason: metrics.FAILURES.labels(queue, reason) for reason in metrics.REASONS}

    async def run(self, message: Message) -> Outcome:
        if since := enqueued_at(raw_of(message).properties):
            self._wait_seconds.observe(max(0.0, time.time() - since))
        started = time.perf_counter()
        result = await self._executor.call(message)
        self._handler_seconds.observe(time.perf_counter() - started)
        if result is None:
            return ACK
        if not isinstance(result, Failure):
            return Ack(result)
        self._failures[result.reason].inc()
        return decide(result, message.attempt, self._delays, random.random())


def executor_for(handler: Handler, settings: QueueConfig, concurrency: int, waits: Waits) -> Executor:
    if handler.is_async:
        return LoopExecutor(handler, concurrency, settings.timeout, waits)
    if settings.workload != "cpu":
        return ThreadExecutor(handler, concurrency, settings.timeout, waits)
    from headrace.consumer.pool import ProcessExecutor

    return ProcessExecutor(handler, concurrency, settings.timeout, waits)


def log_failure(queue: str, message: Message, outcome: Delay | DeadLetter) -> None:
    if (failure := outcome.failure) is None:
        return
    dead = isinstance(outcome, DeadLetter)
    attempt = message.attempt if isinstance(outcome, DeadLetter) else outcome.attempt - 1
    log.log(
        logging.ERROR if dead else logging.WARNING,
        "%s: attempt %d of message %s failed (%s): %s. %s",
        queue,
        attempt,
        label(message),
        failure.reason,
        failure.error,
        "Dead-lettering it" if isinstance(outcome, DeadLetter) else f"Retrying in {outcome.wait:.3g} s",
        extra={
            "queue": queue,
            "message_id": message.id and label(message),
            "reason": failure.reason,
            "traceback": failure.trace,
        },
    )
