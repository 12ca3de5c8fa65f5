"""The text of `broker.url`: a list of nodes, each with a login, a virtual host and query parameters."""

import re
from base64 import b64decode
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from headrace.core.errors import ConfigError, did_you_mean

SCHEMES = ("amqp", "amqps", "pyamqp")  # the last is Celery's name for the first
_DAY_MS = 86_400_000


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 12 and low <= int(text) <= high):
            raise ValueError(f"a whole number from {low:,} to {high:,}")
        return int(text)

    return parse


def _one_of(**choices: object) -> Callable[[str], object]:
    def parse(text: str) -> object:
        if text.lower() not in choices:
            raise ValueError(" or ".join(choices))
        return choices[text.lower()]

    return parse


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,5}(\.\d+)?", text) or not float(text):
        raise ValueError("a number of seconds above 0")
    return float(text)


def _certificates(text: str) -> str | bytes:
    try:
        data = b64decode(text.replace(" ", "+"), validate=True)
    except ValueError:
        raise ValueError("a certificate in base64") from None
    return data.decode("ascii", errors="ignore") if b"-----BEGIN" in data else data


_MECHANISM = _one_of(plain=False, amqplain=False, external=True)
_SWITCH = _one_of(**{"0": True, "1": False}, false=True, true=False)

# Each parameter's field of `Endpoint`, and its parser. RabbitMQ's names come first, then aio-pika's.
_GENERAL: dict[str, tuple[str, Callable[[str], object]]] = {
    "heartbeat": ("heartbeat", _whole(0, 65_534)),
    "connection_timeout": ("connect_timeout", lambda text: (_whole(0, _DAY_MS)(text) or _DAY_MS) / 1000),
    "channel_max": ("channel_max", _whole(0, 65_535)),
    "frame_max": ("frame_max", lambda text: 0 if text == "0" else _whole(8192, 2**31 - 1)(text)),
    "auth_mechanism": ("external", _MECHANISM),
    "auth": ("external", _MECHANISM),
    "timeout": ("connect_timeout", _seconds),
    "name": ("name", str),
}
_TLS: dict[str, tuple[str, Callable[[str], object]]] = {
    "cacertfile": ("ca_file", str),
    "certfile": ("cert_file", str),
    "keyfile": ("key_file", str),
    "password": ("key_password", str),
    "verify": ("verify", _one_of(verify_peer=True, verify_none=False)),
    "server_name_indication": ("server_name", lambda text: None if text == "disable" else text),
    "cafile": ("ca_file", str),
    "capath": ("ca_path", str),
    "cadata": ("ca_data", _certificates),
    "no_verify_ssl": ("verify", _SWITCH),
}
_PARAMETERS = _GENERAL | _TLS
_WITHOUT_EFFECT = {
    **dict.fromkeys(("reconnect_interval", "fail_fast"), "Headrace reconnects with a backoff of its own"),
    **dict.fromkeys(("interleave", "happy_eyeballs_delay"), "a host's addresses are tried in turn"),
    **dict.fromkeys(("fail_if_no_peer_cert", "depth"), "Python's TLS client has no such setting"),
}


def split(text: str) -> list[str]:
    """One URL per node, as written."""
    return re.split(r"[,;\s]\s*(?=(?:py)?amqps?://)", text.strip().removesuffix(";"), flags=re.IGNORECASE)


def vhost_of(node: SplitResult) -> str:
    return unquote(node.path[1:]) or "/"


def completed(urls: Sequence[str]) -> list[SplitResult]:
    """The nodes. One that leaves out its login, virtual host or parameters has those of the others."""
    nodes = [urlsplit(url) for url in urls]
    if any(re.search("[,;]", node.hostname or "") for node in nodes):
        raise ConfigError("has several hosts in one URL. Give each node a whole one: amqp://a/v,amqp://b/v.")
    if len(vhosts := {vhost_of(node) for node in nodes if node.path}) > 1:
        raise ConfigError(
            f"lists nodes with different virtual hosts ({', '.join(map(repr, sorted(vhosts)))}), so a "
            "failover would reach other queues. Give them all the same one."
        )
    logins = {node.netloc.rpartition("@")[0] for node in nodes}
    if "" in logins and len(logins) > 2:
        raise ConfigError("lists nodes with different logins, and one with none. Give that one its login.")
    path = next((node.path for node in nodes if node.path), "")
    query = next((node.query for node in nodes if node.query), "")
    login = f"{max(logins)}@".removeprefix("@")
    return [
        node._replace(
            netloc=node.netloc if "@" in node.netloc else login + node.netloc,
            path=path,
            query=node.query or query,
        )
        for node in nodes
    ]


def parameters(node: SplitResult) -> dict[str, Any]:
    """What the node's query sets, by the field names of `Endpoint`. Of two values, the first counts."""
    found: dict[str, Any] = {}
    for name, text in parse_qsl(node.query):
        if name in _PARAMETERS:
            field, parse = _PARAMETERS[name]
            try:
                found.setdefault(field, parse(text))
            except ValueError as error:
                raise ConfigError(f"has the parameter {name}, which must be {error}.") from None
    return found


def remarks(nodes: Sequence[SplitResult]) -> Iterator[str]:
    """What works, but perhaps not as its writer meant. No value is quoted, since it may be a secret."""
    if len({node.username for node in nodes}) > 1:
        yield "its nodes have different users, so the permissions depend on which node answers."
    for node in nodes:
        for name, _ in parse_qsl(node.query, keep_blank_values=True):
            if name in _WITHOUT_EFFECT:
                yield f"the parameter {name} has no effect: {_WITHOUT_EFFECT[name]}."
            elif name not in _PARAMETERS:
                yield f"the parameter {name!r:.40} is unknown, and ignored.{did_you_mean(name, _PARAMETERS)}"
            elif name in _TLS and node.scheme != "amqps":
                yield f"the parameter {name} has no effect, since amqp:// is not encrypted. Use amqps://."
        given = parameters(node)
        if given.get("verify") is False and node.scheme == "amqps":
            yield "the broker's certificate is not verified, so anyone on the path can pose as the broker."
        if given.get("heartbeat") == 0:
            yield "heartbeat=0 turns heartbeats off, so a broker that falls silent is never noticed."
