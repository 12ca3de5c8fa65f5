"""A user's function, and how a message becomes its arguments."""

import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from headrace.core.errors import ConfigError
from headrace.core.message import Message
from headrace.core.verdicts import InvalidBody

_Argument = Callable[[Message], object]


class Handler:
    """The parameter annotated `Message` gets the message, and the other one gets the body."""

    def __init__(self, function: Callable[..., Any], permanent: tuple[type[BaseException], ...] = ()) -> None:
        self.function = function
        self.permanent = permanent
        self.name: str = getattr(function, "__qualname__", type(function).__qualname__)
        target = function if inspect.isroutine(function) or hasattr(function, "func") else function.__call__  # type: ignore[operator]
        self.is_async = inspect.iscoroutinefunction(target)
        if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            raise ConfigError(f"Handler {self.name} is a generator, so calling it would do nothing.")
        self._positional: list[_Argument] = []
        self._keywords: dict[str, _Argument] = {}
        self._bind(getattr(target, "func", target))

    def call(self, message: Message) -> Any:
        """Validate the body and call the function. For an `async def`, the result is its coroutine."""
        arguments = [argument(message) for argument in self._positional]
        if self._keywords:
            return self.function(*arguments, **{name: get(message) for name, get in self._keywords.items()})
        return self.function(*arguments)

    def __reduce__(self) -> tuple[object, ...]:
        return Handler, (self.function, self.permanent)

    def _bind(self, annotated: Callable[..., Any]) -> None:
        try:
            hints = get_type_hints(annotated, include_extras=True)
        except NameError as error:
            raise ConfigError(f"Handler {self.name}: {error}. Define its types at module level.") from None
        bodies = []
        by_position = True
        for name, parameter in inspect.signature(self.function).parameters.items():
            hint = hints.get(name, Message if name == "message" else Any)
            optional = parameter.default is not parameter.empty and hint is not Message
            if optional or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                by_position = False
                continue
            if hint is not Message:
                bodies.append(name)
            argument = _whole if hint is Message else self._body_parser(name, hint)
            if by_position and parameter.kind is not parameter.KEYWORD_ONLY:
                self._positional.append(argument)
            else:
                self._keywords[name] = argument
        if len(bodies) > 1:
            raise ConfigError(
                f"Handler {self.name} has several body parameters ({', '.join(bodies)}). It takes one for "
                "the body and one annotated Message; put the fields in a pydantic model."
            )

    def _body_parser(self, name: str, hint: Any) -> _Argument:
        if hint is bytes:
            return _bytes
        if hint is str:
            return _text
        try:
            validate = TypeAdapter(hint).validator.validate_json
        except PydanticUserError:
            raise ConfigError(
                f"Handler {self.name}: pydantic cannot read JSON into {name}: {hint!r}. Use a model, "
                "a dataclass, dict, str or bytes."
            ) from None

        def parse(message: Message) -> object:
            try:
                return validate(message.body.removeprefix(b"\xef\xbb\xbf"))
            except ValidationError as error:
                raise InvalidBody(_summary(error)) from None

        return parse


def _whole(message: Message) -> Message:
    return message


def _bytes(message: Message) -> bytes:
    return message.body


def _text(message: Message) -> str:
    try:
        return message.body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidBody(f"not UTF-8: {error}") from None


def _summary(error: ValidationError) -> str:
    """The problems without the values, which may be personal data."""
    problems = error.errors(include_url=False, include_input=False, include_context=False)[:10]
    return "; ".join(f"{'.'.join(map(str, each['loc'])) or 'body'}: {each['msg']}" for each in problems)
