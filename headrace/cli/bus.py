"""`headrace bus`: check, compare and run event rules."""

from dataclasses import asdict
from pathlib import Path

import click

from headrace.bus import reports
from headrace.bus.loading import load_bus, require_rules
from headrace.bus.matching import Matcher
from headrace.bus.samples import Sample
from headrace.cli.bus_reports import echo_check, echo_diff
from headrace.cli.options import config_option, echo_json, json_option, warn
from headrace.config import Config
from headrace.config.bus import held_queue
from headrace.config.sources import find_file
from headrace.core.errors import HeadraceError

_events_option = click.option(
    "--events",
    required=True,
    type=click.Path(path_type=Path, allow_dash=True),
    metavar="FILE",
    help="Sample events as JSON Lines, a JSON array or CSV; - is standard input.",
)
_type_field_option = click.option(
    "--type-field", metavar="NAME", help="The field that holds the type. Default: bus.type_field, or type."
)


@click.group("bus")
def command() -> None:
    """Check, compare and run the rules that send events to queues.

    \b
    Example:
      headrace bus check --events events.jsonl
    """


@command.command()
@_events_option
@_type_field_option
@click.option("--fail-on-unmatched", is_flag=True, help="Exit with 1 if an event matches no rule.")
@config_option
@json_option
def check(
    events: Path, type_field: str | None, fail_on_unmatched: bool, config_path: Path | None, as_json: bool
) -> None:
    """Count what the rules would do with some events. It needs no broker.

    \b
    Example:
      headrace bus check --events events.jsonl --fail-on-unmatched
    """
    file = find_file(config_path)
    bus = load_bus(file, environment=True)
    require_rules(bus, file)
    matcher = Matcher(bus.rules)
    sample = Sample(events, type_field or bus.type_field, matcher.fields)
    with sample.open() as stream:
        report = reports.check(matcher, stream)
    _warn_of_untyped(sample)
    if as_json:
        echo_json(asdict(report))
    else:
        echo_check(report)
    if fail_on_unmatched and report.unmatched:
        raise HeadraceError(f"No rule matches {report.unmatched:,} of the {report.events:,} events.")


@command.command()
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@_events_option
@_type_field_option
@json_option
def diff(old: Path, new: Path, events: Path, type_field: str | None, as_json: bool) -> None:
    """Show which targets gain or lose which events from one config file to another. It needs no broker.

    \b
    Example:
      headrace bus diff <(git show main:headrace.toml) headrace.toml --events events.jsonl
    """
    before, after = (load_bus(file, environment=False) for file in (old, new))
    if not before.rules:
        require_rules(after, new)
    if before.rules and before.type_field != after.type_field:
        warn(f"bus.type_field changes, which is not compared: both use {type_field or after.type_field!r}.")
    was, will_be = Matcher(before.rules), Matcher(after.rules)
    sample = Sample(events, type_field or after.type_field, [*was.fields, *will_be.fields])
    with sample.open() as stream:
        report = reports.diff(was, will_be, stream)
    _warn_of_untyped(sample)
    for target in sorted({*before.targets} - {*after.targets}):
        warn(f"{target} is no longer a target, so any copies in {held_queue(target)} will stay there.")
    if as_json:
        echo_json(asdict(report))
    else:
        echo_diff(report)


@command.command()
@config_option
def run(config_path: Path | None) -> None:
    """Route events until SIGTERM or Ctrl-C, then finish what is running and exit.

    \b
    Example:
      headrace bus run
    """
    from headrace.bus.router import router
    from headrace.cli.logs import set_up_logging
    from headrace.cli.serving import serve_worker

    config = Config.load(config_path)
    require_rules(config.bus, find_file(config_path))
    set_up_logging(config.log)
    serve_worker(router(config), config)


@command.command()
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Send only the oldest N.")
@config_option
@json_option
def redrive(limit: int | None, config_path: Path | None, as_json: bool) -> None:
    """Send the parked, unmatched events through the running router again.

    \b
    Example:
      headrace bus redrive --limit 100
    """
    from headrace.bus.redrive import redrive
    from headrace.cli.interrupts import run_async

    config = Config.load(config_path)
    moved = run_async(redrive(config, limit))
    if as_json:
        echo_json({"redriven": moved})
    else:
        click.echo(f"Events sent back to {config.bus.queue}: {moved:,}.")


def _warn_of_untyped(sample: Sample) -> None:
    if sample.untyped:
        warn(
            f"Events with no type in {sample.type_field!r} count as unmatched: {sample.untyped:,}, "
            f"the first on line {sample.first_untyped_line}."
        )
