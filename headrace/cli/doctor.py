"""`headrace doctor`: a live broker against the config."""

import sys
from dataclasses import asdict
from pathlib import Path

import click

from headrace.cli.exits import EXIT_FAILED
from headrace.cli.interrupts import run_async
from headrace.cli.options import config_option, echo_json, json_option
from headrace.config import Config
from headrace.core.text import printable
from headrace.operations.doctor import CHECKS, examine


@click.command("doctor")
@click.argument("queues", metavar="[QUEUE]...", nargs=-1)
@config_option
@json_option
def command(queues: tuple[str, ...], config_path: Path | None, as_json: bool) -> None:
    """Check the broker's version, permissions, policies, queues and health against the config.

    It also checks PostgreSQL and Redis where they are configured. It changes nothing, says what it
    could not see, and exits 1 if it finds an error.

    \b
    Example:
      headrace doctor
    """
    findings = run_async(examine(Config.load(config_path), queues))
    errors, warnings = (
        sum(each.severity == severity for each in findings) for severity in ("error", "warning")
    )
    if as_json:
        rows = [asdict(finding) | {"message": finding.message} for finding in findings]
        echo_json({"checks": list(CHECKS), "errors": errors, "warnings": warnings, "findings": rows})
    else:
        for finding in findings:
            click.echo(printable(f"{finding.severity}: {finding.problem} [{finding.check}]"))
            click.echo(f"  {printable(finding.consequence)}\n  {printable(finding.remedy)}")
        click.echo(f"\nErrors: {errors:,}. Warnings: {warnings:,}.")
    if errors:
        sys.exit(EXIT_FAILED)
