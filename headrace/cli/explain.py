"""`headrace explain`: the chain from a workload to its autoscaler."""

import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

from headrace.capacity.fleets import Fleet, plan_fleets
from headrace.cli.options import config_option, echo_json, json_option, warn
from headrace.config import Config
from headrace.core.units import format_duration, format_rate, format_size


class _Step(NamedTuple):
    key: str
    label: str
    value: float | None
    shown: str
    reason: str


@click.command("explain")
@click.option(
    "--queue", "queues", multiple=True, metavar="NAME", help="Only this queue; repeatable. Default: all."
)
@config_option
@json_option
def command(queues: tuple[str, ...], config_path: Path | None, as_json: bool) -> None:
    """Show every number that follows from the config, and why.

    Each queue is sized for a pod of its own, as `headrace k8s` deploys it.

    \b
    Example:
      headrace explain --queue orders
    """
    fleets = plan_fleets(Config.load(config_path), queues)
    if as_json:
        echo_json({"queues": {fleet.queue: _report(fleet) for fleet in fleets}})
        return
    click.echo("\n\n".join("\n".join(_lines(fleet)) for fleet in fleets))
    for fleet in fleets:
        for warning in fleet.warnings:
            warn(warning)


def _report(fleet: Fleet) -> dict[str, object]:
    steps = _steps(fleet)
    return {step.key: step.value for step in steps} | {
        "reasons": {step.key: step.reason for step in steps},
        "declares": fleet.declares,
        "warnings": fleet.warnings,
    }


def _lines(fleet: Fleet) -> Iterator[str]:
    settings = fleet.settings
    yield click.style(fleet.queue, bold=True) + (
        f": {settings.workload} workload, {format_size(settings.message_size)} messages, typically "
        f"{format_duration(settings.handler_time)} and at most {format_duration(settings.timeout)}"
    )
    width = max(70, min(120, shutil.get_terminal_size().columns))
    for step in _steps(fleet):
        start = f"  {step.label:<17}{step.shown:>9}  "
        yield textwrap.fill(step.reason, width, initial_indent=start, subsequent_indent=" " * 30)
    yield f"  Declares: {', '.join(fleet.declares) or 'nothing'}"


def _steps(fleet: Fleet) -> list[_Step]:
    pod, sizing, prefetch = fleet.pod, fleet.sizing, fleet.sizing.prefetch
    drain, grace = sizing.drain_seconds, sizing.grace_seconds
    return [
        _Step("cpus", "CPUs", pod.cpus, f"{pod.cpus:g}", f"From {pod.cpus_source}."),
        _Step("memory", "Memory", pod.memory, format_size(pod.memory), f"From {pod.memory_source}."),
        _Step("prefetch", "Prefetch", prefetch.prefetch, f"{prefetch.prefetch:,}", fleet.prefetch_reason),
        _Step("concurrency", "Concurrency", prefetch.concurrency, f"{prefetch.concurrency:,}", _slots(fleet)),
        _Step("drain_seconds", "Drain", drain, format_duration(drain), fleet.drain_reason),
        _Step("grace_seconds", "Grace period", grace, f"{grace}s", fleet.grace_reason),
        *_scaling_steps(fleet),
    ]


def _slots(fleet: Fleet) -> str:
    if fleet.settings.single_active_consumer:
        return "One at a time keeps a single active consumer's order."
    if fleet.settings.concurrency:
        return "Set by concurrency, and at most the prefetch."
    if fleet.settings.workload == "cpu":
        return "One handler per CPU, rounded up, and at most the prefetch."
    return "As many handlers as the workload's rule allows, and at most the prefetch."


def _scaling_steps(fleet: Fleet) -> Iterator[_Step]:
    count = "{:,}".format
    fields = [
        ("throughput", "Throughput", format_rate),
        ("depth_target", "Backlog target", count),
        ("rate_target", "Arrival target", format_rate),
        ("min_replicas", "Fewest pods", count),
        ("max_replicas", "Most pods", count),
        ("scale_up_step", "Scale-up step", count),
        ("scale_down_after", "Scale-down wait", format_duration),
        ("fallback_replicas", "Fallback", count),
    ]
    if not fleet.scaling.min_replicas:
        fields += [
            ("polling_interval", "Polling", format_duration),
            ("cooldown", "Cooldown", format_duration),
        ]
    for field, label, show in fields:
        value = getattr(fleet.scaling, field)
        key = f"{field}_seconds" if show is format_duration else field
        yield _Step(key, label, value, "off" if value is None else show(value), fleet.scaling.reasons[field])
