"""The `[bus]` section alone, so that a check in CI needs none of the secrets that other sections name."""

from pathlib import Path

from headrace.config import Config, sources
from headrace.config.bus import BusConfig
from headrace.config.problems import InvalidConfig
from headrace.core.errors import ConfigError


def load_bus(file: Path | None, *, environment: bool) -> BusConfig:
    data, variables = sources.read(file, Config) if environment or not file else (sources.read_toml(file), {})
    try:
        return Config(
            **{key: data[key] for key in data if key == "bus" or key not in Config.model_fields}
        ).bus
    except InvalidConfig as error:
        raise InvalidConfig(error.problems, file, variables) from None


def require_rules(bus: BusConfig, file: Path | None) -> None:
    if not bus.rules:
        raise ConfigError(
            f"{file or 'There is no headrace.toml here'}: no rules. Add a [[bus.rules]] table with a pattern "
            "and a target, or pass --config."
        )
