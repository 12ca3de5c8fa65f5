"""Asking the broker what exists and what we may do, with calls that change nothing.

The broker checks a permission before anything else. So a call that must fail, or that has nothing to do,
shows whether it is granted, also where permissions come from LDAP or a token.
"""

from collections.abc import Awaitable, Callable, Iterable

from headrace.amqp.channel import Channel
from headrace.amqp.errors import ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED, Closed
from headrace.amqp.link import Link
from headrace.config.fields import LONGEST_EXCHANGE
from headrace.config.permissions import DEFAULT_EXCHANGE, Need

_UNUSED_KEY = "headrace.permission-check"


class Probe(Channel):
    """Each call either changes nothing, or is refused and closes the channel."""

    async def unbind_nothing(self, written: str, read: str) -> None:
        await self._call(lambda: self._inner.exchange_unbind(written, read, _UNUSED_KEY))

    async def declare_invalid(self, name: str) -> None:
        await self._call(
            lambda: self._inner.queue_declare(name, durable=True, arguments={"x-message-ttl": -1})
        )

    async def consume_invalid(self, name: str) -> None:
        async def ignore(_message: object) -> None:
            pass

        await self._call(lambda: self._inner.basic_consume(name, ignore, arguments={"x-priority": "invalid"}))


async def lacking(link: Link, needs: Iterable[Need]) -> list[Need]:
    """Those that the user is refused. Of several on one name, only the first is asked about."""
    distinct: dict[tuple[str, str], Need] = {}
    for need in needs:
        if len(need.name) <= LONGEST_EXCHANGE:  # an unbind could not name it
            distinct.setdefault(need[:2], need)
    readable = next((name for access, name in distinct if access == "read"), DEFAULT_EXCHANGE)
    return [need for need in distinct.values() if not await _is_granted(link, need, readable)]


async def can_find(link: Link, queue: str) -> bool:
    """Whether a queue exists, for a user who may read it but is refused a passive declare."""
    refusal = await _refusal(link, Probe.consume_invalid, queue)
    return refusal is None or refusal.code != NOT_FOUND


async def _is_granted(link: Link, need: Need, readable: str) -> bool:
    """An unbind checks a write and then a read. Where both are granted, the broker logs no error."""
    if need.access == "configure":
        refusal = await _refusal(link, Probe.declare_invalid, need.name)
    elif need.access == "write":
        return "write access" not in str(await _refusal(link, Probe.unbind_nothing, need.name, readable))
    else:
        refusal = await _refusal(link, Probe.unbind_nothing, DEFAULT_EXCHANGE, need.name)
        if refusal:
            refusal = await _refusal(link, Probe.consume_invalid, need.name)
    return refusal is None or refusal.code != ACCESS_REFUSED


async def _refusal(link: Link, call: Callable[..., Awaitable[None]], *names: str) -> Closed | None:
    async with link.borrow(Probe) as probe:
        try:
            await call(probe, *names)
        except Closed as error:
            if error.code not in (ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED):
                raise
            return error
    return None
