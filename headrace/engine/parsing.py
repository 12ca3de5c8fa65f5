"""Turning a message's body into what a handler's annotation asks for."""

from collections.abc import Callable
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from headrace.core.encodings import expand, read_text, unknown_encoding
from headrace.core.message import Message
from headrace.core.verdicts import InvalidBody, Retry
from headrace.engine.failures import describe
from headrace.engine.signatures import without_none

Parser = Callable[[Message], object]


def parser_for(hint: Any, decode: Callable[[bytes], object] | None, limit: int) -> Parser | None:
    """None if JSON cannot be read into `hint`. `limit` is the most that a compressed body may expand to."""
    if decode:
        return _decoding(decode, _adapter(hint), limit)
    if without_none(hint) is bytes:
        return lambda message: message.body
    if without_none(hint) is str:
        return lambda message: _text(message, limit)
    adapter = _adapter(hint)
    return _json(adapter, limit) if adapter else None


def _adapter(hint: Any) -> TypeAdapter[Any] | None:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(hint)
        return adapter if callable(adapter.validator.validate_json) else None  # raises if it is incomplete
    except PydanticUserError:
        return None


def _text(message: Message, limit: int) -> str:
    return read_text(message.body, message.content_encoding, message.content_type, limit)


def _json(adapter: TypeAdapter[Any], limit: int) -> Parser:
    validate = adapter.validator.validate_json

    def parse(message: Message) -> object:
        body = message.body
        # JSON in ASCII is neither compressed nor changed by a character set, so most bodies need no look
        # at their properties.
        if body.isascii():
            try:
                return validate(body)
            except ValidationError as error:
                if not _is_syntax(error):
                    raise InvalidBody(_summary(error)) from None
        try:
            return validate(_text(message, limit))
        except ValidationError as error:
            advice = _why_not_json(message) if _is_syntax(error) else ""
            raise InvalidBody(_summary(error) + advice) from None

    return parse


def _decoding(decode: Callable[[bytes], object], adapter: TypeAdapter[Any] | None, limit: int) -> Parser:
    """A type that pydantic does not know, such as a protobuf class, is left to `decode` alone."""

    def parse(message: Message) -> object:
        body = expand(message.body, message.content_encoding, limit)
        try:
            value = decode(body)
        except Retry:  # as when a schema registry is down
            raise
        except Exception as error:
            advice = unknown_encoding(message.content_encoding)
            raise InvalidBody(f"cannot be decoded: {describe(error)}{advice}") from error
        try:
            return adapter.validate_python(value) if adapter else value
        except ValidationError as error:
            raise InvalidBody(_summary(error)) from None

    return parse


def _why_not_json(message: Message) -> str:
    if advice := unknown_encoding(message.content_encoding):
        return advice
    if message.content_type == "text/plain":
        return ". It was sent as plain text, as a str is, and only a handler that takes str reads that."
    return ""


def _is_syntax(error: ValidationError) -> bool:
    return error.error_count() == 1 and error.errors(include_url=False)[0]["type"] == "json_invalid"


def _summary(error: ValidationError) -> str:
    """The problems without the values, which may be personal data."""
    problems = error.errors(include_url=False, include_input=False, include_context=False)[:10]
    return "; ".join(f"{'.'.join(map(str, each['loc'])) or 'body'}: {each['msg']}" for each in problems)
