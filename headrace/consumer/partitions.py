"""A queue with partitions as the source of one scheduler. Each worker consumes its share of them."""

import asyncio
import logging
from functools import partial

from headrace.amqp.declare import declare
from headrace.amqp.errors import Closed
from headrace.amqp.receiving import RawMessage, ReceivingChannel
from headrace.config import Config
from headrace.config.topology import Topology, topology, work_queues
from headrace.consumer.access import check_access
from headrace.consumer.losses import Losses, returns_of
from headrace.consumer.members import Members
from headrace.consumer.settlement import QueueDelivery, Settlement
from headrace.consumer.source import BrokerSource, Links, close_after_acks
from headrace.core.errors import BrokerError, ConfigError
from headrace.core.partitions import share_of
from headrace.core.tasks import Background
from headrace.core.timing import Backoff
from headrace.engine.partition_scheduler import PartitionScheduler
from headrace.prefetch_calc.formula import Prefetch
from headrace.telemetry import metrics
from headrace.telemetry.outage import Outage

log = logging.getLogger("headrace")

_POLL_SECONDS = 0.02
_HANDOVER_SECONDS = 30.0
_SUSPECT_AFTER_RETURNS = 4  # a handover is a return too, and workers that start together make several


class _Partition:
    """One partition's name, whether this worker should consume it, and the channel on which it does."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_wanted = self.is_failing = False
        self.changed = asyncio.Event()
        self.channel: ReceivingChannel | None = None  # None from the moment that it is being handed over
        self.has_subscribed = False


class _PartitionDelivery(QueueDelivery):
    """It counts as taken back as soon as its partition is being handed over, so that it does not start."""

    def __init__(self, raw: RawMessage, settlement: Settlement, of: _Partition, losses: Losses) -> None:
        super().__init__(raw, settlement)
        self.partition = of.name
        # Suspects run one at a time. A worker that has just lost its own connection knows a likelier cause.
        self.may_have_crashed = returns_of(raw) >= _SUSPECT_AFTER_RETURNS and not losses.are_recent
        self._of = of

    @property
    def is_held(self) -> bool:
        return self.raw.channel is self._of.channel and self.raw.channel.is_open


class PartitionedSource(BrokerSource):
    """Each partition is a queue with a single active consumer, consumed on a channel of its own.

    To hand one over, a worker finishes the message that is running and then closes the channel, which
    returns the rest in order. It never cancels: that would let the next worker start while it still runs.
    """

    def __init__(
        self,
        queue: str,
        config: Config,
        computed: Prefetch,
        links: Links,
        scheduler: PartitionScheduler,
        outage: Outage,
    ) -> None:
        super().__init__(queue, config, links, scheduler, outage)
        self._busy_partitions = scheduler.busy_partitions
        self._outage = outage
        self._partitions = [_Partition(name) for name in work_queues(queue, self._settings)]
        self._prefetch = computed.prefetch // len(self._partitions)
        self._members = Members(queue, links.consuming, links.copying, self._share_out)
        self._is_stopping = self._is_closing = self._has_lost_acks = False
        scheduler.on_pause = self._share_out
        metrics.PREFETCH.labels(queue).set_function(lambda: computed.prefetch)
        metrics.PARTITIONS.labels(queue).set_function(lambda: sum(bool(p.channel) for p in self._partitions))

    @property
    def is_consuming(self) -> bool:
        """A spare worker, to which no partition falls, counts as consuming."""
        is_active = self._members.is_known and not self._is_stopping and not self._scheduler.is_paused
        return is_active and not any(each.is_failing for each in self._partitions)

    async def _declare_and_check(self) -> None:
        await declare(self._link, topology(self._queue, self._settings))
        await check_access(self._queue, self._config, self._link)

    def start(self, background: Background) -> None:
        self._watch_the_broker(background)
        background.start(f"{self._queue}: sharing out the partitions", self._members.run)
        self._consumers = [
            background.start(f"{each.name}: consuming", partial(self._keep, each))
            for each in self._partitions
        ]

    async def stop(self) -> None:
        self._lost_before_stop = self._settlement.lost_acks
        self._is_stopping = True
        self._members.leave()
        self._share_out()

    async def close(self, within: float) -> bool:
        self._is_closing = True
        for partition, consumer in zip(self._partitions, self._consumers, strict=True):
            if not partition.has_subscribed:
                consumer.cancel()
        _, unfinished = await asyncio.wait(self._consumers, timeout=within)
        return (
            not (unfinished or self._has_lost_acks) and self._settlement.lost_acks == self._lost_before_stop
        )

    def _share_out(self) -> None:
        members, share = self._members, set[int]()
        if members.is_known and not self._is_stopping and not self._scheduler.is_paused:
            share = share_of(members.id, [members.id, *members.others], len(self._partitions))
        before = {number for number, each in enumerate(self._partitions) if each.is_wanted}
        for number in share ^ before:
            partition = self._partitions[number]
            partition.is_wanted, partition.channel = number in share, None
            partition.changed.set()
        self._scheduler.forget_lost()
        if share != before and share:
            workers, numbers = 1 + len(members.others), ", ".join(map(str, sorted(share)))
            log.info("%s: of %d workers, this one takes the partitions %s", self._queue, workers, numbers)

    async def _keep(self, partition: _Partition) -> None:
        """Consume the partition whenever it is wanted, through any outage, until the worker stops."""
        backoff = Backoff()
        while not self._is_stopping:
            partition.changed.clear()
            if not partition.is_wanted:
                self._set_failure(partition, None)
                await partition.changed.wait()
                continue
            try:
                await self._consume(partition, backoff)
            except BrokerError as error:
                self._losses.note()
                self._set_failure(partition, error)
                await backoff.sleep()

    async def _consume(self, partition: _Partition, backoff: Backoff) -> None:
        if partition.is_failing:  # it may have been deleted
            arguments = dict(topology(self._queue, self._settings).queues)[partition.name]
            await declare(self._link, Topology(queues=((partition.name, arguments),)))
        async with self._link.borrow(ReceivingChannel) as channel:
            if partition.changed.is_set():
                return
            channel.closed.add_done_callback(lambda _: partition.changed.set())
            partition.channel, partition.has_subscribed = channel, True
            try:
                await channel.consume(
                    partition.name,
                    partial(self._receive, partition),
                    prefetch=self._prefetch,
                    priority=self._settings.consumer_priority,
                    timeout=self._link.broker.consumer_timeout,
                )
                backoff.reset()
                self._set_failure(partition, None)
                while partition.channel and channel.is_open:
                    partition.changed.clear()
                    await partition.changed.wait()
                await self._hand_over(partition, channel)
            finally:
                partition.channel, partition.has_subscribed = None, False
                self._scheduler.forget_lost()

    async def _hand_over(self, partition: _Partition, channel: ReceivingChannel) -> None:
        while channel.is_open and partition.name in self._busy_partitions() and not self._is_closing:
            await asyncio.sleep(_POLL_SECONDS)
        lost: Closed | None = None if channel.is_open else channel.closed.result().again()
        if not await close_after_acks(channel, partition.name, _HANDOVER_SECONDS):
            self._has_lost_acks |= self._is_stopping
        if lost and not self._is_stopping:
            raise lost

    def _receive(self, partition: _Partition, raw: RawMessage) -> None:
        if raw.channel is partition.channel:  # or else the close gives it back
            self._intake.receive(raw, partial(_PartitionDelivery, of=partition, losses=self._losses))

    def _set_failure(self, partition: _Partition, error: BrokerError | None) -> None:
        partition.is_failing = error is not None
        if error:
            needs_a_person = isinstance(error, ConfigError)
            self._outage.begin(partition, f"{self._queue}: {error}", needs_a_person=needs_a_person)
        else:
            self._outage.end(partition)
