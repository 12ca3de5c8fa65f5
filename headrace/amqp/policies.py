"""Reading which policies are in force on a queue.

The API's `effective_policy_definition` is not used: on RabbitMQ 3.13 it comes with the statistics, so it
is seconds old, or absent. The policies themselves, and the name of a queue's policy, are always current.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

from headrace.amqp import management
from headrace.config.broker import BrokerConfig
from headrace.config.policies import Governed, Policy, is_relevant

_COLUMNS = "name,type,arguments,policy,operator_policy"
_KINDS = {False: "policies", True: "operator-policies"}
_TYPES = ("quorum", "classic")


async def governed(broker: BrokerConfig, queues: Mapping[str, Mapping[str, Any]]) -> list[Governed]:
    """Those of the queues that a policy affects. Raises `BrokerError` without the management API.

    `queues` gives the arguments that each will have, if it does not exist yet.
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
    return [_governed(name, by_name.get(name), queues[name], policies) for name in affected]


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
