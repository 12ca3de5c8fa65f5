"""Whether a column holds rates, counts per row or a running total."""

import re
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from headrace.core.errors import ConfigError
from headrace.core.units import format_duration, parse_duration
from headrace.scenarios.traffic import titles
from headrace.scenarios.traffic.layout import Column, Layout
from headrace.scenarios.traffic.numbers import Amount

_DESCRIBING = ("query", "expression", "metric", "metric name", "name", "field", "unit", "statistic")
_WINDOW = re.compile(r"\b(?:increase|delta|count_over_time)\s*\([^\[]*\[([^\]:]*)")
_FACTOR = re.compile(r"\*\s*(60|3600)\s*\)*$|^\(*\s*(60|3600)\s*\*")
_COUNTER = re.compile(
    r"_total\b|_seconds_count\b|cumul|cum_?sum|running.?(total|sum|count)|\bcounter\b", re.I
)
_LEVEL = re.compile(r"\b(depth|backlog|lag|ready|unacked|visible|queue (length|size|messages$))\b")
_BUCKET = re.compile(r"(minute|hour|day|date trunc|(time )?bucket|period)\b")
_FEWEST_RISES = 3


class Meaning(NamedTuple):
    """`kind` is rate, count or total. A rate is per `period` seconds. `doubt` is a warning for the user."""

    kind: str
    period: float = 1
    doubt: str | None = None

    def __str__(self) -> str:
        if self.kind == "rate":
            return f"messages per {'second' if self.period == 1 else format_duration(self.period)}"
        return "a count of messages per row" if self.kind == "count" else "a running total"


def find_meaning(column: Column, layout: Layout, amounts: list[Amount], *, is_dated: bool) -> Meaning:
    """The option outranks the cells' units, those the titles, and those the shape of the numbers."""
    names = [column.title, *_descriptions(layout)]
    stated = next(filter(None, map(_stated, names)), None)
    if kind := layout.request.values:
        return stated if stated and stated.kind == kind else Meaning(kind)
    if any(amount.period for amount in amounts) and not (stated and stated.kind == "rate"):
        periods = {amount.period or 1 for amount in amounts if amount.number}
        return Meaning("rate", periods.pop() if len(periods) == 1 else 1)
    if stated:
        return stated
    numbers = [amount.number for amount in amounts]
    name = " ".join(map(titles.without_labels, names))
    is_grouped = _is_grouped(column, layout, is_dated)
    if _COUNTER.search(name) and not (is_grouped and numbers != sorted(numbers)):
        return _counter(column, numbers)
    if any(_LEVEL.search(titles.words(each)) for each in names):
        return Meaning("rate", doubt=f"{column} may be a queue's depth, but was read as arrivals per second.")
    return _guess(column, names, numbers, is_grouped=is_grouped)


def _is_grouped(column: Column, layout: Layout, is_dated: bool) -> bool:
    """Whether the rows look like those of SQL's GROUP BY, or of `uniq -c`."""
    time = layout.time[-1]
    if not any(layout.table.titles):
        return layout.table.separator == " " and column.at < time.at and not time.is_epoch
    return is_dated and bool(_BUCKET.match(titles.words(time.title))) and not titles.names_value(column.title)


def _descriptions(layout: Layout) -> list[str]:
    """The cells that name the query or the unit, where an export has a column for that."""
    return [
        column.cells[0]
        for column in layout.labels
        if len(set(column.cells)) == 1
        and (titles.words(column.title) in _DESCRIBING or column.cells[0] == "Count/Second")
    ]


def _stated(title: str) -> Meaning | None:
    """What a query or a unit leaves no doubt about."""
    query = titles.without_labels(title)
    if window := _WINDOW.search(query):
        with suppress(ConfigError):
            if seconds := parse_duration(window[1]):
                is_divided = re.search(r"\)\s*/\s*(\d+)$", query)
                return Meaning("rate", seconds / (int(is_divided[1]) or 1) if is_divided else seconds)
        return Meaning("count")  # over Grafana's $__interval, which is the rows' step
    if period := titles.period(title):
        return Meaning("rate", period)
    if "as_count()" in query:
        return Meaning("count")
    if titles.names_rate(title):
        factor = _FACTOR.search(query)
        return Meaning("rate", int(factor[1] or factor[2]) if factor else 1)
    return None


def _counter(column: Column, numbers: list[float]) -> Meaning:
    falls = sum(later < earlier for earlier, later in pairwise(numbers))
    if falls > max(1, len(numbers) / 10):
        raise ConfigError(
            f"{column} is named like a running total, but falls {falls:,} times. "
            "Say what it holds with --values rate, count or total."
        )
    return Meaning("total")


def _guess(column: Column, names: list[str], numbers: list[float], *, is_grouped: bool) -> Meaning:
    changes = [later - earlier for earlier, later in pairwise(numbers)]
    only_rises = min(changes, default=0) >= 0 and sum(change > 0 for change in changes) >= _FEWEST_RISES
    is_whole = not any(number % 1 for number in numbers)
    is_sum = bool(re.search(r"\b(sum|total)\b", titles.words(column.title)))
    as_total = " It never falls: if it is a running total, use --values total." if only_rises else ""
    if any(map(titles.names_count, names)):
        return Meaning(
            "count", doubt=f"{column} was read as a count per row.{as_total}" if as_total else None
        )
    unsaid = f"{column} does not say what it measures, and was read as"
    if is_sum and only_rises and "total" in titles.words(column.title):
        return Meaning(
            "total", doubt=f"{unsaid} a running total. If not, use --values count or --values rate."
        )
    if is_whole and (is_sum or is_grouped):
        return Meaning(
            "count", doubt=f"{unsaid} a count per row. For messages per second, use --values rate.{as_total}"
        )
    return Meaning(
        "rate", doubt=f"{unsaid} messages per second. For a count per row, use --values count.{as_total}"
    )
