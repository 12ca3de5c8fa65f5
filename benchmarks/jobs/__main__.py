"""Run it from the checkout: python -m benchmarks.jobs"""

import tempfile
from pathlib import Path

import click

from benchmarks.jobs import costs, rates
from tests.support.postgres import Postgres

MEASUREMENTS = ("rate", "relayed", "start", "claim", "fan-in")


@click.command()
@click.argument("only", nargs=-1, type=click.Choice(MEASUREMENTS))
@click.option("--jobs", "count", type=click.IntRange(256, 100_000), default=5000, show_default=True)
@click.option("--finished", type=click.IntRange(0, 10**7), default=1_000_000, show_default=True)
@click.option("--venv", type=click.Path(path_type=Path), help="Keep procrastinate's venv here between runs.")
def main(only: tuple[str, ...], count: int, finished: int, venv: Path | None) -> None:
    """Measure jobs: all of the measurements, or only those named."""
    with tempfile.TemporaryDirectory() as folder, Postgres(durable=True) as postgres:
        measurements = {
            "rate": rates.without_broker(postgres, count, venv or Path(folder, "venv")),
            "relayed": rates.through_broker(postgres, count),
            "start": costs.start(postgres),
            "claim": costs.claim(postgres, finished),
            "fan-in": costs.fan_in(postgres),
        }
        for name in only or MEASUREMENTS:
            for line in measurements[name]:
                click.echo(line)


main()
