"""`headrace dlq`: dead letters."""

import asyncio
import base64
import json
import math
import tempfile
import threading
from collections.abc import Callable
from datetime import datetime
from functools import wraps
from pathlib import Path
from textwrap import indent
from typing import Any

import click

from headrace.cli.interrupts import run_async
from headrace.cli.options import DURATION, RATE, config_option, echo_json, json_option
from headrace.cli.tables import echo_table
from headrace.config import Config
from headrace.config.fields import check_queue_name
from headrace.core.errors import ConfigError, HeadraceError
from headrace.core.text import printable, shorten
from headrace.operations.dead_letters import DeadLetters
from headrace.operations.letters import Letter, Selection

_Command = Callable[..., None]
_SHOWN_BYTES = 4000
_SPOOL_BYTES = 2**20

dry_run_option = click.option("--dry-run", is_flag=True, help="Only count what would be affected.")


def selects(default_limit: int | None) -> Callable[[_Command], _Command]:
    """Gives a command its `letters`, from QUEUE and the filters."""

    def decorate(function: _Command) -> _Command:
        @click.argument("queue")
        @click.option("--id", "ids", multiple=True, metavar="ID", help="This id, as listed. May be repeated.")
        @click.option("--reason", metavar="WORD", help="This reason, as listed.")
        @click.option("--routing-key", metavar="KEY", help="This original routing key.")
        @click.option("--match", "text", metavar="TEXT", help="This text in the body or the error.")
        @click.option("--since", type=DURATION, help="Died within this time, such as 2h.")
        @click.option("--older-than", type=DURATION, help="Died longer ago than this.")
        @click.option(
            "--limit",
            type=click.IntRange(1),
            default=default_limit,
            show_default=True,
            metavar="N",
            help="At most N.",
        )
        @click.option(
            "--no-copies",
            is_flag=True,
            help="Give letters back as they are. Under a delivery-limit policy, that deletes them.",
        )
        @config_option
        @json_option
        @wraps(function)
        def command(
            queue: str, limit: int | None, no_copies: bool, config_path: Path | None, **options: Any
        ) -> None:
            config = Config.load(config_path)
            if config.queue(queue).source == "postgres":
                raise ConfigError(
                    f'Queue {queue!r} has source = "postgres", so it has failed jobs and no dead letters. '
                    "Use `headrace jobs list --state failed` and `headrace jobs retry`."
                )
            selection = Selection(**{name: options.pop(name) for name in Selection.__dataclass_fields__})
            if selection.text == "":
                raise click.BadParameter("is empty, which every message would match.", param_hint="--match")
            queue = check_queue_name(queue if queue in config.queues else queue.removesuffix(".dead"))
            function(DeadLetters(config, queue, selection, limit, copies=not no_copies), **options)

        return command

    return decorate


@click.group("dlq")
def command() -> None:
    """List, show, redrive or purge the dead letters of a work queue.

    \b
    Example:
      headrace dlq redrive orders --match TimeoutError --rate 50/s
    """


@command.command("list")
@selects(default_limit=100)
def list_(letters: DeadLetters, as_json: bool) -> None:
    """List dead letters, and leave them where they are.

    \b
    Example:
      headrace dlq list orders --since 2h
    """
    rows: list[dict[str, Any]] = []
    run_async(letters.read(lambda letter: rows.append(_summary(letter))))
    if as_json:
        echo_json({"total": letters.total, "messages": rows})
        return
    if rows:
        brief = [row | {"error": shorten(row["error"] or "", 100)} for row in rows]
        echo_table(("id", "failed_at", "reason", "attempts", "size", "error"), brief)
    click.echo(f"{len(rows):,} of {letters.total:,} dead letters.")


