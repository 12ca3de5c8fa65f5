"""A pause that someone has set for a queue's whole fleet."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Protocol

POLL_SECONDS = 2.0
LONGEST_POLL_SECONDS = 6.0


@dataclass(frozen=True)
class Pause:
    """With no `until`, it lasts until someone resumes. With no `since`, its times could not be read."""

    since: datetime | None = None
    until: datetime | None = None

    @property
    def is_over(self) -> bool:
        return self.until is not None and self.until <= datetime.now(UTC)

    def as_json(self) -> dict[str, object]:
        since, until = (when and when.isoformat(timespec="seconds") for when in (self.since, self.until))
        return {"paused": True, "paused_since": since, "paused_until": until}

    def __str__(self) -> str:
        since = f" since {_moment(self.since)}" if self.since else ""
        return f"paused{since}, until {_moment(self.until) if self.until else 'it is resumed'}"


class PauseStore(Protocol):
    """Where one queue's pause is kept. Each method raises a `HeadraceError` if that does not answer."""

    poll_seconds: float
    """How long a worker is to wait between reads."""

    async def read(self) -> Pause | None:
        """The pause that is in force now."""

    async def set(self, seconds: float | None) -> Pause:
        """Begin a pause, or give the one in force a new end."""

    async def clear(self) -> bool:
        """End the pause. False if there was none."""


def _moment(when: datetime) -> str:
    return f"{when.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
