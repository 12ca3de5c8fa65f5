"""JSON objects from a stream: one a line, spread over lines, or in an array."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from headrace.core.errors import ConfigError

MAX_EVENT_CHARACTERS = 16 * 2**20  # RabbitMQ's default limit on a message
_CHUNK = 2**16
_LONGEST_TOKEN = 16  # -Infinity, or a pair of escapes
_BETWEEN = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their byte order marks
_decode = json.JSONDecoder().raw_decode


def read_json(file: TextIO) -> Iterator[tuple[int, dict[str, object]]]:
    """Each object, with the line on which it starts."""
    stream = _Stream(file)
    in_array = stream.peek() == "["
    stream.skip(in_array)
    while next_character := stream.peek():
        if next_character == "{":
            yield stream.line, stream.take()
        elif next_character == "]" and in_array:
            stream.skip(1)
            in_array = stream.peek() == "["
            stream.skip(in_array)
        else:
            raise ConfigError(f"line {stream.line}: {stream.rest_of_line!r} is not a JSON object.")
    if in_array:
        raise ConfigError(f"line {stream.line}: the array has no closing ], so the file may be cut short.")


def _may_be_cut_off(error: json.JSONDecodeError) -> bool:
    """Whether more text could mend it. Only a string is reported far from where the text ends."""
    return error.msg.startswith("Unterminated string") or len(error.doc) - error.pos < _LONGEST_TOKEN


class _Stream:
    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file = file
        self._text = ""
        self._position = 0

    @property
    def rest_of_line(self) -> str:
        return self._text[self._position : self._position + 80].partition("\n")[0]

    def peek(self) -> str:
        """The next character that is not a separator, or nothing at the end."""
        while True:
            between = _BETWEEN.match(self._text, self._position)
            self.skip(len(between[0]) if between else 0)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, count: int) -> None:
        self.line += self._text.count("\n", self._position, self._position + count)
        self._position += count

    def take(self) -> dict[str, object]:
        while True:
            try:
                event, end = _decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if not (_may_be_cut_off(error) and self._read_more()):
                    raise self._invalid(error) from None
            except (RecursionError, ValueError):
                raise ConfigError(f"line {self.line}: a value is too long or too deeply nested.") from None
            else:
                self.skip(end - self._position)
                return dict(event)

    def _invalid(self, error: json.JSONDecodeError) -> ConfigError:
        further = self._text.count("\n", self._position, error.pos)
        place = f" on line {self.line + further}" if further else ""
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        return ConfigError(f"line {self.line}: not valid JSON ({problem}{place}): {self.rest_of_line!r}")

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        if held >= MAX_EVENT_CHARACTERS:
            raise ConfigError(f"line {self.line}: an event is over {MAX_EVENT_CHARACTERS:,} characters long.")
        if more := self._file.read(min(max(_CHUNK, held), MAX_EVENT_CHARACTERS - held)):
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
