"""The numbers that follow from a config for one worker: prefetch, drain deadline and grace period."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from headrace.capacity.cgroup import Resources, resources
from headrace.config import Config
from headrace.config.problems import dotted
from headrace.config.queue import QueueConfig
from headrace.core.units import format_duration
from headrace.prefetch_calc.formula import Prefetch, calculate, memory_budget, share_budget

SETTLE_SECONDS = 5  # after the slowest handler, to store its retry and ack it
EXIT_SECONDS = 10  # after the drain, to close channels and leave the lifespan
KILL_MARGIN_SECONDS = 5


@dataclass(frozen=True)
class Sizing:
    """One queue's numbers."""

    prefetch: Prefetch
    drain_seconds: float
    grace_seconds: int


def pod_resources(config: Config, queues: Iterable[str] = ()) -> Resources:
    """The pod of a worker that serves `queues`, completed from the cgroup.

    Their own pod size applies if they all have the same. Otherwise the worker is sized by `[pod]`.
    """
    by_pod = {config.pod_of(queue): queue for queue in queues}
    queue = next(iter(by_pod.values())) if len(by_pod) == 1 else None
    return stated_over(resources(config.pod.cpus, config.pod.memory, given_by="[pod]"), config, queue)


def stated_over(pod: Resources, config: Config, queue: str | None) -> Resources:
    """`pod`, with what `[pod]` states put over it, and then what the queue's own table states."""
    tables = {"[pod]": config.pod}
    if queue is not None:
        tables[f"[{dotted(('queues', queue, 'pod'))}]"] = config.queue(queue).pod
    for source, stated in tables.items():
        if stated.cpus:
            pod = replace(pod, cpus=stated.cpus, cpus_source=source)
        if stated.memory:
            pod = replace(pod, memory=stated.memory, memory_source=source)
    return pod


def size_queues(config: Config, names: Iterable[str], pod: Resources) -> dict[str, Sizing]:
    """Size the queues of one worker, which share its memory budget."""
    queues = {name: config.queue(name) for name in names}

    def compute(name: str, budget: int | None = None) -> Prefetch:
        queue = queues[name]
        # One at a time keeps the order, and holding no other keeps a crash from counting against them.
        ordered = 1 if queue.single_active_consumer else None
        return calculate(
            workload=queue.workload,
            cpus=pod.cpus,
            memory=pod.memory,
            pool=queue.pool,
            message_size=queue.message_size,
            max_message_size=queue.max_message_size,
            rtt=config.broker.rtt,
            handler_time=queue.handler_time,
            concurrency=ordered or queue.concurrency,
            prefetch=queue.prefetch or ordered,
            budget=budget,
        )

    needs = {
        name: compute(name).prefetch * (queue.max_message_size or queue.message_size)
        for name, queue in queues.items()
    }
    shares = share_budget(memory_budget(pod.memory), needs)
    sizings = {}
    for name, queue in queues.items():
        drain = queue.timeout + SETTLE_SECONDS
        grace = math.ceil(max(2 * queue.timeout, drain + EXIT_SECONDS + KILL_MARGIN_SECONDS))
        sizings[name] = Sizing(
            _in_time(compute(name, shares[name]), queue, config.broker.consumer_timeout), drain, grace
        )
    return sizings


def _in_time(computed: Prefetch, queue: QueueConfig, consumer_timeout: float) -> Prefetch:
    """Hold no more than can end before the broker takes them back: its clock runs from the delivery.

    A computed prefetch allows for the slowest handlers, and one set by hand for typical ones.
    """
    spare = consumer_timeout - queue.longest_hold
    each = queue.handler_time if queue.prefetch else queue.longest_hold
    most = computed.concurrency * math.ceil(spare / each)
    for rate in filter(None, (queue.rate_limit, queue.fleet_rate_limit)):
        most = min(most, math.ceil(spare * rate))
    if most >= computed.prefetch:
        return computed
    why = f"Only {most:,} can end within the broker's consumer timeout of {format_duration(consumer_timeout)}"
    return replace(
        computed,
        prefetch=most,
        concurrency=min(computed.concurrency, most),
        limited_by="consumer_timeout",
        working=(*computed.working, why),
    )
