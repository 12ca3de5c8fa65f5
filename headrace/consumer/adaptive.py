"""A prefetch that follows the sizes of the last hour's messages."""

import asyncio
import logging
import time
from collections import deque

from headrace.consumer.intake import Intake
from headrace.consumer.subscription import Subscription
from headrace.core.units import format_size
from headrace.prefetch_calc.formula import Prefetch, adapt

log = logging.getLogger("headrace")

WINDOW_SECONDS = 3600
_WORTH_A_CHANGE = 0.2


def next_prefetch(current: int, computed: Prefetch, mean_size: float) -> int:
    """A change means subscribing again, which requeues a few messages, so a small one is not made."""
    wanted = adapt(computed.prefetch, computed.memory_budget, mean_size)
    return wanted if abs(wanted - current) >= _WORTH_A_CHANGE * current else current


async def adapt_prefetch(
    queue: str, computed: Prefetch, interval: float, intake: Intake, subscription: Subscription
) -> None:
    totals = deque([(time.monotonic(), intake.messages, intake.bytes)])
    while True:
        await asyncio.sleep(interval)
        now = time.monotonic()
        while len(totals) > 1 and totals[1][0] <= now - WINDOW_SECONDS:
            totals.popleft()
        _, messages, size = totals[0]
        totals.append((now, intake.messages, intake.bytes))
        if intake.messages == messages:
            continue
        mean = (intake.bytes - size) / (intake.messages - messages)
        prefetch = next_prefetch(subscription.prefetch, computed, mean)
        if prefetch != subscription.prefetch:
            log.info("%s: prefetch is now %d, as messages average %s", queue, prefetch, format_size(mean))
            subscription.set_prefetch(prefetch)
