"""The work that every consumer does, and the meter that times it from inside the process."""

import gc
import json
import os
import sys
import threading
import time
from pathlib import Path

from pydantic import BaseModel

URL = os.environ.get("HEADRACE_BROKER__URL", "")
PREFETCH = int(os.environ.get("BENCH_PREFETCH", "200"))
COUNT = int(os.environ.get("BENCH_COUNT", "1"))
SEEDING = sys.argv[1:] == ["seed"]
WARM_UP = max(1, COUNT // 20)


class Order(BaseModel):
    id: int
    amount: int
    sent: float
    note: str


class Session:
    """What a dependency gives."""


def order(size: int = 1000, sent: float = 0) -> dict[str, object]:
    return {"id": 1, "amount": 250, "sent": sent, "note": "x" * (size - 50)}


class Meter:
    """Measures from the end of the warm-up to the last message, so start-up is left out."""

    def __init__(self) -> None:
        self._seen = 0
        self._lock = threading.Lock()
        self._latencies: list[float] = []

    def count(self, order: Order) -> None:
        if order.sent:
            self._latencies.append(time.time() - order.sent)
        with self._lock:
            self._seen += 1
            seen = self._seen
        if seen == WARM_UP:
            gc.freeze()  # as `headrace run` does, so that no peer pays for what one line would save
            self._start = time.time(), time.process_time()
        if seen == COUNT:
            self._report()

    def _report(self) -> None:
        measured = max(1, COUNT - WARM_UP)
        latencies = sorted(self._latencies[WARM_UP:]) or [0]
        result = {
            "rate": measured / max(time.time() - self._start[0], 1e-9),
            "cpu_us": (time.process_time() - self._start[1]) / measured * 1e6,
            "finished": time.time(),
            "p50_ms": latencies[len(latencies) // 2] * 1000,
            "p99_ms": latencies[len(latencies) * 99 // 100] * 1000,
        }
        Path("result.part").write_text(json.dumps(result))
        Path("result.part").rename("result.json")


meter = Meter()
