"""The optional stages around an attempt. Each is imported only when the config asks for it."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Protocol
from uuid import UUID

from headrace.config import Config
from headrace.config.jobs import missing_url
from headrace.core.job_marks import job_of
from headrace.core.message import Message, envelope_of
from headrace.core.outcomes import Attempt, DeadLetter, Delay, Outcome
from headrace.core.pauses import PauseStore
from headrace.core.timing import Throttle
from headrace.engine.failures import exception_of
from headrace.engine.scheduler import RETURN_SOON, Scheduler
from headrace.engine.source import Source
from headrace.telemetry.outage import Outage
from headrace.worker.reporting import Outlet

log = logging.getLogger("headrace")

Interrupt = Callable[[Message], object]


class Jobs(Protocol):
    """A worker's side of jobs. Its code needs the `postgres` extra, so it is imported only when used."""

    async def run(
        self, queue: str, attempt: Attempt, interrupt: Interrupt, message: Message, job: UUID, ticket: int
    ) -> Outcome:
        """Make one attempt at the job that `message` stands for, and record its end."""

    def source(self, queue: str, scheduler: Scheduler) -> Source:
        """The source of a queue with `source = "postgres"`."""

    def outlet(self, queue: str) -> Outlet:
        """Where such a queue's reports go."""

    def pause_store(self, queue: str) -> PauseStore:
        """Where such a queue's pause is kept."""


def traced(queue: str, attempt: Attempt, *, server: tuple[str, int] | None = None) -> Attempt:
    """Give each attempt an OpenTelemetry span. `server` is the broker, if the messages come from one."""
    from headrace.telemetry.tracing import record_failure, trace_attempt

    async def run(message: Message) -> Outcome:
        with trace_attempt(queue, message, server) as span:
            outcome = await attempt(message)
            if isinstance(outcome, Delay | DeadLetter) and outcome.failure:
                record_failure(span, outcome.failure)
            return outcome

    return run


def reporting_to_sentry(queue: str, attempt: Attempt) -> Attempt:
    """Give each attempt a Sentry scope, and report its failure. A `Retry` is one only if it is the last."""
    from headrace.telemetry.sentry import message_scope, report

    async def run(message: Message) -> Outcome:
        with message_scope(queue, message):
            outcome = await attempt(message)
            if not isinstance(outcome, Delay | DeadLetter) or not (failure := outcome.failure):
                return outcome
            error = exception_of(failure)
            if failure.reason != "retry" or isinstance(outcome, DeadLetter):
                report(error)
            return replace(outcome, failure=replace(failure, exception=error))  # the log gets the same one

    return run


def with_jobs(jobs: Jobs, queue: str, interrupt: Interrupt, attempt: Attempt) -> Attempt:
    """Pass the message of a job to `jobs`."""

    def run(message: Message) -> Awaitable[Outcome]:
        if envelope_of(message).is_marked and (job := job_of(queue, message)):
            return jobs.run(queue, attempt, interrupt, message, *job)
        return attempt(message)

    return run


async def open_jobs(config: Config, queues: Iterable[str], outage: Outage, stack: AsyncExitStack) -> Jobs:
    """For a worker that serves `queues`. `stack` closes it after the drain."""
    if not config.jobs.url:
        return _NoJobs()
    from headrace.jobs.serving import WorkerJobs

    await (jobs := WorkerJobs(config, queues, outage)).open(stack)
    return jobs


class _NoJobs:
    """Stands in where there is no `jobs.url`."""

    def __init__(self) -> None:
        self._throttle = Throttle()

    async def run(
        self, queue: str, attempt: Attempt, interrupt: Interrupt, message: Message, job: UUID, ticket: int
    ) -> Outcome:
        """Run unrecorded, a job would be sent and run again, and a cancelled one would run too."""
        if self._throttle.is_due():
            log.error(
                "%s: message %s is a job, and this worker has no jobs.url (HEADRACE_JOBS__URL). "
                "Jobs stay in the queue for a worker that has",
                *(queue, job),
            )
        return RETURN_SOON

    def source(self, queue: str, scheduler: Scheduler) -> Source:
        raise missing_url(queue)

    def outlet(self, queue: str) -> Outlet:
        raise missing_url(queue)

    def pause_store(self, queue: str) -> PauseStore:
        raise missing_url(queue)
