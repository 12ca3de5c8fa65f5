"""The period that a monitoring query gives its values in, where an export has the query as a title."""

import math
import re
from contextlib import suppress
from typing import NamedTuple

from headrace.core.errors import ConfigError
from headrace.core.units import parse_duration

# A function of a range, a recording rule (job:orders:increase5m), or New Relic's rate(count(*), 1 minute).
_WINDOW = re.compile(
    r"\b(?:increase|delta|(?:count|sum)_over_time)\s*\([^\[]*\[([^\]:]*)"
    r"|[:_]increase_?(\d+[smhd])\b|\brate\(.*\),\s*(\d+ [a-z]+)\s*\)"
)
_CALL = re.compile(r"\w\(|\w:\w")  # a function or a recording rule, which a plain title does not have
_FACTOR = re.compile(r"([*/])\s*(\d+(?:\.\d+)?)(?![\w.])|(?:^|\()\s*(\d+(?:\.\d+)?)\s*\*")
_OTHER_ARITHMETIC = re.compile(r"\)\s*[*/]\s*[($a-zA-Z]|\bscale\w*\(")
_USUAL_PERIODS = (1, 60, 3600, 86_400)


class Period(NamedTuple):
    """`is_sure` unless the query's arithmetic may do something other than change the period."""

    seconds: float
    is_sure: bool


def has_window(query: str) -> bool:
    return bool(_WINDOW.search(query))


def is_difference(query: str) -> bool:
    """Graphite's derivative() is the gain from row to row. InfluxDB's quotes its field, and is per second."""
    return bool(re.search(r"\b(nonNegativeD|d)erivative\([^,\"]*\w\.[\w*][^,\"]*$", query))


def has_arithmetic(query: str) -> bool:
    return bool(_CALL.search(query) and (_FACTOR.search(query) or _OTHER_ARITHMETIC.search(query)))


def window(query: str) -> float | None:
    """The seconds that each value covers. None also for a variable, such as Grafana's $__interval."""
    if found := _WINDOW.search(query):
        with suppress(ConfigError):
            return parse_duration(found[1] or found[2] or found[3] or "") or None
    return None


def after_arithmetic(query: str, seconds: float) -> Period:
    """`rate(x[5m]) * 60` is per minute, and `increase(x[1m]) / 60` is per second."""
    if not _CALL.search(query):
        return Period(seconds, True)
    factors = [(sign, float(after or before)) for sign, after, before in _FACTOR.findall(query)]
    factor = math.prod(1 / number if sign == "/" else number for sign, number in factors if number)
    period = round(seconds * factor, 9) or seconds
    return Period(period, (not factors or period in _USUAL_PERIODS) and not _OTHER_ARITHMETIC.search(query))
