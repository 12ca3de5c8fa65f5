"""Columns of times and rates. A column is read as a whole, since one cell can settle how to read another."""

import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime
from itertools import accumulate, pairwise
from typing import NamedTuple

from headrace.core.errors import ConfigError
from headrace.core.units import parse_duration, parse_rate
from headrace.scenarios.model import MAX_DAYS

_NUMBER = re.compile(r"\+?([0-9.,][0-9.,'\u2019\s]*(?:[eE][+-]?[0-9]{1,2})?)\s*(.*)")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_CLOCK = re.compile(r"([0-9]{1,3}):([0-5][0-9])(?::([0-5][0-9](?:[.,][0-9]+)?))?\s*(?:([ap])\.?m\.?)?", re.I)
_DAY_AND_MONTH = re.compile(r"([0-9]{1,2})([/.-])([0-9]{1,2})\2[0-9]{2}")
_TIME = re.compile(r"[0-9.,+]|(?:[a-z]{3,9}\.?,? ){1,2}[0-9]{1,2}\b.*[0-9]{2}", re.I)
_RATE_UNIT = re.compile(r"(k|K|M|Mil)?\s*(?:(?:[a-z]{0,9}\s*(?:/|per )\s*(\w+))|(?:r|o|w|io|c|m)p([sm]))?")
_UNIT = r"(ms|s|m|h|msec|(?:millisecond|sec|second|min|minute|hr|hour|day)s?)\b"
_TITLE_PERIOD = re.compile(rf"(?:/|\bper\b|\brp)\s*([1-9][0-9]{{0,3}})?\s*{_UNIT}")
_TITLE_UNIT = re.compile(rf"(?<![a-z']){_UNIT}")
_LABELS = re.compile(r"\{[^{}]*\}")
_GAPS = {"", "null", "nan", "undefined", "n/a", "-"}
_MAX_CELL = 64
_DAY = 86_400


class Cell(NamedTuple):
    line: int
    text: str

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"line {self.line}: {self.text!r:.{_MAX_CELL}} {problem}")


def is_time(text: str) -> bool:
    """Whether a cell looks like a time or a number, rather than a title."""
    return len(text) <= _MAX_CELL and bool(_TIME.match(text))


def read_rates(cells: list[Cell], title: str, separator: str) -> list[float]:
    """Messages per second. A gap is 0, which is how Prometheus reports a counter that is not there yet."""
    period = f"{found[1] or 1}{found[2]}" if (found := _TITLE_PERIOD.search(_words(title))) else "s"
    filled = [cell for cell in cells if cell.text.lower() not in _GAPS]
    wanted = "is not a rate such as 120, 12.5 or 300/min."
    rates, per_second = {}, {}
    for cell, (number, unit) in zip(filled, _numbers(filled, separator, wanted), strict=True):
        if unit not in per_second:
            try:
                if not (parts := _RATE_UNIT.fullmatch(unit)):
                    raise ConfigError
                multiple = {None: 1, "k": 1e3, "K": 1e3}.get(parts[1], 1e6)
                per_second[unit] = multiple * parse_rate(f"1/{parts[2] or parts[3] or period}")
            except ConfigError:
                raise cell.error(wanted) from None
        rates[cell.line] = number * per_second[unit]
    return [rates.get(cell.line, 0.0) for cell in cells]


def read_times(cells: list[Cell], title: str, separator: str) -> list[float]:
    """Seconds from any origin."""
    for cell in cells:
        if not is_time(cell.text):
            raise cell.error("is not a time such as 90s, 09:00 or 2025-11-28 09:00:00.")
    if _CLOCK.fullmatch(cells[0].text):
        return _clock_times(cells)
    if re.search(r"[0-9][:/]|[0-9]-|[0-9]T[0-9]|^[a-zA-Z]|^[0-9]{1,2}\.[0-9]{1,2}\.[0-9]", cells[0].text):
        return _dates(cells)
    if any(re.search(r"[a-zA-Z]$", cell.text) for cell in cells):
        return [_duration(cell) for cell in cells]
    numbers = _numbers(cells, separator, "is not a number, as the times above it are.")
    for cell, (_, rest) in zip(cells, numbers, strict=True):
        if rest:
            raise cell.error("is not a number, as the times above it are.")
    values = [number for number, _ in numbers]
    unit = _unit_of(values, title)
    return [round(value * unit, 3) for value in values]


