"""The `HEADRACE` table of Django's settings. Django is never imported for it."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from headrace.config.problems import Location
from headrace.core.errors import ConfigError

NAME = "settings.HEADRACE"


def table() -> Mapping[str, Any]:
    """Empty unless this process has loaded Django's settings."""
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    found = getattr(settings, "HEADRACE", {}) if settings is not None and settings.configured else {}
    if not isinstance(found, Mapping):
        raise ConfigError(f'{NAME} must be a dict like headrace.toml, such as {{"broker": {{"url": ...}}}}.')
    return found


def fill_in(data: dict[str, Any], defaults: Mapping[str, Any], at: Location = ()) -> Iterator[Location]:
    """Copy into `data` what it does not set, and yield where each value went."""
    stated = set(data)
    for key, value in defaults.items():
        if isinstance(value, Mapping) and isinstance(data.setdefault(key, {}), dict):
            yield from fill_in(data[key], value, (*at, key))
        elif not stated & {key, str(key).removesuffix("_file")}:
            data[key] = value
            yield (*at, key)
