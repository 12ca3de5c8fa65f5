"""Whether a column holds rates, counts per row or a running total."""

import re
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from headrace.core.errors import ConfigError
from headrace.core.units import format_duration
from headrace.scenarios.traffic import queries, titles
from headrace.scenarios.traffic.layout import Column, Layout
from headrace.scenarios.traffic.numbers import Amount

_DESCRIBING = ("query", "expression", "metric", "metric name", "name", "field", "unit", "statistic", "series")
_COUNTER = re.compile(
    r"_total\b|_seconds_count\b|cumul|cum_?sum|running.?(total|sum|count)|\bcounter\b", re.I
)
_LEVEL = re.compile(
    r"\b(depth|backlog|lag|ready|unacked|unacknowledged|visible|queue (length|size|messages$))\b"
)
_OTHER_QUANTITY = re.compile(
    r"\b(bytes|bits|[kmg]i?b|percent|ratio|cpu|memory|quantile|seconds sum"
    r"|consumers|consumer count|replicas)\b|%"
)
_MULTIPLE = re.compile(r"\b(thousands?|millions?|x ?1000|000s)\b|\(k\)|(^|[ (])k ?(req|msg|ops|rps)")
_LOOSE_PERIOD = re.compile(r"\b(min|minutes?|hr|hours?|days?|weeks?|months?|stunde|tag|heure|hora)\b")
_BUCKET = re.compile(r"(minute|hour|day|date trunc|(time )?bucket|period)\b")
_FEWEST_RISES = 3
_FEWEST_COUNTER_ROWS = 8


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
    names = _names(column, layout)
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
    is_plain = len(layout.table.titles) == 2 and column.title.lower() == "value"
    may_be_counter = is_dated and not is_grouped and not is_plain and any(names)
    if may_be_counter and _looks_like_a_counter(numbers):
        return Meaning(
            "total",
            doubt=f"{column} grows as a counter does, and was read as a running total. "
            "If it is not one, use --values count or --values rate.",
        )
    return _guess(column, names, numbers, is_grouped=is_grouped)


def doubts_about(column: Column, layout: Layout, meaning: Meaning) -> list[str]:
    """Warnings for names which suggest that the numbers are not arriving messages, one for one."""
    names = _names(column, layout)
    said = " ".join(map(titles.words, names))
    doubts = []
    # MessageCount is Amazon MQ's name for the depth.
    is_depth = any(_LEVEL.search(titles.words(name)) or name == "MessageCount" for name in names)
    if is_depth and not layout.request.values:
        doubts.append(f"{column} may be a queue's depth, but was read as arrivals: {meaning}.")
    if _OTHER_QUANTITY.search(said) and not layout.request.values:
        doubts.append(f"{column} may not count messages, but was read as {meaning}.")
    if meaning.kind == "count" and re.search(r"\b(rolling|moving|trailing)\b", said):
        doubts.append(f"{column} may count each message in several rows. If so, --scale can correct that.")
    if _MULTIPLE.search(said):
        doubts.append(f"{column} may be in thousands or millions. If so, pass the factor as --scale.")
    return doubts


def _names(column: Column, layout: Layout) -> list[str]:
    return [column.title, *filter(None, [titles.metric_name(column.title)]), *_descriptions(layout)]


def _is_grouped(column: Column, layout: Layout, is_dated: bool) -> bool:
    """Whether the rows look like those of SQL's GROUP BY, or of `uniq -c`."""
    time = layout.time[-1]
    if not any(layout.table.titles):
        return layout.table.separator == " " and column.at < time.at and not time.is_epoch
    is_daily = time.is_dated and not any(":" in cell for cell in time.cells)
    return (
        is_dated
        and (is_daily or bool(_BUCKET.match(titles.words(time.title))))
        and not titles.names_value(column.title)
    )


def _descriptions(layout: Layout) -> list[str]:
    """The cells that name the query or the unit, where an export has a column for that."""
    return [
        column.cells[0]
        for column in layout.labels
        if len(set(column.cells)) == 1
        and (titles.words(column.title) in (*_DESCRIBING, "") or column.cells[0] == "Count/Second")
    ]


def _stated(title: str) -> Meaning | None:
    """What a query or a unit leaves no doubt about."""
    query = titles.without_labels(title)
    if re.match(r"\s*(cumsum|integral)\(", query):
        return Meaning("total")
    if seconds := queries.window(query):
        return _rate(title, queries.after_arithmetic(query, seconds))
    if queries.has_window(query):
        return Meaning("count")  # over Grafana's $__interval, which is the rows' step
    if seconds := titles.period(title):
        return _unless_sure(Meaning("rate", seconds), title, not queries.has_arithmetic(query))
    if "as_count()" in query or queries.is_difference(query):
        return _unless_sure(Meaning("count"), title, not queries.has_arithmetic(query))
    if titles.names_count(title) and (seconds := titles.window(title)):
        return Meaning("rate", seconds)
    if titles.names_rate(title):
        seconds, is_sure = queries.after_arithmetic(query, 1)
        is_loose = not re.search(r"\w\(", query) and _LOOSE_PERIOD.search(titles.words(title))
        return _rate(title, queries.Period(seconds, is_sure and not is_loose))
    return None


def _rate(title: str, period: queries.Period) -> Meaning:
    return _unless_sure(Meaning("rate", period.seconds), title, period.is_sure)


def _unless_sure(meaning: Meaning, title: str, is_sure: bool) -> Meaning:
    doubt = (
        f"{title!r:.100} does not make its unit plain, and was read as {meaning}. --scale can correct that."
    )
    return meaning if is_sure else meaning._replace(doubt=doubt)


def _only_rises(numbers: list[float]) -> bool:
    """But for a rare fall to near zero, which is a counter's restart."""
    falls = [later / earlier for earlier, later in pairwise(numbers) if later < earlier]
    rises = sum(later > earlier for earlier, later in pairwise(numbers))
    return rises >= _FEWEST_RISES and len(falls) * 8 <= rises and all(fall < 0.1 for fall in falls)


def _looks_like_a_counter(numbers: list[float]) -> bool:
    """Whole numbers that rise by uneven steps, for many rows or from far above a step's size."""
    rises = [later - earlier for earlier, later in pairwise(numbers) if later > earlier]
    if len(rises) < _FEWEST_COUNTER_ROWS or any(number % 1 for number in numbers) or not _only_rises(numbers):
        return False
    return len(set(rises)) > 2 and (numbers[0] > 50 * median(rises) or len(rises) > 50)


def _counter(column: Column, numbers: list[float]) -> Meaning:
    falls = sum(later < earlier for earlier, later in pairwise(numbers))
    if falls > max(1, len(numbers) / 10):
        raise ConfigError(
            f"{column} is named like a running total, but falls {falls:,} times. "
            "Say what it holds with --values rate, count or total."
        )
    return Meaning("total")


def _guess(column: Column, names: list[str], numbers: list[float], *, is_grouped: bool) -> Meaning:
    only_rises = _only_rises(numbers)
    is_whole = not any(number % 1 for number in numbers)
    is_sum = bool(re.search(r"\b(sum|total)\b", titles.words(column.title)))
    as_total = " It keeps rising: if it is a running total, use --values total." if only_rises else ""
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
