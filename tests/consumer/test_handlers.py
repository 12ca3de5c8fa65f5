"""Handlers through `headrace.testing`, which runs the worker's own code with no broker."""

import asyncio
import contextlib
import functools
import os
import threading
from dataclasses import dataclass
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from headrace import Config, ConfigError, Message, Reject, Retry, Worker
from headrace.core.outcomes import Failure, decide
from headrace.testing import Result, deliver, deliver_async


class Order(BaseModel):
    id: int


@dataclass
class Point:
    x: int


def run(function, body=b"{}", permanent=(), settings=None, **options):
    worker = Worker()
    worker.handler("q", permanent=permanent)(function)
    return deliver(worker, "q", body, config=Config(queues={"q": settings or {}}), **options)


def raising(error):
    async def handle():
        raise error

    return handle


def test_the_body_follows_the_annotation():
    def takes(annotation):
        def handle(body):
            return body

        handle.__annotations__["body"] = annotation
        return handle

    assert run(takes(Order), b'\xef\xbb\xbf{"id": 1}').value == Order(id=1)
    assert run(takes(list[Point]), [{"x": 2}]).value == [Point(2)]
    assert run(takes(bytes), b"\xff").value == b"\xff"
    assert run(takes(str), "é").value == "é"
    assert run(takes(str), b"\xff").reason == "invalid"
    assert run(lambda body: body, {"a": [1]}).value == {"a": [1]}


def test_parameters_come_in_any_order_and_may_be_left_out():
    async def reversed_order(envelope: Message, *, order: Order, client=None):
        return envelope.id, order.id, client

    class Callable:
        async def __call__(self, order: Order):
            return order.id

    assert run(reversed_order, {"id": 1}, id="m").value == ("m", 1, None)
    assert run(functools.partial(reversed_order, client="c"), {"id": 1}, id="m").value == ("m", 1, "c")
    assert run(Callable(), {"id": 2}).value == 2
    assert run(lambda message: message.json(), [3]).value == [3]
    assert run(lambda: 4, b"not json").value == 4


@pytest.mark.parametrize(
    ("error", "attempt", "expected"),
    [
        (Reject("no"), 1, Result("dead_letter", None, "rejected", "no")),
        (KeyError("k"), 1, Result("dead_letter", None, "rejected", "KeyError: 'k'")),
        (OSError("down"), 1, Result("retry", None, "error", "OSError: down", 10)),
        (OSError("down"), 3, Result("retry", None, "error", "OSError: down", 300)),
        (OSError("down"), 4, Result("dead_letter", None, "error", "OSError: down")),
        (Retry("429", after="11"), 1, Result("retry", None, "retry", "429", 60)),
        (Retry("429", after=timedelta(hours=1)), 1, Result("retry", None, "retry", "429", 3600)),
        (Retry("429", after=1), 4, Result("dead_letter", None, "retry", "429")),
        (Retry("429", after="1.5"), 1, Result("retry", None, "retry", "429", 10)),
        (Retry("429", after="Wed, 21 Oct 2015 07:28:00 GMT"), 2, Result("retry", None, "retry", "429", 10)),
        (Retry("429", after="soon"), 2, Result("retry", None, "retry", "429", 60)),
        (ExceptionGroup("tasks", [Reject("no")]), 1, Result("dead_letter", None, "rejected", "no")),
        (
            OSError("http://h:80/?to=a@b"),
            1,
            Result("retry", None, "error", "OSError: http://h:80/?to=a@b", 10),
        ),
        (SystemExit(3), 1, Result("retry", None, "error", "SystemExit: 3", 10)),
        (asyncio.CancelledError(), 1, Result("retry", None, "error", "CancelledError", 10)),
        (TimeoutError(), 1, Result("retry", None, "error", "TimeoutError", 10)),
        (OSError("db://u:s3cret@h"), 1, Result("retry", None, "error", "OSError: db://u:***@h", 10)),
    ],
)
def test_an_exception_decides_the_outcome(error, attempt, expected):
    assert run(raising(error), permanent=LookupError, attempt=attempt) == expected


def test_only_the_body_itself_can_be_invalid():
    def parses_a_reply(order: Order):
        Order.model_validate({})

    invalid = run(parses_a_reply, {"id": "personal data"})
    assert (invalid.outcome, invalid.reason) == ("dead_letter", "invalid")
    assert invalid.error.startswith("id: ") and "personal" not in invalid.error
    assert run(parses_a_reply, {"id": 1}).outcome == "retry"
    assert run(lambda message: message.json(), b"{").reason == "invalid"


@given(st.lists(st.floats(0.001, 1e6), min_size=1), st.none() | st.floats(0, 1e7), st.floats(0, 1))
def test_jitter_takes_at_most_a_tenth_and_never_undercuts_a_requested_wait(delays, after, chance):
    outcome = decide(Failure("retry", "", after=after), 1, delays, chance)
    assert outcome.delay in delays
    assert max(0.899 * outcome.delay, after or 0) <= outcome.wait <= max(outcome.delay, after or 0)


def test_a_cancelled_handler_has_failed_whoever_cancelled_it_and_even_if_it_returns():
    async def swallows_it():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(600)

    async def cancels_itself():
        asyncio.current_task().cancel()
        await asyncio.sleep(600)

    assert run(swallows_it, settings={"timeout": "10ms"}).reason == "timeout"
    assert run(cancels_itself).outcome == "retry"


def test_a_plain_wrapper_around_an_async_handler_is_never_taken_for_success():
    async def inner():
        pass

    assert "returned a coroutine" in run(lambda: inner()).error


def test_a_plain_handler_runs_in_a_thread_and_can_time_out():
    assert run(lambda: threading.get_ident()).value != threading.get_ident()
    release = threading.Event()
    assert run(lambda: release.wait(), settings={"timeout": "50ms"}).reason == "timeout"
    release.set()


def test_a_cpu_handler_runs_in_another_process():
    assert run(os.getpid, settings={"workload": "cpu"}).value not in (None, os.getpid())
    with pytest.raises(ConfigError, match="top level of a module"):
        run(lambda: None, settings={"workload": "cpu"})


async def test_the_lifespan_surrounds_the_handler():
    events = []

    async def lifespan():
        events.append("open")
        yield
        events.append("close")

    worker = Worker(lifespan=lifespan)
    worker.handler("q")(lambda: events.append("handle"))
    await deliver_async(worker, "q", b"", config=Config())
    assert events == ["open", "handle", "close"]


def test_a_handler_that_cannot_work_is_refused_when_it_is_registered():
    def generator():
        yield

    worker = Worker()
    worker.handler("taken")(lambda: None)
    for queue, function, says in [
        ("q", lambda a, b: None, "several body parameters"),
        ("q", generator, "is a generator"),
        ("taken", lambda: None, "already has the handler"),
        ("amq.q", lambda: None, "reserves the prefix"),
        (generator, None, "needs its queue's name"),
    ]:
        with pytest.raises(ConfigError, match=says):
            worker.handler(queue)(function)
