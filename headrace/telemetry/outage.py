"""One log line when an outage starts and one when it ends, however many parts it hits."""

import logging
import time
from collections.abc import Hashable

log = logging.getLogger("headrace")


class Outage:
    def __init__(self) -> None:
        self._parts: set[Hashable] = set()
        self._since = 0.0
        self._told: set[str] = set()

    @property
    def is_on(self) -> bool:
        return bool(self._parts)

    def begin(self, part: Hashable, reason: str, *, needs_a_person: bool = False) -> None:
        """`part` is not working. A reason that retrying will not cure gets its own line, once."""
        if not self._parts:
            self._since = time.monotonic()
            self._told = {reason}
            log.warning("Outage: %s. Trying until it ends", reason.rstrip("."))
        elif needs_a_person and reason not in self._told:
            self._told.add(reason)
            log.error("%s", reason)
        self._parts.add(part)

    def end(self, part: Hashable) -> None:
        if part in self._parts:
            self._parts.remove(part)
            if not self._parts:
                log.info("Outage over after %.1f s", time.monotonic() - self._since)
