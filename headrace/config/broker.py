"""`[broker]`: where RabbitMQ is and how to log in."""

from pathlib import Path
from typing import Annotated, Self
from urllib.parse import SplitResult, urlsplit

from pydantic import BeforeValidator, FilePath, SecretStr, field_validator, model_validator

from headrace.config import broker_urls
from headrace.config.fields import Duration, PositiveDuration, Section
from headrace.core.errors import ConfigError

_Joined = BeforeValidator(lambda value: ",".join(map(str, value)) if isinstance(value, list) else value)


def check_url(url: str, schemes: tuple[str, ...], example: str) -> None:
    """Refuse a malformed URL without quoting it, since it may hold a password."""
    try:
        parts = urlsplit(url)
        sound = parts.scheme in schemes and parts.hostname and parts.port != 0
        sound = sound and "@" not in parts.path + parts.query + parts.fragment and "\\" not in parts.netloc
    except ValueError:
        sound = False
    if not sound:
        raise ConfigError(f"is not a URL like {example}. Percent-encode any / \\ ? # or @ in the password.")


class BrokerConfig(Section):
    url: Annotated[SecretStr, _Joined] = SecretStr("amqp://guest:guest@localhost/")
    """The broker, as `amqp://` or `amqps://USER:PASSWORD@HOST:PORT/VHOST`. For a cluster, a list of
    nodes, or their URLs separated by commas or semicolons. It takes
    [query parameters](broker.md#url-parameters)."""
    url_file: Path | None = None
    """A file that holds `url`. It is read again at each connection."""
    username: str | None = None
    """Replaces the user in `url`."""
    password: SecretStr | None = None
    """Replaces the password in `url`, and needs no escaping."""
    password_file: Path | None = None
    """A file that holds `password` or a token. It is read again at each connection, and a change is sent
    on open connections too."""
    ca_file: FilePath | None = None
    """PEM certificates to trust for `amqps://`, instead of the system's."""
    cert_file: FilePath | None = None
    """A PEM client certificate."""
    key_file: FilePath | None = None
    """The key of `cert_file`, if that does not hold it."""
    strict_certificates: bool = True
    """`false` accepts a certificate that only the stricter checks of Python 3.13 and later refuse. Its
    signature, dates and name are still verified."""
    management_url: str | None = None
    """The management API, which alone knows policies, unacked counts and other people's queue arguments.
    With the broker on a standard port, this is its host on 15672 (15671 with TLS)."""
    heartbeat: PositiveDuration = 15.0
    """A silent broker is given up after about three times this."""
    connect_timeout: PositiveDuration = 10.0
    """How long one node gets to accept a connection."""
    consumer_timeout: PositiveDuration = 1800.0
    """The broker's own `consumer_timeout`, if you changed it. Timeouts are checked against it."""
    rtt: Duration = 0.0
    """The time from an ack to the next delivery. Prefetch grows to cover it."""

    @property
    def nodes(self) -> list[str]:
        """One URL per node. They hold passwords."""
        return broker_urls.split(self.url.get_secret_value())

    @property
    def completed_nodes(self) -> list[SplitResult]:
        """The nodes, each with whatever it leaves to the others."""
        return broker_urls.completed(self.nodes)

    @property
    def vhost(self) -> str:
        return broker_urls.vhost_of(self.completed_nodes[0])

    @property
    def warnings(self) -> list[str]:
        return [f"broker.url: {each}" for each in dict.fromkeys(broker_urls.remarks(self.completed_nodes))]

    @field_validator("url")
    @classmethod
    def _check_nodes(cls, url: SecretStr) -> SecretStr:
        urls = broker_urls.split(url.get_secret_value())
        for each in urls:
            check_url(each, broker_urls.SCHEMES, "amqp://user:password@host:5672/vhost")
        for node in broker_urls.completed(urls):
            broker_urls.parameters(node)
        return url

    @field_validator("management_url")
    @classmethod
    def _check_management(cls, url: str | None) -> str | None:
        if url is not None:
            check_url(url, ("http", "https"), "http://host:15672")
            if urlsplit(url).username is not None:
                raise ConfigError("takes no user or password: the broker's are used.")
        return url

    @field_validator("heartbeat")
    @classmethod
    def _check_heartbeat(cls, seconds: float) -> float:
        if seconds % 1 or seconds > 3600:
            raise ConfigError("must be whole seconds, from 1s to 1h.")
        return seconds

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ConfigError("key_file needs cert_file.")
        plain = any(urlsplit(node).scheme != "amqps" for node in self.nodes)
        if plain and (self.ca_file or self.cert_file):
            raise ConfigError(
                "certificates are set, but url is amqp://, which is not encrypted. Use amqps://."
            )
        return self
