"""A connection on demand, to whichever of the broker's nodes answers."""

import asyncio
import random
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from yarl import URL

from headrace.amqp.connection import C, Connection
from headrace.amqp.errors import ACCESS_REFUSED, NOT_ALLOWED, Closed
from headrace.config.broker import BrokerConfig
from headrace.core.errors import BrokerError, ConfigError
from headrace.core.tasks import abandonable
from headrace.telemetry import metrics


class LoginRefused(BrokerError, ConfigError):
    """The user, password, virtual host or certificate is wrong."""


class Link:
    """Each call for a channel tries every node once if need be. Callers decide when to try again."""

    def __init__(self, broker: BrokerConfig, purpose: str) -> None:
        self._broker = broker
        self._purpose = purpose
        self._nodes = node_urls(broker)
        random.shuffle(self._nodes)  # spreads a fleet over the cluster
        self._closed = False
        self._connection: Connection | None = None
        self._connecting: asyncio.Task[Connection] | None = None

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
        if self._connecting:
            self._connecting.cancel()
        if self._connection:
            await self._connection.close()

    async def _connect(self) -> Connection:
        failures = []
        for _ in self._nodes:
            url = self._nodes.pop(0)
            self._nodes.append(url)  # the node that is lost next is tried last
            connection = Connection(
                url, tls_context(self._broker) if url.scheme == "amqps" else None, self._purpose
            )
            try:
                await connection.open(self._broker.connect_timeout)
            except Closed as error:
                self._raise_if_refused(url, error)
                failures.append(f"{connection.address} ({error})")
                continue
            if self._connection:
                metrics.RECONNECTS.inc()
            self._connection = connection
            return connection
        raise BrokerError(
            f"Cannot reach the broker at {', '.join(failures)}. Check broker.url (HEADRACE_BROKER__URL); "
            "`headrace broker` starts a local one."
        )

    def _raise_if_refused(self, url: URL, error: Closed) -> None:
        where = f"The broker at {url.host}:{url.port} refused"
        if error.code == ACCESS_REFUSED:
            raise LoginRefused(
                f"{where} the login of {url.user!r}. Check the user and password in broker.url."
            )
        if error.code == NOT_ALLOWED:
            raise LoginRefused(f"{where} virtual host {self._broker.vhost!r}: {error}. Check broker.url.")


def node_urls(broker: BrokerConfig) -> list[URL]:
    """Each node's URL, complete with port, login and heartbeat."""
    urls = []
    for node in broker.nodes:
        url = URL(node)
        password = broker.password.get_secret_value() if broker.password else url.password
        url = url.with_user(broker.username or url.user or "guest").with_password(password or "guest")
        url = url.with_port(url.port or (5671 if url.scheme == "amqps" else 5672))
        urls.append(url.update_query(heartbeat=int(broker.heartbeat)))
    return urls


def tls_context(broker: BrokerConfig) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=broker.ca_file)
        if broker.cert_file:
            context.load_cert_chain(broker.cert_file, broker.key_file, password="")
    except OSError as error:
        raise LoginRefused(
            f"broker.ca_file, cert_file or key_file is not an unencrypted PEM file of its kind: {error}."
        ) from None
    return context
