"""Users' values on their way into the database, which must never refuse one in mid-transaction."""

import os
import time
from uuid import UUID

from pydantic_core import from_json, to_json

from headrace.core.bodies import Json
from headrace.core.errors import ConfigError
from headrace.core.text import shorten
from headrace.core.units import format_size

MAX_JSON_BYTES = 1_000_000
MAX_KEY_BYTES = 1000  # two fit in an index entry


def json_text(value: object, what: str, *, limit: int = MAX_JSON_BYTES) -> str:
    """`value` as JSON that can be read back. A NUL becomes an escape, which the `json` type keeps."""
    try:
        data = value if isinstance(value, Json) else to_json(value, by_alias=True, inf_nan_mode="strings")
        if len(data) <= limit:
            from_json(data, allow_inf_nan=False)
            return data.decode()
    except Exception as error:  # a serializer of the user's may raise anything
        raise ConfigError(f"{what} is not JSON: {shorten(str(error), 200).rstrip('.')}.") from None
    raise ConfigError(
        f"{what} is {format_size(len(data))} of JSON; the limit is {format_size(limit)}. "
        "Store the data elsewhere and pass its address."
    )


def key_text(key: object, what: str) -> str:
    if isinstance(key, bool) or not isinstance(key, str | int | UUID):
        raise ConfigError(f"{what} is text, a whole number or a UUID, not {key!r:.80}.")
    text = str(key)
    if not text or "\0" in text or shorten(text, MAX_KEY_BYTES) != text:
        raise ConfigError(f"{what} is 1 to {MAX_KEY_BYTES:,} bytes of UTF-8 with no NUL, not {text!r:.80}.")
    return text


def new_id() -> UUID:
    """A version 7 UUID: ids sort by time, so new jobs share a few index pages."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 10**6)
    fraction = (nanoseconds << 12) // 10**6
    return UUID(
        int=milliseconds << 80 | 7 << 76 | fraction << 64 | 2 << 62 | int.from_bytes(os.urandom(8)) >> 2
    )


def parse_id(id: object) -> str | None:
    """None for what cannot be an id, such as a mistyped URL's."""
    try:
        return str(UUID(str(id).strip()))
    except ValueError:
        return None
