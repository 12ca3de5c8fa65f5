"""`[console]`: who may use the web console, and under which address."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, SecretStr, model_validator

from headrace.config.fields import Listed, Section
from headrace.core.errors import ConfigError

PORT = 9809


def check_prefix(prefix: str) -> str:
    """The prefix with one slash before it and none after."""
    if not re.fullmatch(r"(/[\w~-][\w.~-]*)*", path := f"/{prefix.strip('/')}".rstrip("/"), re.ASCII):
        raise ConfigError(f"{prefix!r:.80} is not a path such as /ops/headrace.")
    return path


def _check_host(host: str) -> str:
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*", host, re.ASCII):
        raise ConfigError(
            f"{host!r:.80} is not a host such as ops.example.com. Leave out the scheme, port and path."
        )
    return host.lower()


class ConsoleConfig(Section):
    username: str | None = None
    """The name that the console asks for. It needs a login on any address but loopback."""
    password: SecretStr | None = None
    """The password that it asks for."""
    password_file: Path | None = None
    """A file that holds `password`."""
    read_only: bool = False
    """Show everything, and change nothing."""
    allowed_hosts: Annotated[tuple[Annotated[str, AfterValidator(_check_host)], ...], Listed] = ()
    """The names under which browsers reach it, besides `localhost` and its own address."""
    prefix: Annotated[str, AfterValidator(check_prefix)] = ""
    """The path to serve under, such as `"/ops/headrace"`, behind a proxy that passes the whole path on."""

    @model_validator(mode="after")
    def _check_username(self) -> Self:
        if self.username and ":" in self.username:
            raise ConfigError("username cannot hold a colon, which a browser's login uses as a separator.")
        return self
