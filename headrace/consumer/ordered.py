"""Retries on a single active consumer. A delay queue would let later messages overtake, so they wait here."""

import asyncio

from headrace.consumer.attempts import log_failure
from headrace.consumer.waits import Waits
from headrace.core.message import Message
from headrace.core.outcomes import Attempt, Delay, Outcome
from headrace.telemetry import metrics


def retry_in_place(queue: str, attempt: Attempt, waits: Waits) -> Attempt:
    retries = metrics.MESSAGES.labels(queue, "retry")

    async def run(message: Message) -> Outcome:
        while isinstance(outcome := await attempt(message), Delay):
            log_failure(queue, message, outcome)
            retries.inc()
            async with waits.holding(message):
                await asyncio.sleep(outcome.wait)
            message._attempt = outcome.attempt
        return outcome

    return run
