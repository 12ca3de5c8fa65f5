"""Jobs as text or JSON."""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click
from pydantic_core import to_json

from headrace.cli.options import echo_json
from headrace.cli.tables import echo_table
from headrace.core.text import printable, shorten

if TYPE_CHECKING:
    from headrace.jobs import Job

_LISTED = ("id", "queue", "state", "attempts", "run_at", "last_error")
_OPTIONS = ("priority", "headers", "after")  # shown only where they were given
_JSON = ("payload", "result", "progress", "headers", "after")


def echo_job(job: "Job", as_json: bool) -> None:
    if as_json:
        echo_json(_report(job))
        return
    for name, value in _report(job).items():
        if value is not None and (value or name not in _OPTIONS):
            text = json.dumps(value, ensure_ascii=False) if name in _JSON else str(value)
            click.echo(f"{name.replace('_', ' '):<12} {printable(text)}")


def echo_jobs(jobs: list["Job"], as_json: bool) -> None:
    reports = [_report(job) for job in jobs]
    if as_json:
        echo_json(reports)
    elif reports:
        echo_table(_LISTED, [r | {"last_error": shorten(r["last_error"] or "-", 80)} for r in reports])
    else:
        click.echo("No jobs.")


def _report(job: "Job") -> dict[str, Any]:
    """JSON has no infinity, which is how a payload's 1e999 reads."""
    report: dict[str, Any] = json.loads(to_json(job, inf_nan_mode="strings"))
    for name, value in vars(job).items():
        if isinstance(value, datetime):
            report[name] = value.astimezone(UTC).isoformat(timespec="milliseconds")
    return report
