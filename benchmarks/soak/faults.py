"""The faults. Each is injected, recovered from and repaired before the next."""

import asyncio
import json
import time
from dataclasses import dataclass
from random import Random

from benchmarks.soak.load import Load
from headrace.core.errors import HeadraceError
from headrace.local.broker import LocalBroker
from headrace.local.workers import WorkerGroup
from headrace.publisher.ledger import Ledger
from tests.support.proxy import Proxy

# Of every 20 faults. A broker takes many seconds to start, so its faults are the rarer.
WEIGHTS = {"kill_worker": 6, "stop_worker": 5, "cut_connections": 6, "kill_leader": 2, "rolling_restart": 1}
RECOVERY_LIMIT = 120


def plan(count: int, kinds: list[str], random: Random) -> list[str]:
    """`count` faults in random order, with every kind among them if there is room."""
    rest = [kind for kind in kinds for _ in range(WEIGHTS[kind] - 1)]
    faults = ((kinds + rest) * count)[:count]
    random.shuffle(faults)
    return faults


@dataclass
class Faults:
    """Each kind of fault is a method, which returns the seconds that recovery took."""

    queue: str
    nodes: list[LocalBroker]
    proxies: list[Proxy]
    fleet: WorkerGroup
    load: Load
    ledger: Ledger
    random: Random

    async def kill_worker(self) -> float:
        """SIGKILL, and a replacement at once."""
        victim = self.random.choice(self.fleet.workers)
        victim.stopping = True
        victim.kill()
        self.fleet.start()
        return await self.recovery()

    async def stop_worker(self) -> float:
        """SIGTERM, and a replacement at once."""
        victim = self.random.choice(self.fleet.workers)
        victim.terminate()
        self.fleet.start()
        seconds = await self.recovery()
        if code := await asyncio.to_thread(victim.stop, RECOVERY_LIMIT):
            raise victim.failure(f"exited with code {code} after SIGTERM")
        return seconds

    async def cut_connections(self) -> float:
        """Every connection of the workers and the producer."""
        for proxy in self.proxies:
            proxy.cut()
        return await self.recovery()

    async def kill_leader(self) -> float:
        """SIGKILL for the node that leads the queue. It stays down until the rest have recovered."""
        leader = await asyncio.to_thread(self._leader)
        leader.kill()
        seconds = await self.recovery()
        await self._restart(leader)
        return seconds

    async def rolling_restart(self) -> float:
        """SIGTERM for each node in turn. Returns the longest of the recoveries."""
        longest = 0.0
        for node in self.random.sample(self.nodes, len(self.nodes)):
            since = time.monotonic()
            await asyncio.to_thread(node.stop)
            longest = max(longest, await self.recovery(since))
            await self._restart(node)
        return longest

    async def recovery(self, since: float | None = None) -> float:
        """The seconds until every worker has run a message that is published from now on."""
        since = since or time.monotonic()
        mark = self.load.newest
        while True:
            self.check_workers()
            self.ledger.read_journals()
            idle = [worker for worker in self.fleet.workers if self.ledger.newest.get(worker.pid, 0) <= mark]
            if not idle:
                return time.monotonic() - since
            if time.monotonic() - since > RECOVERY_LIMIT:
                sent = self.load.newest - mark
                raise idle[0].failure(
                    f"ran none of the {sent:,} messages sent in the last {RECOVERY_LIMIT} s"
                )
            await asyncio.sleep(0.05)

    def check_workers(self) -> None:
        for worker in self.fleet.started:
            if not worker.stopping and not worker.running:
                raise worker.failure(f"exited by itself with code {worker.returncode}")

    async def _restart(self, node: LocalBroker) -> None:
        node.start(wait=False)
        while node.running and not node.is_ready():
            await asyncio.sleep(0.2)
        node.wait_ready()  # raises if it failed

    def _leader(self) -> LocalBroker:
        for _ in range(10):
            status = self.nodes[0].ctl(
                "quorum_status", self.queue, "--formatter=json", tool="rabbitmq-queues"
            )
            states = {member["Node Name"]: member["Raft State"] for member in json.loads(status)}
            if len(states) != len(self.nodes):
                raise HeadraceError(f"The queue is not on every node: {states}.")
            for node in self.nodes:
                if states[node.node] == "leader":
                    return node
        raise HeadraceError(f"The queue has no leader: {states}.")
