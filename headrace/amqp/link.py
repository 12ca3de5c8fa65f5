"""A connection on demand, to whichever of the broker's nodes answers."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from headrace.amqp.connection import C, Connection
from headrace.amqp.endpoints import Endpoint, Endpoints
from headrace.amqp.errors import Closed
from headrace.config.broker import BrokerConfig
from headrace.core.tasks import abandonable
from headrace.telemetry import metrics

log = logging.getLogger("headrace")

SECRET_POLL_SECONDS = 2.0


class Link:
    """Each call for a channel tries every node once if need be. Callers decide when to try again."""

    def __init__(self, broker: BrokerConfig, purpose: str) -> None:
        self.broker = broker
        self._purpose = purpose
        self._endpoints = Endpoints(broker)
        self._closed = False
        self._connection: Connection | None = None
        self._connecting: asyncio.Task[Connection] | None = None
        self._renewing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        self._closed = False
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def channel(self, kind: type[C]) -> C:
        """A new channel, which the caller closes."""
        if self._closed:
            raise Closed("the connection was closed")
        connection = self._connection
        if connection is None or not connection.is_open:
            if self._connecting is None or self._connecting.done():
                self._connecting = abandonable(self._connect())
            connection = await asyncio.shield(self._connecting)
        return await connection.channel(kind)

    @asynccontextmanager
    async def borrow(self, kind: type[C]) -> AsyncIterator[C]:
        """A new channel for the length of the block."""
        channel = await self.channel(kind)
        try:
            yield channel
        finally:
            await channel.close()

    async def close(self) -> None:
        self._closed = True
        for task in (self._connecting, self._renewing):
            if task:
                task.cancel()
        if self._connection:
            await self._connection.close()

    async def _connect(self) -> Connection:
        connection = await self._endpoints.connect(self._open)
        if self._connection:
            metrics.RECONNECTS.inc()
        self._connection = connection
        return connection

    async def _open(self, endpoint: Endpoint) -> Connection:
        connection = Connection(endpoint, self._purpose)
        await connection.open()
        if self.broker.url_file or self.broker.password_file:
            self._renewing = abandonable(self._renew_secret(connection, endpoint))
        return connection

    async def _renew_secret(self, connection: Connection, endpoint: Endpoint) -> None:
        """The broker ends a connection whose token has expired, unless it was given the next one."""
        sent = endpoint.password
        while not (await asyncio.wait([connection.closed], timeout=SECRET_POLL_SECONDS))[0]:
            if (secret := self._endpoints.secret_for(endpoint)) != sent:
                await connection.update_secret(sent := secret)
                log.info("Sent the changed password or token on the %s connection", self._purpose)
