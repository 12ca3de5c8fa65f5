"""How `headrace dlq` prints letters, groups and its progress."""

import sys
from datetime import datetime
from textwrap import indent
from typing import Any

import click

from headrace.amqp.scan import Progress
from headrace.core import headers as names
from headrace.core.text import printable, shorten
from headrace.core.timing import Throttle
from headrace.operations.letters import Brief, Letter
from headrace.operations.summary import Group, Summary

_SHOWN_BYTES = 4000
_SHOWN_GROUPS = 20
_NO_ERROR = "(no error was recorded)"


class ProgressLine:
    """A count on stderr that overwrites itself, if that is a terminal. The next output overwrites it too."""

    def __init__(self) -> None:
        self._drawing = Throttle(0.2)

    def show(self, progress: Progress) -> None:
        if progress.is_waiting:
            click.echo("Another command is reading these dead letters. Waiting for it to end.", err=True)
        else:
            self.count(progress.seen, progress.total, is_last=progress.is_over)

    def count(self, done: int, total: int, *, is_last: bool = False) -> None:
        is_last = is_last or done == total
        if sys.stderr.isatty() and (is_last or self._drawing.is_due()):
            click.echo("\x1b[K" + ("" if is_last else f"{done:,} of {total:,}\r"), err=True, nl=False)


def brief_of(letter: Letter | Brief) -> dict[str, Any]:
    return {
        "id": letter.id,
        "failed_at": _time(letter.failed_at),
        "reason": letter.reason,
        "error": letter.error,
        "attempts": letter.attempts,
        "routing_key": letter.routing_key,
        "size": letter.size,
        "group": letter.group,
    }


def details_of(letter: Letter) -> dict[str, Any]:
    encoding, body = letter.body_as_text()
    more = {"body_encoding": encoding, "headers": letter.plain_headers(), "traceback": letter.traceback}
    return brief_of(letter) | more | {"body": body}


def as_text(letter: Letter) -> str:
    details = details_of(letter)
    body, headers, trace = details.pop("body"), details.pop("headers"), details.pop("traceback")
    blocks = {"body": shorten(body, _SHOWN_BYTES)}
    if trace:
        blocks["traceback"] = headers.pop(names.TRACEBACK).rstrip()
    fields = (*details.items(), *((f"header {name}", value) for name, value in headers.items()))
    lines = [printable(f"{name}: {'-' if value is None else value}") for name, value in fields]
    lines += [f"{name}:\n{indent(printable(text, keep_lines=True), '  ')}" for name, text in blocks.items()]
    return "\n".join([*lines, "\n"])


def as_json_group(group: Group) -> dict[str, Any]:
    sample = group.letters[0]
    return {
        "id": group.id,
        "count": group.count,
        "reason": group.reason,
        "error": group.error or _NO_ERROR,
        "first_failed_at": _time(group.first_failed_at),
        "last_failed_at": _time(group.last_failed_at),
        "sample": brief_of(sample) | {"preview": sample.preview},
    }


def echo_groups(summary: Summary, total: int) -> None:
    groups = summary.groups
    for group in groups[:_SHOWN_GROUPS]:
        sample, first, last = group.letters[0], _time(group.first_failed_at), _time(group.last_failed_at)
        click.secho(printable(f"{group.count:>7,}  {shorten(group.error, 200) or _NO_ERROR}"), bold=True)
        for line in (
            f"group {group.id}, reason {group.reason}, first {first or '-'}, last {last or '-'}",
            f"sample {sample.id}: {shorten(sample.preview, 80)}",
        ):
            click.echo(" " * 9 + printable(line))
        click.echo()
    if rest := summary.count - sum(group.count for group in groups[:_SHOWN_GROUPS]):
        click.echo(f"{rest:>7,}  in smaller groups, which --json lists.\n")
    amount = "1 group" if len(groups) == 1 else f"{len(groups):,} groups"
    click.echo(f"{summary.count:,} of {total:,} dead letters, in {amount}.")
    if groups:
        click.echo("To act on one, pass --group and its id to show, redrive, purge or export.")


def _time(moment: datetime | None) -> str | None:
    return moment.isoformat(timespec="seconds") if moment else None
