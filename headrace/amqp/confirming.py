"""The publishing side of a channel: mandatory publishes, each matched with the broker's answer."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from headrace.amqp import frames, reader, table
from headrace.amqp.channel import Channel
from headrace.amqp.errors import ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED, Closed
from headrace.core.errors import PublishError, PublishRefused, PublishReturned, PublishUnknown

Answer = Callable[[PublishError | None], None]


class HeadersTooLarge(PublishRefused):
    """The properties do not fit in one frame. Nothing was sent, and trying again cannot help."""


@dataclass(slots=True)
class _Pending:
    route: bytes
    properties: bytes
    body: bytes
    answer: Answer
    returned: bool = False


class ConfirmingChannel(Channel):
    confirms = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pending: dict[int, _Pending] = {}
        self._last_tag = 0

    def publish(self, route: bytes, properties: bytes, body: bytes, answer: Answer) -> None:
        """Publish on the open channel. `answer` is called once: with None if a queue stored the message."""
        room = self._frame_max - frames.OVERHEAD - frames.CONTENT_HEADER_SIZE
        if len(properties) > room:
            answer(HeadersTooLarge(f"The headers take {len(properties):,} bytes; the limit is {room:,}."))
            return
        self._last_tag += 1
        self._pending[self._last_tag] = _Pending(route, properties, body, answer)
        self._write(frames.publish(self.number, route, properties, body, self._frame_max))

    def on_frames(self, method: bytes, properties: bytes, body: bytes) -> None:
        if method.startswith((reader.ACK, reader.NACK)):
            last, multiple = int.from_bytes(method[4:12]), method[12] & 1
            for tag in list(takewhile(last.__ge__, self._pending)) if multiple else [last]:
                if pending := self._pending.pop(tag, None):
                    pending.answer(_error(pending, stored=method.startswith(reader.ACK)))
        elif method.startswith(reader.RETURN):
            self._mark_returned(method[7 + method[6] :], properties, body)  # past the code and the text
        else:
            super().on_frames(method, properties, body)

    def _mark_returned(self, route: bytes, properties: bytes, body: bytes) -> None:
        """A return has no tag and comes before its ack. Ids can repeat, so it is matched by content.

        Of identical publishes any one will do. If the broker changed the properties, every
        candidate counts as returned: that can make a duplicate, never a loss.
        """
        candidates = [
            pending
            for pending in self._pending.values()
            if not pending.returned and pending.route == route and pending.body == body
        ]
        for pending in [each for each in candidates if each.properties == properties][:1] or candidates:
            pending.returned = True

    def _on_closed(self, reason: Closed) -> None:
        unanswered, self._pending = self._pending, {}
        # The broker does not say which publish it objects to, so that is known only of a lone one.
        refused = len(unanswered) == 1 and reason.code in (ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED)
        for pending in unanswered.values():
            if refused:
                pending.answer(PublishRefused(f"The broker refused the message: {reason}."))
            else:
                pending.answer(PublishUnknown(f"Publish outcome unknown: {reason}."))


def _error(pending: _Pending, *, stored: bool) -> PublishError | None:
    if stored and not pending.returned:
        return None
    split = 1 + pending.route[0]
    exchange, key = table.text(pending.route[1:split]), table.text(pending.route[split + 1 :])
    target = f"Exchange {exchange!r} (routing key {key!r})" if exchange else f"Queue {key!r}"
    if not pending.returned:
        return PublishRefused(f"{target} refused the message: it is full or unavailable.")
    if exchange:
        return PublishReturned(f"{target} routed the message to no queue.")
    return PublishReturned(f"{target} does not exist. Start its worker, or declare it first.")
