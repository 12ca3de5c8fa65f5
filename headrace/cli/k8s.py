"""`headrace k8s`: the manifests."""

import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from headrace.capacity.fleets import Fleet, plan_fleets
from headrace.cli.options import config_option, echo_json, json_option, warn
from headrace.config import Config
from headrace.core.text import printable
from headrace.manifests.folder import write_files
from headrace.manifests.names import MAX_LABEL, MAX_PREFIX
from headrace.manifests.pod_config import PodSetup
from headrace.manifests.site import Site


def _matching(
    pattern: str, wanted: str
) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    def check(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(pattern, value):
            raise click.BadParameter(f"{value!r:.100} is not {wanted}.")
        return value

    return check


@click.command("k8s")
@click.option(
    "--image",
    required=True,
    metavar="IMAGE",
    callback=_matching(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,500}", "an image such as example.com/shop:1.4"),
    help="The image that holds Headrace and your code.",
)
@click.option(
    "--output", required=True, type=click.Path(path_type=Path), metavar="DIR", help="The folder to write."
)
@click.option(
    "--app",
    default=Site.app,
    show_default=True,
    metavar="MODULE:ATTR",
    callback=_matching(r"[\w./][\w./-]*:[\w.]+", "MODULE:ATTR, such as app:worker"),
    help="What the pods pass to `headrace run`.",
)
@click.option(
    "--queue", "queues", multiple=True, metavar="NAME", help="Only this queue; repeatable. Default: all."
)
@click.option(
    "--name",
    default=Site.name,
    show_default=True,
    metavar="NAME",
    callback=_matching(
        rf"[a-z]([a-z0-9-]{{0,{MAX_PREFIX - 2}}}[a-z0-9])?",
        f"a name of up to {MAX_PREFIX} lower-case letters, digits and dashes that starts with a letter",
    ),
    help="The name of the ConfigMap and your Secret, and the start of every other.",
)
@click.option(
    "--namespace",
    metavar="NAME",
    callback=_matching(
        rf"[a-z0-9]([a-z0-9-]{{0,{MAX_LABEL - 2}}}[a-z0-9])?",
        f"a namespace of up to {MAX_LABEL} lower-case letters, digits and dashes",
    ),
    help="Where it all goes; alerts then look only there. Default: kubectl's, or `default` with --rabbitmq.",
)
@click.option(
    "--autoscaler",
    type=click.Choice(["keda", "hpa"], case_sensitive=False),
    default=Site.autoscaler,
    show_default=True,
    help="hpa is for clusters that have prometheus-adapter and no KEDA.",
)
@click.option(
    "--monitoring/--no-monitoring",
    default=True,
    help="The PodMonitor, alerts and dashboard, which need the Prometheus Operator. Default: on.",
)
@click.option("--rabbitmq", is_flag=True, help="Also a three-node broker, for the RabbitMQ Cluster Operator.")
@config_option
@json_option
def command(
    output: Path, queues: tuple[str, ...], config_path: Path | None, as_json: bool, **options: Any
) -> None:
    """Write a kustomize folder: for each queue a Deployment, its autoscaler and its alerts.

    It needs neither a broker nor your code, and writes no credentials.

    \b
    Example:
      headrace k8s --image example.com/shop:1.4 --output k8s
    """
    from headrace.manifests.kustomization import manifest_files

    config = Config.load(config_path)
    site = Site(**options)
    if site.rabbitmq and not site.namespace:
        site = replace(site, namespace="default")
    fleets = plan_fleets(config, queues)
    files = manifest_files(config, fleets, site)
    removed = write_files(output, files)
    keys = PodSetup(site, config).secret_keys
    warnings = _warnings(config, fleets, site)
    if as_json:
        secret = {"name": site.name, "keys": keys}
        echo_json({"files": sorted(files), "removed": removed, "secret": secret, "warnings": warnings})
        return
    for fleet in fleets:
        click.echo(f"{site.name_of(fleet)}: {_summary(fleet, site)}")
    if removed:
        click.echo(f"Removed {', '.join(removed)}. Delete their objects from the cluster too.")
    if keys:
        click.echo(f"The pods need a Secret named {site.name}, with the keys {', '.join(keys)}.")
    click.echo(
        printable(f"Wrote {len(files)} files. Apply them with: kubectl apply -k {shlex.quote(str(output))}")
    )
    for warning in warnings:
        warn(warning)


def _summary(fleet: Fleet, site: Site) -> str:
    least = max(fleet.scaling.min_replicas, site.autoscaler == "hpa")
    return (
        f"{least:,} to {fleet.scaling.max_replicas:,} pods, one per {fleet.scaling.depth_target:,} messages; "
        f"prefetch {fleet.sizing.prefetch.prefetch:,}; grace period {fleet.sizing.grace_seconds:,}s"
    )


def _warnings(config: Config, fleets: list[Fleet], site: Site) -> list[str]:
    warnings = [warning for fleet in fleets for warning in fleet.warnings]
    if site.autoscaler == "hpa":
        warnings += [
            f"{fleet.queue}: A plain HPA cannot scale to zero, so one pod stays."
            for fleet in fleets
            if not fleet.scaling.min_replicas
        ]
    if not config.metrics.enabled:
        warnings.append("metrics.enabled is false, but the probes need the endpoint: it is on in the pods.")
    return warnings
