"""The kinds of workload and their defaults, which the config and the prefetch calculator share."""

from typing import Literal

Workload = Literal["cpu", "io", "mixed"]

PROTOCOL_LIMIT = 65_535  # the largest prefetch that AMQP can state
DEFAULT_POOL = 20
DEFAULT_MESSAGE_SIZE = 8_000
