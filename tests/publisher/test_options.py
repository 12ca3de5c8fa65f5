import asyncio
import time
from datetime import timedelta

import pytest
from prometheus_client import REGISTRY

from headrace import Config, Publisher, SyncPublisher
from headrace.publisher import PublishRefused, PublishReturned, PublishUnknown, RequestTimeout, confirm
from headrace.publisher.recording import recording
from tests.support.proxy import Proxy
from tests.support.running import other_client, ready, take
from tests.support.waiting import async_until


async def test_another_client_reads_each_property_also_through_an_exchange(vhost):
    async with Publisher(vhost.config()) as publisher, other_client(vhost) as channel:
        await publisher.declare("q")
        await (await channel.get_queue("q")).bind(await channel.declare_exchange("shop", "topic"), "order.*")
        options = {"priority": 9, "type": "t", "content_type": "text/csv", "correlation_id": "c"}
        id = await publisher.publish_to("shop", "order.placed", "a,b", expires="1h", **options)
        with pytest.raises(PublishReturned, match="Exchange 'shop'"):
            await publisher.publish_to("shop", "unbound", b"")
    (message,) = await take(vhost, "q", 1)
    assert {name: getattr(message, name) for name in options} == options
    assert (message.message_id, message.routing_key, message.expiration) == (id, "order.placed", 3600)
    assert abs(message.headers["x-headrace-expires-at"] / 1000 - time.time() - 3600) < 120


async def test_a_missing_exchange_is_refused_and_costs_other_messages_nothing(vhost):
    async with Publisher(vhost.config()) as publisher:
        await publisher.declare("q")
        work = [
            publisher.publish("q", number) if number % 20 else publisher.publish_to("missing", "k", number)
            for number in range(100)
        ]
        results = await asyncio.gather(*work, return_exceptions=True)
    assert [type(result) for result in results] == ([PublishRefused] + [str] * 19) * 5
    assert "no exchange 'missing'" in str(results[0]) and await ready(vhost, "q") == 95


@pytest.mark.slow
async def test_every_way_to_send_ends_at_its_timeout_when_the_broker_stalls(vhost):
    with Proxy(vhost.url) as proxy:
        async with Publisher(vhost.config(broker={"url": proxy.url}), timeout=1) as publisher:
            proxy.stall()
            results = await asyncio.gather(
                publisher.publish_to("amq.topic", "k", b""),
                publisher.publish("q", b"", delay=1),
                publisher.request("q", b"", timeout=0.5),
                return_exceptions=True,
            )
            proxy.cut()
    assert [type(result) for result in results] == [PublishUnknown, PublishUnknown, RequestTimeout]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"priority": 256}, "priority is a whole number"),
        ({"priority": "9"}, "priority is a whole number"),
        ({"delay": "31d"}, "at most 30 days"),
        ({"delay": -1}, "delay: .* is not a duration"),
        ({"delay": float("nan")}, "delay: .* is not a duration"),
        ({"delay": "10"}, "needs a unit"),
        ({"expires": 0}, "expires"),
        ({"delay": "1h", "expires": "1m"}, "more than the delay"),
        ({"type": "x" * 256}, "AMQP allows 255"),
        ({"dealy": 1}, "Did you mean 'delay'"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_sent(options, complaint):
    with recording() as sent, pytest.raises((ValueError, TypeError), match=complaint):
        SyncPublisher(Config()).publish("q", b"", **options)
    assert sent == []


async def test_both_publishers_can_be_recorded_with_no_broker():
    config = Config(broker={"url": "amqp://127.0.0.1:1/"})
    inherited = {"x-headrace-expires-at": 1, "x-headrace-delay-to": "queue.old", "mine": 1}
    with recording(answer=lambda outgoing: outgoing.message.json() + 1) as sent:
        async with Publisher(config) as publisher:
            await publisher.publish("a", 1, delay=timedelta(minutes=1), headers=inherited)
        assert SyncPublisher(config).request("b", 2) == 3
    assert [(each.queue, each.message.json(), each.delay) for each in sent] == [("a", 1, 60), ("b", 2, 0)]
    assert set(sent[0].message.headers) == {"mine", "x-headrace-enqueued-at"}


async def test_only_a_failure_that_nobody_awaits_is_logged(vhost, caplog):
    async with Publisher(vhost.config()) as publisher:
        with pytest.raises(PublishReturned):
            await publisher.publish("missing", b"", id="awaited")
        await publisher.send("missing", b"", id="dropped")
        await async_until(lambda: caplog.messages)
        held = await publisher.send("missing", b"", id="held")
    with SyncPublisher(vhost.config()) as publisher:
        assert isinstance(publisher.send("missing", b"", id="asked").exception(), PublishReturned)
        kept = publisher.send("missing", b"", id="kept")
    assert held.done() and kept.done()
    del held, kept
    assert [message.split("'")[1] for message in caplog.messages] == ["dropped", "held", "kept"]
    assert all("Queue 'missing' does not exist" in message for message in caplog.messages)


async def test_ever_new_queue_names_do_not_grow_the_metrics(vhost, monkeypatch):
    monkeypatch.setattr(confirm, "_counters", {})
    monkeypatch.setattr(confirm, "MOST_SERIES", 3)
    async with Publisher(vhost.config()) as publisher:
        sent = [await publisher.send(f"once-{number}", b"") for number in range(50)]
        await asyncio.gather(*sent, return_exceptions=True)
    counts = [REGISTRY.get_sample_value("headrace_published_total", {"queue": f"once-{n}"}) for n in range(4)]
    assert counts == [1, 1, 1, None] and len(confirm._counters) == 4
    assert REGISTRY.get_sample_value("headrace_published_total", {"queue": "(other)"}) == 47
