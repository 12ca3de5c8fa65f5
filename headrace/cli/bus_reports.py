"""The bus's reports as plain lines, which read the same at a terminal, in a CI log and in a review."""

from dataclasses import asdict
from itertools import islice

import click

from headrace.bus.reports import Check, Diff
from headrace.cli.tables import echo_table
from headrace.core.text import printable

_MOST_TYPES_SHOWN = 20


def echo_check(report: Check) -> None:
    click.echo(
        f"{report.events:,} events make {report.deliveries:,} deliveries: {report.unmatched:,} unmatched, "
        f"{report.single_target:,} with one target, {report.multi_target:,} with several.\n"
    )
    echo_table(
        ("target", "deliveries"), [{"target": name, "deliveries": n} for name, n in report.targets.items()]
    )
    click.echo()
    rows = [asdict(rule) | {"rule": rule.name, "saved_by_filter": rule.saved} for rule in report.rules]
    echo_table(("rule", "pattern_matches", "matches", "saved_by_filter"), rows)
    if report.unmatched:
        click.echo("\nUnmatched:")
        _echo_types(report.unmatched_types, "")
    if report.unusable_fields:
        click.echo("\nEvents whose field is missing, or of another type than the rules test:")
        _echo_types(report.unusable_fields, "")
    if report.never_matched:
        click.echo("\nRules that never matched:")
        for name in report.never_matched:
            click.echo(f"  {printable(name)}")
    if covered := [rule for rule in report.rules if rule.covered_by]:
        click.echo("\nRules that add nothing:")
        for rule in covered:
            click.echo(f"  {rule.name!r} is covered by {rule.covered_by!r}")


def echo_diff(report: Diff) -> None:
    click.echo(
        f"Of {report.events:,} events: deliveries {report.old.deliveries:,} → {report.new.deliveries:,}, "
        f"unmatched {report.old.unmatched:,} → {report.new.unmatched:,}."
    )
    unchanged = []
    for target, change in report.targets.items():
        if change.gained or change.lost:
            click.echo(f"\n{target}: {change.old:,} → {change.new:,}")
            _echo_types(change.gained, "+")
            _echo_types(change.lost, "-")
        else:
            unchanged.append(f"{target} ({change.new:,})")
    if report.newly_unmatched:
        click.echo("\nNo longer matched by any rule:")
        _echo_types(report.newly_unmatched, "")
    if unchanged:
        click.echo(f"\nUnchanged: {', '.join(unchanged)}.")


def _echo_types(counts: dict[str, int], sign: str) -> None:
    for name, events in islice(counts.items(), _MOST_TYPES_SHOWN):
        click.echo(f"  {f'{sign}{events:,}':>9}  {printable(name)}")
    if rest := sum(islice(counts.values(), _MOST_TYPES_SHOWN, None)):
        click.echo(f"  {f'{sign}{rest:,}':>9}  of rarer types, which --json lists")
