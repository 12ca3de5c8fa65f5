"""`headrace status`: where each queue's messages are."""

import asyncio
from dataclasses import asdict
from pathlib import Path

import click

from headrace.cli.options import config_option, echo_json, json_option, warn
from headrace.cli.tables import echo_table
from headrace.config import Config
from headrace.core.errors import HeadraceError
from headrace.operations.status import statuses

_COUNTS = ("waiting", "active", "delayed", "suspect", "dead", "consumers")


@click.command("status")
@click.argument("queues", metavar="[QUEUE]...", nargs=-1)
@config_option
@json_option
def command(queues: tuple[str, ...], config_path: Path | None, as_json: bool) -> None:
    """Count the waiting, active, delayed and dead messages, and the consumers, of each queue.

    Without a name, it shows the config's queues, or else all that Headrace declared.

    \b
    Example:
      headrace status orders
    """
    found, warnings = asyncio.run(statuses(Config.load(config_path), queues))
    rows = [asdict(status) for status in found]
    if as_json:
        echo_json({"queues": rows})
    else:
        columns = ("queue", *_COUNTS, *(["blocked"] if any("blocked" in row for row in rows) else []))
        echo_table(columns, [{"blocked": 0} | row for row in rows if row["exists"] is not False])
    for warning in warnings:
        warn(warning)
    if missing := [repr(status.queue) for status in found if status.exists is False]:
        raise HeadraceError(
            f"The broker has no queue {', '.join(missing)}. A worker declares it at its start."
        )
