"""Starting a job whose message came through the broker.

The database row is the source of truth; the message only wakes a worker. So a message may be duplicated or
lost: a needless one is acked, and the relay replaces one that is missing.
"""

from collections.abc import Sequence
from uuid import UUID
from weakref import WeakKeyDictionary

from headrace.config import Config
from headrace.core.message import Message, attach_job, set_attempt
from headrace.core.outcomes import ACK, DeadLetter, Delay, Failure, Outcome, Postpone, long_enough
from headrace.core.running_job import RunningJob
from headrace.core.timing import Backoff
from headrace.jobs.database import DatabaseError
from headrace.jobs.leases import EARLY_SECONDS, Answer, Lease
from headrace.jobs.recording import Recorder

_UNKNOWN = Failure("rejected", "no such job: it was pruned, or jobs.url names another database")


class RelayedJobs:
    """Asks the database for the lease of each job that a message names."""

    def __init__(self, config: Config, recorder: Recorder) -> None:
        self._config = config
        self._recorder = recorder
        # A postponed message asks again under the same lease, since a lost answer may have granted it.
        self._asking: WeakKeyDictionary[Message, tuple[Lease, Backoff]] = WeakKeyDictionary()

    async def start(self, queue: str, message: Message, id: UUID, ticket: int) -> RunningJob | Outcome:
        """The job, if its lease is ours; or else what to do with the message instead of running it.

        One that must ask again is postponed and not given back, because the broker's count of its
        deliveries is what finds a message that kills the process.
        """
        lease, backoff = self._asking.pop(message, (Lease.on(id), Backoff(0.01, 1)))
        is_fresh = message.attempt == 1 and not message.redelivered
        try:
            answer = await self._recorder.leases.start(lease, ticket, is_fresh)
        except DatabaseError as error:
            self._recorder.note(error)
        else:
            self._recorder.note(None)
            if answer is None:
                return DeadLetter(_UNKNOWN)
            if answer.is_ours:
                set_attempt(message, answer.attempt)
                attach_job(message, job := self._recorder.hold(id, lease.token, answer.has_parents))
                return job
            if instead := _instead(answer, message, ticket, self._config.queue(queue).retry_delays):
                return instead
        self._asking[message] = lease, backoff
        return Postpone(backoff.next())


def _instead(job: Answer, message: Message, ticket: int, delays: Sequence[float]) -> Outcome | None:
    """What becomes of a message whose job did not start. None means to ask again."""
    if job.outcome in ("completed", "cancelled") or job.is_held:
        return ACK  # a held job gets a new message when it is released
    if job.carrier not in (None, ticket) and (job.outcome or job.is_active or job.due_in > EARLY_SECONDS):
        return ACK  # another message has the job in hand
    if job.outcome == "failed" and job.carrier == ticket:
        if message.redelivered:  # the failure was recorded, but the broker never heard of it
            return DeadLetter(Failure("error", job.last_error or ""))
        return ACK if message.attempt > 1 else None
    if not job.outcome and job.due_in > EARLY_SECONDS and delays:  # likewise its retry
        return Delay(None, job.attempt, long_enough(job.due_in, delays), job.due_in)
    return None
