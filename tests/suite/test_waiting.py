"""What a wait says when it runs out."""

import threading

import pytest

from tests.support.waiting import async_until, until


def complaint(condition):
    with pytest.raises(AssertionError) as raised:
        until(condition, timeout=0)
    return str(raised.value)


def test_a_wait_shows_its_source_its_place_and_the_values_that_it_compares():
    seen, wanted = ["a", "b"], 3
    said = complaint(lambda wanted=wanted: seen and len(seen) == wanted)
    assert "test_waiting.py:18" in said and ": seen and len(seen) == wanted" in said
    assert all(f"where {part}" in said for part in ("seen = ['a', 'b']", "len(seen) = 2", "wanted = 3"))


def test_of_several_lambdas_on_a_line_the_right_one_is_shown():
    first, second = lambda: max([1], key=lambda x: x) > 5, lambda: 2 > 7
    assert "> 5" in complaint(first) and "> 7" not in complaint(first)
    assert "> 7" in complaint(second) and "> 5" not in complaint(second)


async def test_an_async_condition_shows_what_it_awaited():
    async def depth():
        return 4

    async def is_empty():
        return await depth() == 0

    with pytest.raises(AssertionError, match=r"(?s)async def is_empty.*where await depth\(\) = 4"):
        await async_until(is_empty, timeout=0)


def test_a_condition_that_cannot_be_taken_apart_is_still_named():
    calls = 0

    def counts():
        nonlocal calls
        calls += 1
        return []

    assert "def counts" in complaint(counts) and "Its last value was []" in complaint(counts)
    assert "Event.is_set" in complaint(threading.Event().is_set)
