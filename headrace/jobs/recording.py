"""A worker's side of a job: take the lease, run the attempt, record its end, and only then settle.

The database row is the source of truth; the message only wakes a worker. So a message may be duplicated or
lost: a needless one is acked, and the relay replaces one that is missing.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from uuid import UUID
from weakref import WeakKeyDictionary

from headrace.config import Config
from headrace.core.errors import ConfigError
from headrace.core.message import Message, set_attempt
from headrace.core.outcomes import (
    ACK,
    Ack,
    Attempt,
    DeadLetter,
    Delay,
    Failure,
    Outcome,
    Postpone,
    long_enough,
)
from headrace.core.tasks import Background
from headrace.core.text import printable
from headrace.core.timing import Backoff
from headrace.jobs.database import Database, DatabaseError, DatabaseRefused
from headrace.jobs.leases import EARLY_SECONDS, Answer, Ending, Lease, Leases
from headrace.jobs.values import json_text
from headrace.telemetry.outage import Outage

log = logging.getLogger("headrace")

_UNKNOWN = Failure("rejected", "no such job: it was pruned, or jobs.url names another database")


@asynccontextmanager
async def recording(config: Config, outage: Outage) -> AsyncIterator[Callable[..., Awaitable[Outcome]]]:
    """A worker starts while PostgreSQL is down, since its plain messages do not need it."""
    async with Database(config.jobs, "worker") as database, Background() as background:
        recorder = _Recorder(config, database, outage)
        try:
            await database.open()
        except DatabaseRefused:
            raise
        except DatabaseError as error:
            log.warning("%s Jobs wait until it answers", error)
        background.start("Renewing the leases of jobs", recorder.beat)
        try:
            yield recorder.run
        finally:
            recorder.leases.close()


class _Recorder:
    """Runs each job's attempt under a lease, and renews the leases that it holds."""

    def __init__(self, config: Config, database: Database, outage: Outage) -> None:
        self.leases = Leases(database, config.jobs.lease)
        self._config = config
        self._database = database
        self._held: set[Lease] = set()
        self._outage = outage
        # A postponed message asks again under the same lease, since a lost answer may have granted it.
        self._asking: WeakKeyDictionary[Message, tuple[Lease, Backoff]] = WeakKeyDictionary()

    async def beat(self) -> None:
        while True:
            await asyncio.sleep(self._config.jobs.lease / 4)
            if self._held:
                with suppress(DatabaseError):
                    await self.leases.renew(list(self._held))

    async def run(self, queue: str, attempt: Attempt, message: Message, job: UUID, ticket: int) -> Outcome:
        lease, backoff = self._asking.pop(message, (Lease.on(job), Backoff(0.01, 1)))
        instead = await self._start(queue, message, lease, ticket)
        if isinstance(instead, Postpone):
            self._asking[message] = lease, backoff
            return Postpone(backoff.next())
        if instead:
            return instead
        # If this task is cancelled the handler's thread may live on, so the lease is left to run out.
        self._held.add(lease)
        try:
            failures = self._database.failures
            outcome = await attempt(message)
            ending = _ending(outcome)
            if (failure := _failure(outcome)) and not failure.is_permanent:
                with suppress(DatabaseError):
                    await self.leases.renew([lease])  # finds out whether the connection lasted
                if self._database.failures != failures:
                    log.warning(
                        "%s: job %s failed while PostgreSQL was away, so no attempt is used: %s",
                        *(queue, job, failure.error),
                    )
                    outcome = Postpone(0, give_back=True)
                    ending = Ending(None, 0, timedelta(), error=ending.error)
            if await self._finish(lease, ending):
                return outcome
        finally:
            self._held.discard(lease)
        log.warning("%s: job %s lost its lease, so this attempt's end is not recorded", queue, job)
        return ACK

    async def _start(self, queue: str, message: Message, lease: Lease, ticket: int) -> Outcome | None:
        """None if the lease is ours; or else what to do with the message instead of running it.

        One that must ask again is postponed and not given back, because the broker's count of its
        deliveries is what finds a message that kills the process.
        """
        is_fresh = message.attempt == 1 and not message.redelivered
        try:
            answer = await self.leases.start(lease, ticket, is_fresh)
        except DatabaseError as error:
            self._begin_outage(error)
            return Postpone(0)
        self._outage.end(self)
        if answer is None:
            return DeadLetter(_UNKNOWN)
        if answer.is_ours:
            set_attempt(message, answer.attempt)
            return None
        return _instead(answer, message, ticket, self._config.queue(queue).retry_delays) or Postpone(0)

    async def _finish(self, lease: Lease, ending: Ending) -> bool:
        """False if the lease is lost. The message stays unacked until then, however long that takes."""
        backoff = Backoff(0.01, 1)
        while True:
            try:
                recorded = await self.leases.finish(lease, ending)
            except DatabaseError as error:
                self._begin_outage(error)
            else:
                self._outage.end(self)
                if recorded is not False:
                    return bool(recorded)
            await backoff.sleep()

    def _begin_outage(self, error: DatabaseError) -> None:
        self._outage.begin(self, f"jobs wait: {error}", needs_a_person=isinstance(error, ConfigError))


def _instead(job: Answer, message: Message, ticket: int, delays: Sequence[float]) -> Outcome | None:
    """What becomes of a message whose job did not start. None means to ask again."""
    if job.outcome in ("completed", "cancelled"):
        return ACK
    if job.carrier not in (None, ticket) and (job.outcome or job.is_active or job.due_in > EARLY_SECONDS):
        return ACK  # another message has the job in hand
    if job.outcome == "failed" and job.carrier == ticket:
        if message.redelivered:  # the failure was recorded, but the broker never heard of it
            return DeadLetter(Failure("error", job.last_error or ""))
        return ACK if message.attempt > 1 else None
    if not job.outcome and job.due_in > EARLY_SECONDS and delays:  # likewise its retry
        return Delay(None, job.attempt, long_enough(job.due_in, delays), job.due_in)
    return None


def _failure(outcome: Outcome) -> Failure | None:
    return outcome.failure if isinstance(outcome, Delay | DeadLetter) else None


def _ending(outcome: Outcome) -> Ending:
    if isinstance(outcome, Ack):
        if outcome.lost_result:
            return Ending("completed", 1, error=printable(f"Not stored: {outcome.lost_result}"))
        try:
            return Ending("completed", 1, result=json_text(outcome.result, "The result"))
        except ConfigError as error:  # the work is done, so it must not run again
            return Ending("completed", 1, error=printable(f"Not stored: {error}"))
    if not (failure := _failure(outcome)):
        return Ending(None, 0, timedelta())
    said = printable(failure.error or failure.reason, keep_lines=True)
    if isinstance(outcome, Delay):
        return Ending(None, 1, timedelta(seconds=outcome.wait), error=said)
    return Ending("failed", 1, error=said)
