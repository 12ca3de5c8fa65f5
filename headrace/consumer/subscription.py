"""One queue's consumer, kept in the state that is wanted through every loss of channel or connection."""

import asyncio
from contextlib import suppress

from headrace.amqp.declare import declare
from headrace.amqp.link import Link
from headrace.amqp.receiving import ReceivingChannel
from headrace.config.queue import QueueConfig
from headrace.config.topology import topology
from headrace.consumer.dispatcher import Dispatcher
from headrace.consumer.intake import Intake
from headrace.core.errors import BrokerError, ConfigError
from headrace.core.timing import Backoff
from headrace.telemetry import metrics
from headrace.telemetry.outage import Outage


class Subscription:
    """Use `stop`: cancelling `run` in mid-call would close the channel, with acks still to send."""

    def __init__(
        self,
        queue: str,
        settings: QueueConfig,
        prefetch: int,
        link: Link,
        intake: Intake,
        dispatcher: Dispatcher,
        outage: Outage,
    ) -> None:
        self.prefetch = prefetch
        self.paused = False
        self.channel: ReceivingChannel | None = None
        self._queue = queue
        self._settings = settings
        self._link = link
        self._intake = intake
        self._dispatcher = dispatcher
        self._outage = outage
        self._in_force = 0  # the consumer's prefetch; 0 with no consumer
        self._stopping = False
        self._changed = asyncio.Event()
        metrics.PREFETCH.labels(queue).set_function(lambda: self.prefetch)
        metrics.PAUSED.labels(queue).set_function(lambda: self.paused)

    @property
    def is_consuming(self) -> bool:
        return bool(self._in_force and self._wanted and self.channel and self.channel.is_open)

    @property
    def is_wanted(self) -> bool:
        """Neither paused nor stopping."""
        return bool(self._wanted)

    def set_prefetch(self, prefetch: int) -> None:
        self.prefetch = prefetch
        self._changed.set()

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self._changed.set()

    def stop(self) -> None:
        """Make `run` cancel the consumer and return. The channel stays open for the last acks."""
        self._stopping = True
        self._changed.set()

    async def open(self) -> ReceivingChannel:
        """Declare the topology and open a channel, with one try."""
        await declare(self._link, topology(self._queue, self._settings))
        self._in_force = 0
        self.channel = await self._link.channel(ReceivingChannel)
        self.channel.closed.add_done_callback(lambda _: self._changed.set())
        return self.channel

    async def run(self) -> None:
        backoff = Backoff()
        while not self._stopping:
            try:
                await self._serve(self.channel or await self.open(), backoff)
            except BrokerError as error:
                self._dispatcher.forget()
                self._outage.begin(
                    self, f"{self._queue}: {error}", needs_a_person=isinstance(error, ConfigError)
                )
                lost, self.channel = self.channel, None
                if lost:
                    await lost.close()
                if not self._stopping:
                    await backoff.sleep()

    @property
    def _wanted(self) -> int:
        return 0 if self._stopping or self.paused else self.prefetch

    async def _serve(self, channel: ReceivingChannel, backoff: Backoff) -> None:
        while channel.is_open:
            self._changed.clear()
            if self._stopping and self._settings.single_active_consumer:
                return  # a cancel would activate the next consumer while we still hold messages
            if self._in_force != self._wanted:
                await self._resubscribe(channel)
                continue
            if self._stopping:
                return
            backoff.reset()
            self._outage.end(self)
            if self.paused:
                await self._probe(channel)
            else:
                await self._changed.wait()
        raise channel.closed.result().again()

    async def _resubscribe(self, channel: ReceivingChannel) -> None:
        await channel.cancel()
        self._in_force = 0
        if prefetch := self._wanted:
            priority = self._settings.consumer_priority
            await channel.consume(self._queue, self._intake.receive, prefetch=prefetch, priority=priority)
            self._in_force = prefetch
        else:
            self._dispatcher.give_back()

    async def _probe(self, channel: ReceivingChannel) -> None:
        """While paused we hold nothing, so no consumer timeout can strike. Now and then, try one message."""
        assert self._settings.pause
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.pause.probe_interval):
                await self._changed.wait()
        if self._changed.is_set() or self._dispatcher.running:
            return
        if (delivery := await channel.get(self._queue)) and not self._intake.divert(delivery):
            self._dispatcher.offer(delivery)
