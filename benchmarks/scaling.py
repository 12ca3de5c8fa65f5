"""The measured rule and `headrace plan` on recorded traffic, in the planner's model.

python -m benchmarks.scaling follow TRACE.csv...     the last week, at several true handler times
python -m benchmarks.scaling next-day TRACE.csv...   each day's plan, tried on the day after
"""

import math
from dataclasses import replace
from itertools import pairwise

import click

from headrace.config import Config
from headrace.planner.deployment import Deployment
from headrace.planner.search import Search
from headrace.scenarios import load

DAY = 86_400
traces = click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))


def deployment(**scaling: object) -> Deployment:
    return Deployment.of(Config(queues={"orders": {"scaling": {"startup_time": "10s", **scaling}}}), None)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@traces
def follow(paths: tuple[str, ...]) -> None:
    for path in paths:
        trace = load(path)
        week = trace.between(max(0, trace.duration - 7 * DAY), trace.duration)
        for seconds in (0.025, 0.1, 0.2):
            scenario = replace(week, handler_times=((seconds, 1.0),))
            per_pod = deployment().pod(scenario).throughput
            ideal = sum(
                (end - start) * max(1, math.ceil(rate / per_pod)) for start, end, rate in week.stretches
            )
            for mode in ("measured", "fixed"):
                planned = deployment(mode=mode, max_replicas=120, scale_down_after="30s")
                trial = Search(planned, [scenario]).with_settings({})
                cost = trial.pod_hours * 3600 / ideal
                click.echo(
                    f"{trace.name} at {seconds * 1000:g}ms, {mode}: {cost:.2f} times "
                    f"the ideal, {trial.pod_starts:,} pod starts, longest wait {trial.max_wait:.0f}s"
                )


@main.command()
@click.option("--mode", type=click.Choice(["fixed", "measured"]), default="fixed")
@traces
def next_day(paths: tuple[str, ...], mode: str) -> None:
    planned = deployment(mode=mode, max_replicas=60)
    for path in paths:
        trace = load(path)
        days = [trace.between(at * DAY, (at + 1) * DAY) for at in range(int(trace.duration // DAY))]
        waits = []
        for today, tomorrow in pairwise(days):
            if best := Search(planned, [today]).plan().best:
                waits.append(Search(planned, [tomorrow]).with_settings(best.settings).max_wait)
        held = sum(wait <= planned.queue.scaling.max_wait for wait in waits)
        click.echo(
            f"{trace.name}: {held} of {len(waits)} plans held; longest wait {max(waits, default=0):.1f}s"
        )


if __name__ == "__main__":
    main()
