"""Deciding what each parameter of a handler gets: the message, the body, or a provider's value."""

from collections.abc import Hashable, Sequence
from typing import Any, get_args, get_origin

from headrace.core.errors import ConfigError
from headrace.core.message import Message
from headrace.engine.handler import Handler, Layer
from headrace.engine.parsing import Parser, parser_for
from headrace.engine.signatures import EMPTY, Parameter, Unresolved, parameters_of
from headrace.engine.wiring import MESSAGE, MESSAGES, Providers

BODY = "body"


class Arguments:
    """`keys` has an entry for each parameter that gets a value. `parse` reads one message's body."""

    def __init__(self, handler: Handler, providers: Providers, max_expanded_size: int) -> None:
        self.parameters = parameters_of(handler.function)
        self.keys: dict[str, Hashable] = {}
        self.providers: list[Layer] = []
        self.parse: Parser | None = None
        self._handler = handler
        self._missing = providers.missing
        self._limit = max_expanded_size
        for parameter in self.parameters:
            if key := self._message_key(parameter):
                self.keys[parameter.name] = key
            elif provider := providers.find(parameter):
                self.keys[parameter.name] = provider
                self.providers.append(provider)
        if required := [each for each in self.parameters if each.is_required and each.name not in self.keys]:
            self._take_required(required)
        else:
            self._take_optional()

    @property
    def is_body_only(self) -> bool:
        """Whether the body is the one argument, and is passed first and by position."""
        first = self.parameters[0] if self.parameters else None
        return first is not None and first.by_position and self.keys == {first.name: BODY}

    def _message_key(self, parameter: Parameter) -> str | None:
        if not self._handler.batching:
            return MESSAGE if parameter.hint is Message else None
        if parameter.hint is Message:
            raise self._error(f"a batch has many messages, so write `{parameter.name}s: list[Message]`.")
        is_bare = parameter.hint is EMPTY and parameter.name == "messages"
        return MESSAGES if is_bare or _item(parameter.hint) is Message else None

    def _take_required(self, candidates: list[Parameter]) -> None:
        body, *others = sorted(candidates, key=lambda each: self._parser(each) is None)
        if others and self._parser(others[-1]) is None:
            raise self._error(self._missing(others[-1]))
        if others:
            names = ", ".join(map(str, candidates))
            raise ConfigError(
                f"Handler {self._handler.name} has several body parameters ({names}). "
                "Only one gets the body, and there is no provider for the others. Add them with "
                "@worker.provide, or put the fields in a pydantic model."
            )
        self.keys[body.name], self.parse = BODY, self._parser(body)
        if self.parse:
            return
        if isinstance(body.hint, Unresolved):
            raise self._error(self._missing(body))
        if self._handler.batching and _item(body.hint) is None:
            raise self._error(f"a batch is a list, as in `rows: list[Row]`, and {self._missing(body)}")
        raise self._error(
            f"pydantic cannot read JSON into `{body}`, and there is no provider for it. For the body, use a "
            "model, a dataclass, dict, str or bytes, or give decode=. For a dependency, use @worker.provide."
        )

    def _take_optional(self) -> None:
        """A leading `order: Order | None = None` is the body, or each message would be acked unread."""
        first = next(
            (each for each in self.parameters if self.keys.get(each.name) not in self.providers), None
        )
        if first is None or first.name in self.keys or first.default is not None or first.hint is EMPTY:
            return
        if parse := self._parser(first):
            self.keys[first.name] = BODY
            self.parse = lambda message: parse(message) if message.body else None
        elif isinstance(first.hint, Unresolved) and not {MESSAGE, MESSAGES} & {*self.keys.values()}:
            raise self._error(self._missing(first))

    def _parser(self, parameter: Parameter) -> Parser | None:
        hint, decode = parameter.hint, self._handler.decode
        if isinstance(hint, Unresolved) and not decode:
            return None
        if hint in (EMPTY, Any) or isinstance(hint, Unresolved):
            hint = Any
        elif self._handler.batching and (hint := _item(hint)) is None:
            return None
        return parser_for(hint, decode, self._limit)

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"Handler {self._handler.name}: {problem}")


def _item(hint: Any) -> Any:
    """`Click` for `list[Click]`, and None for what is not a list."""
    if (get_origin(hint) or hint) not in (list, Sequence):
        return None
    return next(iter(get_args(hint)), Any)
