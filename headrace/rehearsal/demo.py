"""The demo's story: a burst, a fleet that grows to meet it, a worker stopped midway, and some failures."""

import asyncio
from collections.abc import Mapping
from typing import Protocol

from headrace.config import Config
from headrace.core.units import format_rate
from headrace.local import synthetic
from headrace.planner.deployment import Deployment
from headrace.publisher.bodies import generated
from headrace.publisher.ledger import Balance
from headrace.rehearsal.rehearsal import Rehearsal, open_rehearsal
from headrace.rehearsal.run import Reading
from headrace.rehearsal.script import Script
from headrace.scenarios import Scenario
from headrace.scenarios.model import Stretch

_BURST = Stretch(60, 210, 600)
_SCENARIO = Scenario("demo", (Stretch(0, 60, 100), _BURST, Stretch(210, 420, 100)))
_COMPRESS = 10
_EVICTION = 120
_BODY_BYTES = 1000
_QUEUE = {
    "message_size": _BODY_BYTES,
    "handler_time": "100ms",
    "timeout": "5s",
    "retry_delays": ["10s"],
    "scaling": {"max_replicas": 8, "target_utilization": 0.75, "scale_down_after": "1m"},
}


class View(Protocol):
    def say(self, text: str) -> None: ...

    def show(self, reading: Reading) -> None: ...


def demo_script(compress: float) -> Script:
    config = Config(pod={"cpus": 1, "memory": "256Mi"}, queues={"orders": _QUEUE})
    return Script(_SCENARIO, Deployment.of(config, None), _COMPRESS * compress)


async def run_demo(script: Script, broker: Mapping[str, str], view: View) -> Balance:
    bodies = generated(_BODY_BYTES, synthetic.failures)
    async with open_rehearsal(script, broker, bodies, _BODY_BYTES) as rehearsal:
        view.say(
            f"Starting workers with a computed prefetch of {script.prefetch.prefetch}, "
            f"good for {format_rate(script.pod.throughput)} each"
        )
        await rehearsal.prepare()
        view.say(
            f"Replaying {script.scenario.total / script.compress:,.0f} messages with a burst of "
            f"{format_rate(_BURST.rate)}. The autoscaler runs {script.compress:g} times faster than life"
        )
        view.say("Of every 500 messages, five fail once, one always fails and one is rejected")
        evicting = asyncio.create_task(_evict_a_worker(rehearsal, view, _EVICTION / script.compress))
        try:
            measured = await rehearsal.run(script.schedule(), view.show)
            await evicting
        finally:
            evicting.cancel()
        return measured.balance


async def _evict_a_worker(rehearsal: Rehearsal, view: View, after: float) -> None:
    await asyncio.sleep(after)
    worker = rehearsal.pods.evict()
    view.say(f"{worker.name} gets SIGTERM in mid-burst, and another takes its place")
    while worker.running:
        await asyncio.sleep(0.05)
    view.say(f"{worker.name} finished what it held and exited with code {worker.returncode}")
