"""`[bus]` and `[[bus.rules]]`: which events go to which queues."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from headrace.config.conditions import Condition, parse_conditions
from headrace.config.fields import Duration, QueueName, Section
from headrace.config.problems import dotted
from headrace.config.queue import QueueConfig
from headrace.core.errors import ConfigError

MAX_RULES = 10_000
MAX_TYPE_BYTES = 255  # a type is a routing key


def is_event_type(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value.encode(errors="replace")) <= MAX_TYPE_BYTES


def check_pattern(pattern: str) -> str:
    if not is_event_type(pattern):
        raise ConfigError(f'must be 1 to {MAX_TYPE_BYTES} bytes long. "#" matches every event.')
    for word in pattern.split("."):
        if not word or word != word.strip():
            raise ConfigError(f"{pattern!r} has an empty word, or a space beside a dot or at an end.")
        if len(word) > 1 and re.search("[*#]", word):
            raise ConfigError(
                f"{pattern!r} has the word {word!r}, but * and # stand for whole words, as in "
                '"meter.*.failed" or "meter.#".'
            )
    return pattern


def look_up(body: object, field: str) -> object:
    """The value at a dotted name, in nested objects or under that very key. None if there is none."""
    if not isinstance(body, dict):
        return None
    if field in body:
        return body[field]
    for key in field.split("."):
        body = body.get(key) if isinstance(body, dict) else None
    return body


def type_in(body: object, field: str) -> str | None:
    value = look_up(body, field)
    return str(value) if is_event_type(value) else None


def unmatched_queue(intake: str) -> str:
    return f"{intake}.unmatched"


def held_queue(target: str) -> str:
    return f"{target}.held"


class Rule(Section):
    name: str = ""
    """Names the rule in reports and metrics. Left out, it is `PATTERN -> TARGET`."""
    pattern: str
    """The event types, as dotted words: `*` is one word, and `#` is any number, or none."""
    where: dict[str, Any] = Field(default_factory=dict)
    """Conditions on the body's fields, all of which must hold: a value, a list of values, or a table of
    `eq`, `in`, `gt`, `gte`, `lt` and `lte`."""
    target: QueueName
    """The queue that gets a copy."""
    silent_after: Annotated[Duration, Field(le=31 * 86_400)] = 3600.0
    """The generated alert fires when the rule stops matching for this long. 0 turns it off."""

    @property
    def conditions(self) -> dict[str, Condition]:
        """By the field's dotted name."""
        return parse_conditions(self.where)

    @model_validator(mode="before")
    @classmethod
    def _name_itself(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("name", "") == "":
            return data | {"name": f"{data.get('pattern')} -> {data.get('target')}"}
        return data

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        return check_pattern(pattern)

    @field_validator("where")
    @classmethod
    def _check_conditions(cls, where: dict[str, Any]) -> dict[str, Any]:
        parse_conditions(where)
        return where


class BusConfig(Section):
    queue: QueueName = "events"
    """The queue that events are published to. Its `[queues.NAME]` table sizes and scales the router."""
    type_field: Annotated[str, Field(min_length=1)] = "type"
    """The body's field that holds the type of an event with no routing key of its own. Dots reach into
    nested fields."""
    rules: tuple[Rule, ...] = ()
    """An event goes once to each target that has a matching rule."""

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(rule.target for rule in self.rules))

    def conflicts(self, queues: Mapping[str, QueueConfig]) -> Iterator[str]:
        for name in dict.fromkeys([self.queue, *self.targets] if self.rules else []):
            if name in queues and queues[name].source == "postgres":
                key = dotted(("queues", name, "source"))
                yield f'{key} is "postgres", but the bus needs this queue on the broker. Remove that key.'
            if name in queues and queues[name].partitions:
                key = dotted(("queues", name, "partitions"))
                yield f"{key} is set, but the bus keeps no order and its copies have no key. Remove it."
        if self.rules and self.queue in queues and queues[self.queue].scaling.min_replicas == 0:
            yield (
                f"{dotted(('queues', self.queue, 'scaling', 'min_replicas'))} is 0, but a router must be "
                "running to forward the copies that it held for a full target. Make it 1 or more."
            )

    @field_validator("rules", mode="before")
    @classmethod
    def _check_brackets(cls, rules: object) -> object:
        if isinstance(rules, dict):
            raise ConfigError("must be a list. Start each rule with [[bus.rules]], in double brackets.")
        return rules

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        if len(self.rules) > MAX_RULES:
            raise ConfigError(f"has {len(self.rules):,} rules; the limit is {MAX_RULES:,}.")
        if problems := list(self._clashes()):
            raise ConfigError("\n".join(problems))
        return self

    def _clashes(self) -> Iterator[str]:
        own = {self.queue, unmatched_queue(self.queue), *map(held_queue, self.targets)}
        first: dict[str, int] = {}
        for position, rule in enumerate(self.rules):
            if (other := first.setdefault(rule.name, position)) != position:
                yield f"rules[{other}] and rules[{position}] are both named {rule.name!r}. Give each a name."
            if rule.target in own:
                yield f"rules[{position}].target is {rule.target!r}, a queue of the bus itself. Pick another."
