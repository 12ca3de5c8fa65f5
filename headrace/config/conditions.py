"""A bus rule's `where` table, read as data: for each field, the values that pass."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from headrace.core.errors import ConfigError

OPERATORS = ("eq", "in", "gt", "gte", "lt", "lte")
_MAX_DEPTH = 16
# Read as the names of nested fields, these would make a rule that never matches and never says why.
_MEANT_AS_OPERATOR = re.compile(
    r"[$<>=!~].*|[gl][te]{1,3}q?|n?eq|ne|n?in|is|not(_?in)?|min|max|equals?|(one|any)[_-]?of|between"
    r"|(greater|less)[a-z_]*|like|regex|matches|contains|exists|prefix|starts_?with",
    re.IGNORECASE,
)

Value = tuple[str, str | float]  # with its kind, since Python takes True for 1
# A place on the number line: just below (-1), at (0) or just above (1) a number.
Point = tuple[float, int]
LOWEST, HIGHEST = (-math.inf, 0), (math.inf, 0)


@dataclass(frozen=True)
class Condition:
    """One of `values`, or without them any number from `low` to `high`."""

    values: frozenset[Value] | None = None
    low: Point = LOWEST
    high: Point = HIGHEST

    def spans(self, value: Value) -> bool:
        return value[0] == "number" and self.low <= (value[1], 0) <= self.high


def typed(value: object) -> Value | None:
    """A value that a condition can test, or None for any other."""
    if isinstance(value, str):
        return "text", value
    if isinstance(value, bool):
        return "switch", value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return "number", value
    return None


def parse_conditions(where: Mapping[str, object]) -> dict[str, Condition]:
    conditions = {}
    for field, tests in _fields(where, ()):
        if field in conditions:
            raise ConfigError(f"{field!r} is given twice. Put its tests in one table.")
        conditions[field] = _condition(field, tests)
    return conditions


def _fields(
    table: Mapping[str, object], above: tuple[str, ...]
) -> Iterator[tuple[str, Mapping[str, object]]]:
    for key, value in table.items():
        field = ".".join((*above, key))
        if above and _MEANT_AS_OPERATOR.fullmatch(key):
            raise ConfigError(
                f"{'.'.join(above)!r} has {key!r}, which is not one of the operators {', '.join(OPERATORS)}. "
                f'For a nested field of that name, quote the whole path: "{field}" = ...'
            )
        if not all(field.split(".")) or len(above) >= _MAX_DEPTH:
            raise ConfigError(f"{field!r:.80} has an empty name, or is more than {_MAX_DEPTH} tables deep.")
        if not isinstance(value, Mapping):
            yield field, {"in" if isinstance(value, list | tuple) else "eq": value}
        elif not value:
            raise ConfigError(f"{field!r} has an empty table. Give it a value, or leave it out.")
        elif value.keys() & OPERATORS:
            yield field, value
        else:
            yield from _fields(value, (*above, key))


def _condition(field: str, tests: Mapping[str, object]) -> Condition:
    lows, highs, choices = [LOWEST], [HIGHEST], []
    for operator, operand in tests.items():
        if operator not in OPERATORS:
            raise ConfigError(f"{field!r} has {operator!r}. The operators are {', '.join(OPERATORS)}.")
        if operator == "eq":
            choices.append({_value(field, operand)})
        elif operator == "in":
            if not isinstance(operand, list | tuple):
                raise ConfigError(f"{field!r}: in takes a list, not {operand!r:.80}.")
            choices.append({_value(field, each) for each in operand})
        elif operator in ("gt", "gte"):
            lows.append((_number(field, operator, operand), 1 if operator == "gt" else 0))
        else:
            highs.append((_number(field, operator, operand), -1 if operator == "lt" else 0))
    span = Condition(None, max(lows), min(highs))
    if not choices and span.low <= span.high:
        return span
    values = set.intersection(*choices) if choices else set()
    if passing := frozenset(values if span == Condition() else filter(span.spans, values)):
        return Condition(passing)
    raise ConfigError(f"{field!r}: no value can pass {dict(tests)!r:.200}.")


def _value(field: str, operand: object) -> Value:
    if value := typed(operand):
        return value
    raise ConfigError(
        f"{field!r} is compared with {operand!s:.80}. Use quoted text, a number, true or false."
    )


def _number(field: str, operator: str, operand: object) -> float:
    if isinstance(operand, int | float) and typed(operand) == ("number", operand):
        return operand
    raise ConfigError(f"{field!r}: {operator} takes a number without quotes, not {operand!r:.80}.")
