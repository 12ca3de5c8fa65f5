"""The header that marks a message as a job's. It is stored with messages, so its form is permanent."""

from contextlib import suppress
from uuid import UUID

from headrace.core import headers as names
from headrace.core.message import Message, envelope_of


def job_headers(queue: str, id: str, ticket: int) -> dict[str, str]:
    """`ticket` tells one message of a job from another."""
    return {names.JOB: f"{ticket} {id} {queue}"}


def job_of(queue: str, message: Message) -> tuple[UUID, int] | None:
    """The job's id and the ticket, or None for a plain message.

    A handler or a router may pass the header on, so with another id or queue the message is a plain one.
    """
    if (mark := envelope_of(message).header(names.JOB)) is not None:
        ticket, _, rest = str(mark).partition(" ")
        if rest == f"{message.id} {queue}" and len(ticket) < 19:
            with suppress(ValueError):
                return UUID(str(message.id)), int(ticket)
    return None
