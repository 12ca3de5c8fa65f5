"""Sizes, durations, rates and CPUs as people write them.

Inside Headrace they are bytes, seconds, messages per second and cores.
"""

import re
from datetime import timedelta
from decimal import Decimal

from headrace.core.errors import ConfigError

MAX_SIZE = 2**50
MAX_DURATION = 366 * 86_400
MAX_RATE = 10**9
MAX_CPUS = 4096
_MAX_TEXT = 64

_NUMBER = r"(?:[0-9][0-9_]*(?:[.,][0-9]+)?|[.,][0-9]+)(?:[eE][+-]?[0-9]{1,2})?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*([a-zA-Zµμ]*)\s*")
_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {
    name: Decimal(seconds)
    for names, seconds in (
        ("us µs μs", "0.000001"),
        ("ms msec millisecond milliseconds", "0.001"),
        ("s sec secs second seconds", "1"),
        ("m min mins minute minutes", "60"),
        ("h hr hrs hour hours", "3600"),
        ("d day days", "86400"),
    )
    for name in names.split()
}
_CORES = {"m": Decimal("0.001")} | dict.fromkeys(
    ("", "cpu", "cpus", "vcpu", "vcpus", "core", "cores"), Decimal(1)
)


def parse_size(value: object) -> int:
    """Bytes, from `512Mi`, `512 MB`, `0.5gb` or a plain number."""
    wanted = "a size such as 8KB, 512Mi or 0.5GB"
    number, unit = _quantity(value, wanted)
    if unit == "m":
        raise ConfigError(
            f"{value!r} means thousandths of a byte to Kubernetes. Write {number}Mi or {number}MB."
        )
    if unit.lower() not in _BYTES:
        raise _not(value, wanted)
    size = int(number * _BYTES[unit.lower()])
    if not 1 <= size <= MAX_SIZE:
        raise ConfigError(f"{value!r} is out of range: a size is from 1 byte to 1024Ti.")
    return size


def check_memory(size: int) -> int:
    """`size` if it can be a memory limit. A tiny one is a forgotten unit."""
    if size < 10**6:
        raise ConfigError(f"{size:,} bytes is too little memory. Add a unit, as in 512Mi.")
    return size


def parse_duration(value: object) -> float:
    """Seconds, from `100ms`, `30s`, `1m30s`, `2 hours` or a timedelta. Only zero needs no unit."""
    if isinstance(value, timedelta):
        value = f"{value.total_seconds():f}s"
    wanted = "a duration such as 100ms, 30s or 5m"
    seconds = Decimal(0)
    for number, unit in _quantities(value, wanted):
        if not unit and number:
            raise ConfigError(f'{value!r} needs a unit, such as "{number}s" or "{number}ms".')
        if unit == "M":
            raise ConfigError(f"{value!r} could mean months. Write {number}m for minutes, or count days.")
        if unit and unit.lower() not in _SECONDS:
            raise _not(value, wanted)
        seconds += number * _SECONDS.get(unit.lower(), 0)
    if seconds > MAX_DURATION:
        raise ConfigError(f"{value!r} is out of range: a duration is at most 366 days.")
    return float(seconds)


def parse_rate(value: object) -> float:
    """Messages per second, from `50/s`, `100/min`, `10/5s` or a plain number."""
    wanted = "a rate such as 50/s or 100/min"
    count, slash, period = _text(value, wanted).lower().replace(" per ", "/").partition("/")
    period = period.strip() if slash else "s"
    try:
        number, unit = _quantity(count, wanted)
        seconds = parse_duration(period if period[:1].isdigit() else f"1{period}")
    except ConfigError:
        raise _not(value, wanted) from None
    if unit not in ("", "msg", "msgs", "messages") or not seconds:
        raise _not(value, wanted)
    rate = float(number) / seconds
    if rate > MAX_RATE:
        raise ConfigError(f"{value!r} is out of range: a rate is at most {MAX_RATE:,}/s.")
    return rate


def parse_cpus(value: object) -> float:
    """Cores, from `2`, `0.5` or `500m`."""
    wanted = "a CPU count such as 2, 0.5 or 500m"
    number, unit = _quantity(value, wanted)
    if unit == "M" or unit.lower() not in _CORES:
        raise _not(value, wanted)
    cpus = float(number * _CORES[unit.lower()])
    if not 0.001 <= cpus <= MAX_CPUS:
        raise ConfigError(f"{value!r} is out of range: CPUs are from 1m to {MAX_CPUS}.")
    return cpus


def format_size(size: float) -> str:
    """A size for people: whole in the largest unit that fits exactly, otherwise rounded."""
    for unit in ("TB", "TiB", "GB", "GiB", "MB", "MiB", "KB", "KiB"):
        count, rest = divmod(size, _BYTES[unit.lower()])
        if 1 <= count < 1000 and not rest:
            return f"{count:.0f} {unit}"
    for unit in ("TB", "GB", "MB", "KB"):
        if size >= _BYTES[unit.lower()]:
            return f"{size / _BYTES[unit.lower()]:.4g} {unit}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    """A duration that parses back to the same microsecond: `250ms`, `90s`, `5m`.

    Delay queues are named with this spelling, so it can never change.
    """
    micros = round(seconds * 1e6)
    for unit in ("d", "h", "m", "s", "ms", "us"):
        count, rest = divmod(micros, int(_SECONDS[unit] * 10**6))
        if count and not rest:
            return f"{count}{unit}"
    return "0s"


def format_rate(rate: float) -> str:
    """A rate for people, to about four digits."""
    return f"{rate:,.0f}/s" if rate >= 1000 else f"{rate:.4g}/s"


def _quantity(value: object, wanted: str) -> tuple[Decimal, str]:
    first, *others = _quantities(value, wanted)
    if others:
        raise _not(value, wanted)
    return first


def _quantities(value: object, wanted: str) -> list[tuple[Decimal, str]]:
    text = _text(value, wanted)
    if re.search(r"(?<![0-9])[1-9][0-9]{0,2},[0-9]{3}(?![0-9])", text):
        raise ConfigError(f"{value!r} is ambiguous. Leave the comma out, or write a decimal point.")
    found = []
    position = 0
    while position < len(text):
        match = _QUANTITY.match(text, position)
        if not match:
            raise _not(value, wanted)
        found.append((Decimal(match[1].replace(",", ".").replace("_", "")), match[2]))
        position = match.end()
    return found


def _text(value: object, wanted: str) -> str:
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    if not 0 < len(text) <= _MAX_TEXT:
        raise _not(value, wanted)
    return text


def _not(value: object, wanted: str) -> ConfigError:
    return ConfigError(f"{value!r:.{_MAX_TEXT}} is not {wanted}.")
