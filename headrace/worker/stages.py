"""The optional stages around an attempt. Each is imported only when the config asks for it."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from uuid import UUID

from headrace.config import Config
from headrace.core.job_marks import job_of
from headrace.core.message import Message
from headrace.core.outcomes import Attempt, DeadLetter, Delay, Outcome
from headrace.core.timing import Throttle
from headrace.engine.scheduler import RETURN_SOON
from headrace.telemetry.outage import Outage

log = logging.getLogger("headrace")

JobRunner = Callable[[str, Attempt, Message, UUID, int], Awaitable[Outcome]]
"""Given the queue, the attempt, the message, the job's id and the message's ticket."""


def traced(queue: str, attempt: Attempt) -> Attempt:
    """Give each attempt an OpenTelemetry span."""
    from headrace.telemetry.tracing import mark_failed, trace_attempt

    async def run(message: Message) -> Outcome:
        with trace_attempt(queue, message.id, message.attempt, message.headers) as span:
            outcome = await attempt(message)
            if isinstance(outcome, Delay | DeadLetter) and outcome.failure:
                mark_failed(span, outcome.failure.reason, outcome.failure.error)
            return outcome

    return run


def with_jobs(run_job: JobRunner, queue: str, attempt: Attempt) -> Attempt:
    """Pass the message of a job to `run_job`. A plain message pays only for the search of one header."""

    def run(message: Message) -> Awaitable[Outcome]:
        if job := job_of(queue, message):
            return run_job(queue, attempt, message, *job)
        return attempt(message)

    return run


async def open_job_runner(config: Config, outage: Outage, stack: AsyncExitStack) -> JobRunner:
    """`stack` closes it after the drain."""
    if config.jobs.url:
        from headrace.jobs.recording import recording

        return await stack.enter_async_context(recording(config, outage))
    throttle = Throttle()

    # Run unrecorded, a job would be sent and run again, and a cancelled one would run too.
    async def refuse(queue: str, _attempt: Attempt, _message: Message, job: UUID, _ticket: int) -> Outcome:
        if throttle.is_due():
            log.error(
                "%s: message %s is a job, and this worker has no jobs.url (HEADRACE_JOBS__URL). "
                "Jobs stay in the queue for a worker that has",
                *(queue, job),
            )
        return RETURN_SOON

    return refuse
