"""Reading which policies are in force on a queue.

The API's `effective_policy_definition` is not used: on RabbitMQ 3.13 it comes with the statistics, so it
is seconds old, or absent. The policies themselves, and the name of a queue's policy, are always current.
"""

import asyncio
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.amqp import delays, management
from headrace.config import Config
from headrace.config.broker import BrokerConfig
from headrace.config.bus import held_queue, unmatched_queue
from headrace.config.policies import Governed, Policy, is_relevant
from headrace.config.topology import delay_queues, high_priority_twin, keeping, topology

_COLUMNS = "name,type,arguments,policy,operator_policy"
_KINDS = {False: "policies", True: "operator-policies"}
_TYPES = ("quorum", "classic")


Planned = Mapping[str, Mapping[str, Any] | None]


async def governing(config: Config, queues: Sequence[str]) -> dict[str, list[Governed]]:
    """For each work queue, those that a policy affects among all that its messages can wait in."""
    groups = {queue: _waiting_places(config, queue) for queue in queues}
    found = await governed(config.broker, dict(ChainMap(*groups.values())))
    return {queue: [each for each in found if each.name in group] for queue, group in groups.items()}


def _waiting_places(config: Config, queue: str) -> dict[str, Mapping[str, Any] | None]:
    places: dict[str, Mapping[str, Any] | None] = {queue: None}
    places |= topology(queue, config.queue(queue)).queues
    places |= dict.fromkeys(map(high_priority_twin, delay_queues(queue, config.queue(queue))))
    if config.bus.rules and queue == config.bus.queue:
        places |= dict.fromkeys([unmatched_queue(queue), *map(held_queue, config.bus.targets)], keeping())
    return places | {name: None for name, _ in delays.queues("", queue)}


async def governed(broker: BrokerConfig, queues: Planned) -> list[Governed]:
    """Those of the queues that a policy affects. Raises `BrokerError` without the management API.

    `queues` has the arguments that each will get if it does not exist yet, or None to pass over it then.
    """
    listed = await asyncio.gather(*(management.get(broker, kind, broker.vhost) for kind in _KINDS.values()))
    policies = [
        Policy(
            each["name"], each["pattern"], each["definition"], operator, each["priority"], each["apply-to"]
        )
        for operator, of_kind in zip(_KINDS, listed, strict=True)
        for each in of_kind
    ]
    affected = [
        name
        for name in queues
        if any(policy.may_match(name, kind) for policy in filter(is_relevant, policies) for kind in _TYPES)
    ]
    if not affected:  # as is usual, which spares the broker the listing of its queues
        return []
    existing = await management.get(broker, "queues", broker.vhost, disable_stats="true", columns=_COLUMNS)
    by_name = {details["name"]: details for details in existing}
    return [
        _governed(name, by_name.get(name), queues[name] or {}, policies)
        for name in affected
        if name in by_name or queues[name] is not None
    ]


def _governed(
    name: str, details: dict[str, Any] | None, arguments: Mapping[str, Any], policies: list[Policy]
) -> Governed:
    """The broker's word counts where it gives one. RabbitMQ 3.13 does not name the operator's policy."""

    def likeliest(operator: bool) -> Policy | None:
        kind = details["type"] if details else "quorum"
        matching = (each for each in policies if each.operator == operator and each.may_match(name, kind))
        return max(matching, key=lambda policy: policy.priority, default=None)

    if details is None:
        chosen = [likeliest(False), likeliest(True)]
    else:
        named = {(each.operator, each.name): each for each in policies}
        operators = named.get((True, details.get("operator_policy", ""))) or likeliest(True)
        chosen = [named.get((False, details.get("policy", ""))), operators]
        arguments = details["arguments"]
    return Governed(name, arguments, [policy for policy in chosen if policy])
