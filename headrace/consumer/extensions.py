"""Optional parts that wrap every attempt. Each is imported only when the config asks for it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from importlib import import_module
from uuid import UUID

from headrace.amqp.receiving import raw_of
from headrace.config import Config
from headrace.config.queue import QueueConfig
from headrace.consumer.waits import Waits
from headrace.core.message import Message
from headrace.core.outcomes import Attempt, DeadLetter, Delay, GiveBack, Outcome

log = logging.getLogger("headrace")

Extension = Callable[[str, Attempt, Waits], Attempt]  # given the queue's name
JobRunner = Callable[[str, Attempt, Waits, Message, UUID, int], Awaitable[Outcome]]  # and the id and ticket

JOB_HEADER = "x-headrace-job"  # stored with messages, so the name and the form are permanent
_JOB_MARK = JOB_HEADER.encode()
_TELL_AGAIN_SECONDS = 60


async def open_extensions(config: Config, stack: AsyncExitStack) -> list[Extension]:
    """The extensions in force, innermost first. `stack` closes them after the drain."""
    extensions: list[Extension] = []
    if config.tracing.enabled:
        extensions.append(_traced)
    if config.jobs.url:
        run_job = await stack.enter_async_context(import_module("headrace.jobs.recording").recording(config))
    else:
        run_job = _refusing(config)
    return [*extensions, partial(_with_jobs, run_job)]


def job_headers(queue: str, id: str, ticket: int) -> dict[str, str]:
    """Marks a message as a job's. `ticket` tells one message of a job from another."""
    return {JOB_HEADER: f"{ticket} {id} {queue}"}


def come_again(settings: QueueConfig, message: Message) -> Outcome:
    """The outcome that brings a message back soon, with no attempt used and no order broken."""
    if settings.single_active_consumer:
        return Delay(None, message.attempt, 0, 0)  # which an ordered queue waits out in place
    return GiveBack(keep_place=False)


def _with_jobs(run_job: JobRunner, queue: str, attempt: Attempt, waits: Waits) -> Attempt:
    # Not a coroutine, and a search instead of a parse: this is all that a plain message pays.
    def run(message: Message) -> Awaitable[Outcome]:
        if _JOB_MARK in raw_of(message).properties and (job := _job_of(queue, message)):
            return run_job(queue, attempt, waits, message, *job)
        return attempt(message)

    return run


def _job_of(queue: str, message: Message) -> tuple[UUID, int] | None:
    """A handler or a router may pass the header on. With another id or queue, the message is a plain one."""
    ticket, _, rest = str(raw_of(message).header(JOB_HEADER)).partition(" ")
    if rest == f"{message.id} {queue}" and len(ticket) < 19:
        with suppress(ValueError):
            return UUID(str(message.id)), int(ticket)
    return None


def _refusing(config: Config) -> JobRunner:
    """Run unrecorded, a job would be sent and run again, and a cancelled one would run too."""
    tell_at = 0.0

    async def refuse(queue: str, _: Attempt, waits: Waits, message: Message, job: UUID, __: int) -> Outcome:
        nonlocal tell_at
        if time.monotonic() >= tell_at:
            tell_at = time.monotonic() + _TELL_AGAIN_SECONDS
            log.error(
                "%s: message %s is a job, and this worker has no jobs.url (HEADRACE_JOBS__URL). "
                "Jobs stay in the queue for a worker that has",
                *(queue, job),
            )
        async with waits.holding(message):
            await asyncio.sleep(1)
        return come_again(config.queue(queue), message)

    return refuse


def _traced(queue: str, attempt: Attempt, _waits: Waits) -> Attempt:
    from headrace.telemetry.tracing import mark_failed, trace_attempt

    async def run(message: Message) -> Outcome:
        with trace_attempt(queue, message.id, message.attempt, message.headers) as span:
            outcome = await attempt(message)
            if isinstance(outcome, Delay | DeadLetter) and outcome.failure:
                mark_failed(span, outcome.failure.reason, outcome.failure.error)
            return outcome

    return run
