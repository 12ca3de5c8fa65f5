"""Python values as message bodies. There is no envelope, so a program in any language can read them."""

from pydantic_core import PydanticSerializationError, to_json


class Json(bytes):
    """A body that is JSON already."""


def encode_body(body: object) -> tuple[bytes, str]:
    """The bytes and their content type: bytes as they are, `str` as UTF-8, anything else as JSON."""
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body), "application/json" if isinstance(body, Json) else "application/octet-stream"
    if isinstance(body, str):
        return body.encode(), "text/plain"
    try:
        return to_json(body, by_alias=True, inf_nan_mode="strings"), "application/json"
    except PydanticSerializationError as error:
        raise TypeError(f"A body is bytes, text, a pydantic model or JSON data. {error}") from None
