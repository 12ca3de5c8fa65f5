"""Tasks that may outlive the code that waits for them."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def abandonable(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start `work`. If nobody is left to take its error, asyncio does not log that as never retrieved."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
