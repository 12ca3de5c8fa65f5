"""Python values as message bodies. There is no envelope, so a program in any language can read them."""

from pydantic_core import PydanticSerializationError, from_json, to_json

from headrace.core.round_trip import check_round_trip


class Json(bytes):
    """A body that is JSON already."""


def encode_body(body: object) -> tuple[bytes, str]:
    """The bytes and their content type: bytes as they are, `str` as UTF-8, anything else as JSON.

    Raises `ValueError` if a model in the body would be read back as something else.
    """
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body), "application/json" if isinstance(body, Json) else "application/octet-stream"
    if isinstance(body, str):
        return body.encode(), "text/plain"
    try:
        data = to_json(body, by_alias=True, inf_nan_mode="strings")
    except PydanticSerializationError as error:
        raise TypeError(f"A body is bytes, text, a pydantic model or JSON data. {error}") from None
    check_round_trip(body, data)
    return data, "application/json"


def decode_body(data: bytes, content_type: str | None) -> object:
    """The reverse of `encode_body`. What is not what its content type says stays bytes."""
    kind = (content_type or "").partition(";")[0].strip().lower()
    try:
        if kind == "application/json" or kind.endswith("+json"):
            return from_json(data.removeprefix(b"\xef\xbb\xbf"))
        return data.decode("utf-8-sig") if kind.startswith("text/") else data
    except ValueError:
        return data