@command.command("show")
@selects(default_limit=1)
def show(letters: DeadLetters, as_json: bool) -> None:
    """Show dead letters with their headers and bodies. Only JSON has a long body whole.

    \b
    Example:
      headrace dlq show orders --id order-1042
    """
    # They wait in a file: together they may not fit in memory, and a pager must not hold the scan up.
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES, "w+", encoding="utf-8") as shown:

        def write(letter: Letter) -> None:
            if as_json:
                shown.write(",\n" if shown.tell() else "")
                shown.write(indent(json.dumps(_details(letter), indent=2), "    "))
            else:
                shown.write(_as_text(letter))

        if not run_async(letters.read(write)):
            raise HeadraceError(f"None of the {letters.total:,} dead letters matches.")
        shown.seek(0)
        click.echo(f'{{\n  "total": {letters.total},\n  "messages": [\n' if as_json else "", nl=False)
        while text := shown.read(_SPOOL_BYTES):
            click.echo(text, nl=False)
        click.echo("\n  ]\n}\n" if as_json else "", nl=False)


@command.command("redrive")
@selects(default_limit=None)
@click.option("--rate", type=RATE, help="At most this fast, such as 50/s.")
@dry_run_option
def redrive(letters: DeadLetters, rate: float | None, dry_run: bool, as_json: bool) -> None:
    """Send dead letters back to their queue, with all their attempts anew.

    \b
    Example:
      headrace dlq redrive orders --reason timeout --rate 50/s
    """
    if rate == 0:
        raise click.BadParameter("must be more than 0.", param_hint="--rate")
    moved = run_async(letters.read(id) if dry_run else letters.redrive(rate))
    _report("redriven", moved, letters, dry_run, as_json)


@command.command("purge")
@selects(default_limit=None)
@click.option("--yes", is_flag=True, help="Do not ask.")
@dry_run_option
def purge(letters: DeadLetters, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Delete dead letters for good, after asking.

    \b
    Example:
      headrace dlq purge orders --older-than 30d
    """

    async def confirm(count: int) -> bool:
        return await _ask(f"Delete {count:,} of {letters.total:,} dead letters for good?")

    deleted = run_async(letters.read(id) if dry_run else letters.purge(None if yes else confirm))
    if deleted is None:
        raise HeadraceError("Nothing was deleted. Answer y, or pass --yes.")
    _report("purged", deleted, letters, dry_run, as_json)


async def _ask(question: str) -> bool:
    """Heartbeats go on while the person thinks. Ctrl-C need not wait for a daemon thread."""
    loop = asyncio.get_running_loop()
    answer: asyncio.Future[bool] = loop.create_future()

    def ask() -> None:
        try:
            agreed = click.confirm(question, err=True)
        except click.Abort:
            agreed = False
        loop.call_soon_threadsafe(answer.set_result, agreed)

    threading.Thread(target=ask, daemon=True).start()
    return await answer


def _report(done: str, count: int, letters: DeadLetters, dry_run: bool, as_json: bool) -> None:
    if as_json:
        echo_json({"total": letters.total, "matched": count, done: 0 if dry_run else count})
    else:
        click.echo(f"{count:,} of {letters.total:,} dead letters {'would be ' if dry_run else ''}{done}.")


def _summary(letter: Letter) -> dict[str, Any]:
    return {
        "id": letter.id,
        "failed_at": letter.failed_at and letter.failed_at.isoformat(timespec="seconds"),
        "reason": letter.reason,
        "error": letter.error,
        "attempts": letter.attempts,
        "routing_key": letter.routing_key,
        "size": len(letter.message.body),
    }


def _details(letter: Letter) -> dict[str, Any]:
    try:
        encoding, body = "utf-8", letter.message.body.decode()
    except UnicodeDecodeError:
        encoding, body = "base64", base64.b64encode(letter.message.body).decode()
    headers = _plain(dict(letter.message.headers))
    return _summary(letter) | {"body_encoding": encoding, "headers": headers, "body": body}


def _as_text(letter: Letter) -> str:
    details = _details(letter)
    body, headers = details.pop("body"), details.pop("headers")
    fields = (*details.items(), *((f"header {name}", value) for name, value in headers.items()))
    lines = [printable(f"{name}: {'-' if value is None else value}") for name, value in fields]
    return "\n".join(
        [*lines, "body:", indent(printable(shorten(body, _SHOWN_BYTES), keep_lines=True), "  "), "\n"]
    )


def _plain(value: object) -> object:
    """A header value as JSON can hold it."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, datetime):
        return value.isoformat()
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or isinstance(value, str | int | None) else str(value)
