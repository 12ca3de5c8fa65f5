"""A job that was claimed from the table, as the engine and a handler see it."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic_core import from_json

from headrace.core import headers as names
from headrace.core.job_marks import job_headers
from headrace.core.message import Message, attach_job
from headrace.core.outcomes import ACK, GiveBack, Settled
from headrace.engine.source import Delivery
from headrace.jobs.claims import Claimed
from headrace.jobs.recording import Recorder


@dataclass(slots=True)
class JobEnvelope:
    """The `Envelope` of a row. It reads like the message that a relay would have sent for that row."""

    body: bytes
    routing_key: str
    redelivered: bool
    id: str
    own_headers: str | None
    priority: int
    due_at: float
    is_marked: bool = True

    def field(self, name: str) -> str | None:
        if name == "message_id":
            return self.id
        if name == "priority":
            return str(self.priority) if self.priority else None
        return "application/json" if name == "content_type" else None

    def header(self, name: str) -> object:
        return self.headers().get(name)

    def headers(self) -> dict[str, object]:
        own: dict[str, object] = from_json(self.own_headers) if self.own_headers else {}
        return own | job_headers(self.routing_key, self.id, 0) | {names.ENQUEUED_AT: int(self.due_at * 1000)}

    def enqueued_at(self) -> float:
        return self.due_at


class JobDelivery(Delivery):
    """Holds a job's lease from the claim on.

    The end of an attempt is recorded by the attempt itself, as for a job that came through the broker. So
    settling has work to do only for a job that never started, or whose handler cannot be stopped.
    """

    __slots__ = ("_on_settled", "_recorder", "job")

    def __init__(
        self,
        queue: str,
        claimed: Claimed,
        recorder: Recorder,
        on_settled: Callable[["JobDelivery", Settled], object],
    ) -> None:
        body, is_redelivered = claimed.payload.encode(), claimed.crashes > 0
        envelope = JobEnvelope(
            body, queue, is_redelivered, str(claimed.id), claimed.headers, claimed.priority, claimed.due_at
        )
        self.message = Message(envelope, claimed.attempt)
        self.job = recorder.hold(claimed.id, claimed.lease, claimed.has_parents)
        attach_job(self.message, self.job)
        self._recorder = recorder
        self._on_settled = on_settled

    @property
    def is_held(self) -> bool:
        return True  # a lost connection takes no lease away

    def ack_at_once(self) -> bool:
        if is_recorded := self.job.is_recorded:
            self._on_settled(self, ACK)
        return is_recorded

    async def settle(self, outcome: Settled) -> None:
        if not self.job.is_recorded:
            await self._recorder.record(self.message.routing_key, self.job, outcome)
        self._on_settled(self, outcome)

    async def release(self) -> None:
        self._recorder.heartbeat.drop(self.job)
        self._on_settled(self, GiveBack())
