"""What is wrong with a queue and why, in words, from the figures that the commands print."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from headrace.capacity.rule import Answer
from headrace.config.queue import QueueConfig
from headrace.console.history import History
from headrace.core.units import format_duration
from headrace.operations.status import Status
from headrace.telemetry.reports import FRESH_SECONDS, Report

Level = Literal["bad", "warn", "note"]
_LEVELS: tuple[Level, ...] = ("bad", "warn", "note")
_FULL = 0.9
_MANY_DEATHS = 10  # in a minute
_LARGE_SHARE = 0.05


@dataclass(frozen=True)
class Condition:
    """`bad` needs someone now, `warn` is worth a look, and `note` is neither."""

    kind: str
    level: Level
    title: str
    detail: str


def conditions(
    settings: QueueConfig, status: Status, reports: Sequence[Report], history: History, answer: Answer | None
) -> list[Condition]:
    """Those of a queue that workers should serve, the worst first."""
    if status.exists is False:
        advice = "The broker has no such queue. Start a worker, or run `headrace declare`."
        return [Condition("missing", "bad", "Missing", advice)]
    found = [*_of_workers(settings, status, reports, history), *_of_deaths(settings, status, history)]
    if status.waiting is None:
        found.append(Condition("unknown", "bad", "Unknown", "The broker gives no count for this queue."))
    if not any(each.kind in ("paused", "unserved", "failing") for each in found):
        found += _of_lateness(settings, reports, history, answer)
    return sorted(found, key=lambda each: _LEVELS.index(each.level))


def of_store(status: Status) -> list[Condition]:
    """Those of a queue where the bus keeps events that it could not pass on."""
    if not status.waiting:
        return []
    if status.queue.endswith(".unmatched"):
        detail = f"No rule matched {_many(status.waiting, 'event')}. Add one, and run `headrace bus redrive`."
        return [Condition("parked", "warn", "Unmatched", detail)]
    detail = f"The bus holds {_many(status.waiting, 'event')} for a target that is full or missing."
    return [Condition("parked", "warn", "Held", detail)]


def _of_workers(
    settings: QueueConfig, status: Status, reports: Sequence[Report], history: History
) -> Iterator[Condition]:
    now = history.points[-1]
    stalls = [each.stall for each in reports if each.stall]
    if stalls:
        yield Condition(
            "stalled", "bad", "Stalled", f"{_share(len(stalls), reports)}: {_sentence(stalls[0])}"
        )
    if status.pause:
        detail = f"Someone paused it. Its backlog is {now.backlog or 0:,}."
        yield Condition("paused", "warn", "Paused", detail)
    elif pausing := [each for each in reports if each.paused and settings.pause]:
        detail = f"{_share(len(pausing), reports)} stopped because most calls fail. A success resumes it."
        yield Condition("failing", "bad", "Failing", detail)
    elif now.backlog and now.pods == 0:
        seconds = history.seconds_that(lambda point: point.backlog and point.pods == 0)
        is_waking = not settings.scaling.min_replicas and seconds <= settings.scaling.max_wait
        detail = f"Its backlog is {now.backlog:,}, and no worker is connected."
        yield Condition("unserved", "warn" if is_waking else "bad", "No workers", detail)
    elif now.pods == 0 and settings.scaling.min_replicas:
        yield Condition("unserved", "warn", "No workers", "Nothing waits yet, but no worker is connected.")
    elif history.seconds_that(lambda point: point.pods and point.handled is None) > FRESH_SECONDS:
        detail = "No report comes from its consumers, so it is not known whether it is late or stalled."
        yield Condition("unheard", "warn", "No reports", detail)


def _of_lateness(
    settings: QueueConfig, reports: Sequence[Report], history: History, answer: Answer | None
) -> Iterator[Condition]:
    now, limit = history.points[-1], settings.scaling.max_wait
    standstill = history.seconds_that(lambda point: point.backlog and point.handled == 0 and not point.wait)
    if (wait := max(history.latest_wait() or 0, standstill)) > limit:
        running, slots = sum(each.running for each in reports), sum(each.slots for each in reports)
        why = ""
        if (now.pods or 0) >= settings.scaling.max_replicas:
            why = f" The fleet is at max_replicas ({settings.scaling.max_replicas:,})."
        elif slots and running >= _FULL * slots:
            why = f" Slots in use: {running:,} of {slots:,}."
        waits = f"Messages wait {_rounded(wait)}, and max_wait is {format_duration(limit)}."
        yield Condition("late", "bad", "Late", waits + why)
    if answer and answer.saturated:
        yield Condition("saturated", "warn", "Saturated", answer.reason)


def _of_deaths(settings: QueueConfig, status: Status, history: History) -> Iterator[Condition]:
    noun = "failed job" if settings.source == "postgres" else "dead letter"
    if status.suspect:
        detail = f"{_many(status.suspect, 'message')} may have killed a worker. Each will be run alone."
        yield Condition("suspect", "warn", "Suspects", detail)
    if died := history.died_lately():
        detail = f"{_many(died, f'new {noun}')} in the last minute, and {status.dead or 0:,} in all."
        handled = 60 * (history.points[-1].handled or 0)
        is_many = died >= _MANY_DEATHS or died > _LARGE_SHARE * handled > 0
        yield Condition("dying", "bad" if is_many else "warn", "Dying", detail)
    elif status.dead:
        yield Condition("dead", "note", f"{noun.capitalize()}s", f"It has {_many(status.dead, noun)}.")


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _share(count: int, reports: Sequence[Report]) -> str:
    return "The only worker" if len(reports) == 1 else f"{count:,} of {len(reports):,} workers"


def _sentence(text: str) -> str:
    return text.rstrip(".") + "."


def _rounded(seconds: float) -> str:
    return format_duration(round(seconds) if seconds >= 10 else round(seconds, 1))
