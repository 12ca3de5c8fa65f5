"""The permissions that a worker needs, from its config."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, get_args

from headrace.config import topology
from headrace.config.bus import held_queue
from headrace.config.root import Config
from headrace.config.topology import Topology

Access = Literal["configure", "write", "read"]
ACCESSES: tuple[Access, ...] = get_args(Access)

DEFAULT_EXCHANGE = "amq.default"  # as permissions name it
ANY_READER = "0" * 12  # stands for the random ending of a queue in which reports are read

# Names whose ending is random, or changes with `retry_delays`, and the pattern for all of their kind.
_FAMILIES = {
    r"(.*\.members)": ".*",
    r"(.*\.retry\.)\d+[a-z]+": r"\w+",
    rf"(.*\.reports\.){ANY_READER}": r"\w+",
}


class Need(NamedTuple):
    """One permission on one queue or exchange. `purpose` completes "It is needed to ..."."""

    access: Access
    name: str
    purpose: str


def to_declare(wanted: Topology) -> Iterator[Need]:
    for exchange in wanted.fanouts:
        yield Need("configure", exchange, "declare it")
    for queue, arguments in wanted.queues:
        yield Need("configure", queue, "declare it")
        if (target := arguments.get("x-dead-letter-exchange")) is not None:
            yield Need("read", queue, "create a queue that dead-letters")
            yield Need("write", str(target) or DEFAULT_EXCHANGE, "create a queue that dead-letters to it")
    for exchange, queue, _ in wanted.bindings:
        yield Need("write", queue, "bind it")
        yield Need("read", exchange, "bind a queue to it")


def to_work(config: Config, queue: str) -> Iterator[Need]:
    """Without one of these, a worker stops at its first message, or its first failure."""
    settings = config.queue(queue)
    yield from (Need("read", name, "consume from it") for name in topology.work_queues(queue, settings))
    if topology.delay_queues(queue, settings):
        yield Need("write", DEFAULT_EXCHANGE, "store retries")
    if settings.dead_letter == "copy":
        yield Need("write", topology.dead_exchange(queue), "store dead letters")
    if config.bus.rules and queue == config.bus.queue:
        yield Need("write", DEFAULT_EXCHANGE, "copy events to their targets")
        yield from (Need("read", held_queue(target), "forward held copies") for target in config.bus.targets)


def to_isolate(config: Config, queue: str) -> Iterator[Need]:
    """These are first used after a crash."""
    if topology.has_suspect_queue(config.queue(queue)):
        yield Need("write", DEFAULT_EXCHANGE, "set aside a message that kills the process")
        yield Need("read", topology.suspect_queue(queue), "run the messages that were set aside")


def pattern(needs: Iterable[Need], access: Access) -> str:
    """The narrowest permission pattern that grants these."""
    names = dict.fromkeys(_family_of(need.name) for need in needs if need.access == access)
    return f"^({'|'.join(names)})$"


def _family_of(name: str) -> str:
    for form, ending in _FAMILIES.items():
        if found := re.fullmatch(form, name):
            return re.escape(found[1]) + ending
    return re.escape(name)