def _words(title: str) -> str:
    """`OrdersPerMinute` and `orders_per_minute` as plain words, without a series' `{path="/day"}`."""
    words = re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z][a-z])", " ", _LABELS.sub("", title)).lower()
    return re.sub(r"\b(milli|m) sec", r"\1sec", words)


def _unit_of(times: list[float], title: str) -> float:
    if found := _TITLE_UNIT.search(_words(title)):
        return parse_duration(f"1{found[1]}")
    if min(times) > 1e11:  # Grafana's milliseconds since 1970
        return 0.001
    is_day_number = 36_526 <= min(times) <= 73_050 and max(times) - min(times) <= MAX_DAYS
    return _DAY if is_day_number and any(time % 1 for time in times) else 1  # a spreadsheet's bare date


def _duration(cell: Cell) -> float:
    try:
        return parse_duration(cell.text)
    except ConfigError as error:
        raise ConfigError(f"line {cell.line}: {error}") from None


def _numbers(cells: list[Cell], separator: str, wanted: str) -> list[tuple[float, str]]:
    """Each cell's number, and the text after it."""
    parts = []
    for cell in cells:
        if len(cell.text) > _MAX_CELL or not (found := _NUMBER.fullmatch(cell.text)):
            raise cell.error(wanted)
        parts.append((cell, re.sub(r"['\u2019\s]", "", found[1]), found[2]))
    point = _decimal_mark([(cell, digits) for cell, digits, _ in parts], separator)
    group = "," if point == "." else "."
    numbers = []
    for cell, digits, rest in parts:
        if re.search(rf"[{group}](?![0-9]{{3}}(?![0-9]))", digits):
            raise cell.error(f"does not fit its column, where the decimal mark is {point!r}.")
        try:
            numbers.append((float(digits.replace(group, "").replace(point, ".")), rest))
        except ValueError:
            raise cell.error(wanted) from None
    return numbers


def _decimal_mark(column: list[tuple[Cell, str]], separator: str) -> str:
    for _, digits in column:
        marks = re.findall(r"[.,]", digits)
        if marks and not _GROUPED.fullmatch(digits):
            return str(marks[-1]) if marks.count(marks[-1]) == 1 else ",."[marks[-1] == ","]
    for cell, digits in column:
        if "," in digits or ("." in digits and separator == ";"):
            raise cell.error("could be a fraction or thousands. Export without thousands separators.")
    return "."


def _clock_times(cells: list[Cell]) -> list[float]:
    times = []
    for cell in cells:
        if not (found := _CLOCK.fullmatch(cell.text)):
            raise cell.error("is not a time of day, as the times above it are.")
        hours = int(found[1]) % 12 + 12 * (found[4].lower() == "p") if found[4] else int(found[1])
        times.append(hours * 3600 + int(found[2]) * 60 + float((found[3] or "0").replace(",", ".")))
    if all(abs(later - earlier) <= _DAY / 2 for earlier, later in pairwise(times)):
        return times
    for reading in (times, _past_midnight(times), _past_midnight(times[::-1])[::-1]):
        if sorted(reading) in (reading, reading[::-1]):
            return reading
    raise cells[0].error(
        "starts times of day that may or may not pass midnight. Sort the rows, or add dates."
    )


def _past_midnight(times: list[float]) -> list[float]:
    """Rising times of day, where a long step back is the next day."""
    days = accumulate((earlier - later > _DAY / 2 for earlier, later in pairwise(times)), initial=0)
    return [time + _DAY * day for time, day in zip(times, days, strict=True)]


def _dates(cells: list[Cell]) -> list[float]:
    found = [match for cell in cells if (match := _DAY_AND_MONTH.match(cell.text))]
    day_first = any(int(match[1]) > 12 or match[2] == "." for match in found)
    days = {(int(match[1]), int(match[3])) for match in found}
    if len(days) > 1 and not day_first and all(second <= 12 for _, second in days):
        # 01/02 and 01/03: only one reading keeps the rows within a month of each other.
        day_first = len({second for _, second in days}) == 1
        if not day_first and len({first for first, _ in days}) > 1:
            raise cells[0].error("could be day first or month first. Export dates as 2025-11-28.")
    return [_date(cell, day_first) for cell in cells]


def _date(cell: Cell, day_first: bool) -> float:
    from dateutil import parser

    moment = None
    with suppress(ValueError):
        moment = datetime.fromisoformat(cell.text)
    try:
        with warnings.catch_warnings(action="ignore"):  # about a zone's name, which is the same in every row
            moment = moment or parser.parse(cell.text, dayfirst=day_first)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise cell.error("is not a date and time such as 2025-11-28 09:00:00.") from None
