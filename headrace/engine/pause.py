"""Stopping while most calls fail, so that an outage does not empty the queue into the dead letters."""

import logging
from collections import deque
from collections.abc import Callable

from headrace.config.queue import PauseConfig
from headrace.core.message import Message
from headrace.core.outcomes import Ack, Attempt, DeadLetter, Delay, GiveBack, Outcome

log = logging.getLogger("headrace")


def pause_on_failures(
    queue: str, settings: PauseConfig, set_paused: Callable[[bool], None], attempt: Attempt
) -> Attempt:
    """While paused, a failure uses no attempt. Rejected and invalid messages are not counted."""
    failed: deque[bool] = deque(maxlen=settings.calls)
    paused = False
    pauses = 0  # tells a probe from a call that began before this one

    async def run(message: Message) -> Outcome:
        nonlocal paused, pauses
        pauses_before = pauses
        outcome = await attempt(message)
        if isinstance(outcome, Ack):
            failed.append(False)
            if paused and pauses_before == pauses:
                paused = False
                failed.clear()
                log.info("%s: a probe succeeded; resuming", queue)
                set_paused(False)
        elif isinstance(outcome, Delay | DeadLetter) and outcome.failure and not outcome.failure.is_permanent:
            failed.append(True)
            if not paused and sum(failed) > settings.failure_share * settings.calls:
                paused, pauses = True, pauses + 1
                log.warning(
                    "%s: pausing: %d recent calls failed: %s", queue, sum(failed), outcome.failure.error
                )
                set_paused(True)
            if paused:
                return GiveBack(keep_place=False)  # so that one bad message cannot fail every probe
        return outcome

    return run
