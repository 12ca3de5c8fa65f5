"""A client for the query API of Prometheus, and of the stores that copy it."""

import json
import ssl
from base64 import b64encode
from collections import defaultdict
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlencode

from yarl import URL

from headrace.core.errors import ConfigError, HeadraceError

# Prometheus refuses more than 11,000 points a series, and a query that loads too many samples.
_MAX_POINTS = 10_000
_MAX_RANGE_SECONDS = 86_400
_MAX_ANSWER_BYTES = 50_000_000
_TIMEOUT = 130  # a little more than the server's own limit on a query
_CONNECT_TIMEOUT = 10

Labels = tuple[tuple[str, str], ...]
Points = list[tuple[float, float]]


class Prometheus:
    """One server. Its login is in the URL, or is a bearer `token`, and never appears in a message."""

    def __init__(self, url: str, token: str | None = None) -> None:
        try:
            self._url = URL(url)
        except ValueError:
            self._url = URL()
        if self._url.scheme not in ("http", "https") or not self._url.host or "@" in self._url.raw_path_qs:
            raise ConfigError(
                "--prometheus takes a URL such as http://localhost:9090. Percent-encode a password."
            )
        self._headers = {}
        if self._url.user:
            login = f"{self._url.user}:{self._url.password or ''}".encode()
            self._headers["Authorization"] = f"Basic {b64encode(login).decode()}"
        elif token:
            if not (token.strip().isascii() and token.strip().isprintable()):
                raise ConfigError("PROMETHEUS_TOKEN holds characters that a token cannot have.")
            self._headers["Authorization"] = f"Bearer {token.strip()}"

    def __str__(self) -> str:
        return str(self._url.with_user(None).with_query(None).with_fragment(None))

    def samples(self, selector: str, time: float) -> dict[Labels, Points]:
        """The stored samples of a range selector such as `up[5m]`."""
        return self._get("query", query=selector, time=time)

    def over(self, query: str, start: float, end: float, step: float) -> dict[Labels, Points]:
        """The query's value at `start` and every `step` up to `end`, asked for in parts."""
        found: dict[Labels, Points] = defaultdict(list)
        points = max(1, min(_MAX_POINTS, int(_MAX_RANGE_SECONDS // step)))
        while start <= end:
            last = min(end, start + (points - 1) * step)
            for labels, part in self._get(
                "query_range", query=query, start=start, end=last, step=step
            ).items():
                found[labels] += part
            start += points * step
        return found

    def _get(self, endpoint: str, **parameters: str | float) -> dict[Labels, Points]:
        status, body = self._request(f"{endpoint}?{urlencode(parameters)}")
        if status in (401, 403):
            raise HeadraceError(
                f"Prometheus at {self} refused the login ({status}). "
                "Put a user and password in the URL, or a bearer token in PROMETHEUS_TOKEN."
            )
        try:
            answer: Any = json.loads(body)
            if answer["status"] != "success":
                raise HeadraceError(f"Prometheus at {self} refused a query: {answer['error']!s:.300}")
            return {
                tuple(series["metric"].items()): [(float(t), float(value)) for t, value in series["values"]]
                for series in answer["data"]["result"]
            }
        except (ValueError, LookupError, TypeError, AttributeError):
            raise HeadraceError(
                f"{self} answered {status}, and not as Prometheus does. Give the URL under which /api/v1 is."
            ) from None

    def _request(self, target: str) -> tuple[int, bytes]:
        # http.client follows no redirect and no proxy setting, so the login goes nowhere else.
        connect = HTTPSConnection if self._url.scheme == "https" else HTTPConnection
        client = connect(self._url.raw_host or "", self._url.port, timeout=_CONNECT_TIMEOUT)
        base = (
            self._url.raw_path.rstrip("/")
            .removesuffix("/graph")
            .removesuffix("/query")
            .removesuffix("/api/v1")
        )
        try:
            client.connect()
            client.sock.settimeout(_TIMEOUT)
            client.request("GET", f"{base}/api/v1/{target}", headers=self._headers)
            response = client.getresponse()
            return response.status, response.read(_MAX_ANSWER_BYTES)
        except ssl.SSLCertVerificationError as error:
            raise HeadraceError(
                f"The certificate of Prometheus at {self} was refused: {error.verify_message.rstrip('.')}. "
                "If a private authority signed it, name that authority's file in SSL_CERT_FILE."
            ) from None
        except (OSError, HTTPException) as error:
            raise HeadraceError(f"Prometheus at {self} gave no answer: {error}.") from None
        finally:
            client.close()
