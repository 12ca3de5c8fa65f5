"""The management API, for what AMQP cannot tell: unacked counts, arguments and policies."""

import asyncio
import json
from base64 import b64encode
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import quote

from yarl import URL

from headrace.amqp.link import node_urls, tls_context
from headrace.config.broker import BrokerConfig
from headrace.core.errors import BrokerError

_STANDARD = {5672: ("http", 15672), 5671: ("https", 15671)}
_TIMEOUT = 5


async def get(broker: BrokerConfig, *path: str) -> Any:
    """GET /api/PATH, with each part escaped. Raises `BrokerError` if there is no usable answer."""
    return await asyncio.to_thread(_get, broker, "/".join(quote(part, safe="") for part in path))


def _get(broker: BrokerConfig, path: str) -> Any:
    node = node_urls(broker)[0]
    if broker.management_url:
        base = URL(broker.management_url)
    elif node.port in _STANDARD:
        base = URL.build(scheme=_STANDARD[node.port][0], host=node.host or "", port=_STANDARD[node.port][1])
    else:
        raise BrokerError("broker.management_url is not set")
    host = base.host or ""
    # http.client follows no redirect and no proxy setting, so the login goes nowhere else.
    if base.scheme == "https":
        client: HTTPConnection = HTTPSConnection(
            host, base.port, timeout=_TIMEOUT, context=tls_context(broker)
        )
    else:
        client = HTTPConnection(host, base.port, timeout=_TIMEOUT)
    login = b64encode(f"{node.user}:{node.password}".encode()).decode()
    try:
        client.request(
            "GET", f"{base.raw_path.rstrip('/')}/api/{path}", headers={"Authorization": f"Basic {login}"}
        )
        response = client.getresponse()
        if response.status != 200:
            raise BrokerError(f"the management API at {base} answered {response.status} {response.reason}")
        return json.load(response)
    except (OSError, HTTPException, ValueError) as error:
        raise BrokerError(f"the management API at {base} gave no answer ({error})") from None
    finally:
        client.close()
