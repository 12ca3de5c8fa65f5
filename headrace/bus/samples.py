"""Events from a file, one at a time: JSON Lines, a JSON array or CSV, told apart by their content."""

import codecs
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO, cast

from headrace.bus.csv_events import read_csv
from headrace.bus.json_events import read_json
from headrace.config.bus import type_in
from headrace.core.errors import ConfigError, did_you_mean

_SNIFFED_BYTES = 4096


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", errors="replace"), error.end


codecs.register_error("headrace.cp1252", _as_windows_1252)


@dataclass
class Sample:
    """Iterate inside `with sample.open()`, which adds the file and line to any `ConfigError`."""

    path: Path
    type_field: str
    fields: Sequence[str] = ()  # those that rules test
    untyped: int = field(default=0, init=False)
    first_untyped_line: int = field(default=0, init=False)
    _line: int = field(default=0, init=False)

    @contextmanager
    def open(self) -> Iterator[Iterator[tuple[str | None, object]]]:
        """Each event's type, or None, and its body."""
        name = "standard input" if str(self.path) == "-" else self.path
        try:
            with sys.stdin.buffer if str(self.path) == "-" else self.path.open("rb") as file:
                # A second buffer, since a peek at a pipe shows only what the first write held.
                yield self._events(io.BufferedReader(cast("io.RawIOBase", file)))
        except OSError as error:
            raise ConfigError(f"{name}: cannot read it: {error.strerror}.") from None
        except ConfigError as error:
            raise ConfigError(f"{name}: {f'line {self._line}: ' if self._line else ''}{error}") from None

    def _events(self, file: io.BufferedReader) -> Iterator[tuple[str | None, object]]:
        events = 0
        keys: list[str] = []
        for line, body in self._bodies(file):
            events += 1
            event_type = type_in(body, self.type_field)
            if event_type is None:
                self.untyped += 1
                if self.untyped == 1:
                    self.first_untyped_line, keys = line, list(body)
            self._line = line
            yield event_type, body
            self._line = 0
        if not events:
            raise ConfigError("has no events.")
        if self.untyped == events:
            raise ConfigError(
                f"no event has a type, as text in the field {self.type_field!r}. The one on line "
                f"{self.first_untyped_line} has {keys!r:.300}. Name the field with --type-field."
                + did_you_mean(self.type_field, [key for key in keys if key != self.type_field])
            )

    def _bodies(self, file: io.BufferedReader) -> Iterator[tuple[int, dict[str, object]]]:
        head = file.peek(_SNIFFED_BYTES)[:_SNIFFED_BYTES]
        encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        start = head.decode(encoding, errors="replace").lstrip()
        if "\0" in start or head.startswith((b"\x1f\x8b", b"PK\x03\x04")):
            raise ConfigError("not a text file. Unpack it, or save it as UTF-8 JSON or CSV.")
        text: TextIO = io.TextIOWrapper(file, encoding, errors="headrace.cp1252")
        if start[:1] in "[{" or self.path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
            return read_json(text)
        return read_csv(text, self.type_field, self.fields)
