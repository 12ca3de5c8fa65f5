import asyncio

from headrace import Message, Publisher, Retry, Worker
from tests.support.running import running, take


async def test_no_attempt_starts_after_the_deadline_wherever_the_message_waited(vhost):
    worker, started, published = Worker(), [], asyncio.Event()
    queue = {"concurrency": 1, "prefetch": 10, "retry_delays": ["1s"], "dead_letter": "copy"}
    config = vhost.config(queues={"q": queue})

    @worker.handler("q")
    async def handle(body: str, message: Message):
        started.append((body, message.attempt))
        if body == "slow":
            await published.wait()
            await asyncio.sleep(0.6)
        elif message.attempt == 1:
            raise Retry

    async with running(worker, config), Publisher(config) as publisher:
        await publisher.publish("q", "retried", expires=0.8)
        await publisher.publish("q", "slow")
        await publisher.publish("q", "buffered", expires=0.5)
        await publisher.publish("q", "delayed", delay=0.01, expires=0.2)
        published.set()
        dead = await take(vhost, "q.dead", 3)
    assert set(started) <= {("retried", 1), ("slow", 1)}
    reasons = {each.headers.get("x-headrace-reason") or each.headers["x-death"][0]["reason"] for each in dead}
    assert reasons == {"expired"}
