"""A scenario by its built-in name, or from a user's file."""

import os
from pathlib import Path

from headrace.core.errors import ConfigError, did_you_mean
from headrace.scenarios.csv_form import read_series
from headrace.scenarios.model import Scenario
from headrace.scenarios.toml_form import read_scenario

_BUILT_IN = Path(__file__).parent / "builtin"


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load(source: str, *, replay_factor: float | None = None, column: str | None = None) -> Scenario:
    """A built-in scenario, a `.toml` file, or any other file as a table of time and rate."""
    names = built_in_names()
    path = _BUILT_IN / f"{source}.toml" if source in names else Path(source)
    if not os.path.exists(path):
        raise ConfigError(
            f"{source!r:.200} is neither a file nor a built-in scenario.{did_you_mean(source, names)} "
            f"Built in: {', '.join(names)}."
        )
    if path.suffix.lower() == ".toml":
        return read_scenario(path, source, replay_factor)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ConfigError(f"{path}: a workbook cannot be read. Export the sheet as CSV.")
    if replay_factor:
        raise ConfigError(f"{path}: has no outage, so a replay factor would change nothing.")
    return read_series(path, column)
