"""What a broker's policies do to our queues. A policy overrides, or adds to, a queue's arguments."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.config.topology import ENDLESS_DELIVERY_LIMIT, SUSPECT_DELIVERY_LIMIT
from headrace.core.text import some_of
from headrace.core.units import format_duration

_COMPANIONS = r".*\.(dead|suspect|held|unmatched|retry\.\w+)|headrace\.delay\..*"
_RELEVANT = {
    *("expires", "message-ttl", "max-length", "max-length-bytes", "overflow", "delivery-limit"),
    *("consumer-timeout", "dead-letter-exchange", "dead-letter-routing-key", "delayed-retry-type"),
}


@dataclass(frozen=True)
class Policy:
    """A policy as the management API lists it. A queue can have one, and an `operator`'s beside it."""

    name: str
    pattern: str
    definition: Mapping[str, Any]
    operator: bool = False
    priority: int = 0
    apply_to: str = "queues"

    def __str__(self) -> str:
        return f"{'operator policy' if self.operator else 'policy'} {self.name!r}"

    def may_match(self, queue: str, kind: str = "quorum") -> bool:
        """A pattern that Python reads otherwise than the broker does may match anything."""
        if self.apply_to not in ("all", "queues", "streams" if kind == "stream" else f"{kind}_queues"):
            return False
        try:
            with warnings.catch_warnings(action="error"):
                return bool(re.search(self.pattern, queue))
        except (re.error, Warning):
            return True


@dataclass(frozen=True)
class Governed:
    """A queue with its arguments and the policies in force on it, the operator's last."""

    name: str
    arguments: Mapping[str, Any]
    policies: Sequence[Policy] = ()

    def setting(self, key: str) -> Any:
        """The value that the policies give a key: of two numbers the lower, and else the operator's."""
        values = [policy.definition[key] for policy in self.policies if key in policy.definition]
        if numbers := [value for value in values if isinstance(value, int) and value >= 0]:
            return min(numbers)
        return values[-1] if values else None

    @property
    def delivery_limit(self) -> int | None:
        """The limit that a policy sets, if any does."""
        limit = self.setting("delivery-limit")
        return limit if isinstance(limit, int) and 0 <= limit < ENDLESS_DELIVERY_LIMIT else None

    @property
    def refuses_when_full(self) -> bool:
        return bool((self.setting("overflow") or self.arguments.get("x-overflow")) == "reject-publish")


@dataclass(frozen=True)
class Hazard:
    """What one policy does to some queues. Unless it `loses` messages, it only delays or misplaces them."""

    policy: Policy
    loses: bool
    effects: tuple[tuple[str, str], ...]  # a queue, and what happens to it

    @property
    def queues(self) -> list[str]:
        return list(dict.fromkeys(queue for queue, _ in self.effects))

    @property
    def problem(self) -> str:
        does = "can lose messages from" if self.loses else "interferes with"
        return f"The {self.policy} (pattern {self.policy.pattern}) {does} {some_of(self.queues)}."

    @property
    def consequence(self) -> str:
        queues: dict[str, list[str]] = defaultdict(list)
        for queue, effect in self.effects:
            queues[effect].append(queue)
        return " ".join(f"In {some_of(names)}, {effect}." for effect, names in queues.items())

    @property
    def corrected_pattern(self) -> str:
        """The policy's pattern, less these queues and all of their kind."""
        spared = dict.fromkeys(
            _COMPANIONS if re.fullmatch(_COMPANIONS, queue) else re.escape(queue) for queue in self.queues
        )
        pattern = self.policy.pattern
        anchored = pattern.startswith("^") and "|" not in pattern
        return f"^(?!({'|'.join(spared)})$)" + (pattern[1:] if anchored else f".*(?:{pattern})")

    @property
    def remedy(self) -> str:
        take = "Take" if self.loses else "If that is not intended, take"
        return f"{take} that key out of the policy, or change its pattern to {self.corrected_pattern}"

    def __str__(self) -> str:
        return f"{self.problem} {self.consequence} {self.remedy}"


def hazards(queues: Iterable[Governed]) -> list[Hazard]:
    """At most two for each policy: what it can lose, and then what else it disturbs."""
    policies: dict[str, Policy] = {}
    found: dict[tuple[bool, str], list[tuple[str, str]]] = defaultdict(list)
    for queue in queues:
        for policy in queue.policies:
            policies[str(policy)] = policy
            for loses, effect in _effects(queue, policy.definition):
                found[loses, str(policy)].append((queue.name, effect))
    ordered = sorted(found, key=lambda key: not key[0])
    return [Hazard(policies[name], loses, tuple(found[loses, name])) for loses, name in ordered]


def is_relevant(policy: Policy) -> bool:
    """Whether it has a key that matters to us. Most policies only place or mirror queues."""
    return not _RELEVANT.isdisjoint(policy.definition)


def _effects(queue: Governed, sets: Mapping[str, Any]) -> Iterator[tuple[bool, str]]:
    """Whether each effect loses messages, and its description."""
    if "expires" in sets:
        yield True, f"expires deletes the queue and all in it after {_time(sets['expires'])} with no consumer"
    is_companion = bool(re.fullmatch(_COMPANIONS, queue.name))
    # A policy's exchange is meant for work queues. From a dead queue it leads to where nobody looks.
    by_policy = queue.setting("dead-letter-exchange") is not None and not is_companion
    passes_on = by_policy or "x-dead-letter-exchange" in queue.arguments
    if "message-ttl" in sets:
        yield from _time_to_live(queue, sets["message-ttl"], passes_on)
    for key in ("max-length", "max-length-bytes"):
        if key in sets and not queue.refuses_when_full:
            does = "dead-letters" if passes_on else "deletes"
            yield not passes_on, f"{key} {does} the oldest messages beyond {sets[key]:,}"
        elif key in sets and is_companion:
            yield False, f"{key} refuses messages beyond {sets[key]:,}, so they back up into the work queue"
    if "overflow" in sets and not queue.refuses_when_full and "x-dead-letter-strategy" in queue.arguments:
        yield True, f"overflow {sets['overflow']} drops a retry or a dead letter that cannot move on at once"
    if "dead-letter-routing-key" in sets and is_companion and _needs_its_routing_key(queue.arguments):
        yield True, "dead-letter-routing-key sends a message that is due to the wrong queue, or to none"
    if queue.delivery_limit is not None and sets.get("delivery-limit") == queue.delivery_limit:
        yield from _delivery_limit(queue, queue.delivery_limit, passes_on)


def _needs_its_routing_key(arguments: Mapping[str, Any]) -> bool:
    """The queues of `delay=` serve every destination, and so pass each message on under its own key."""
    return "x-message-ttl" in arguments and "x-dead-letter-routing-key" not in arguments


def _time_to_live(queue: Governed, millis: int, passes_on: bool) -> Iterator[tuple[bool, str]]:
    if not passes_on:
        yield True, f"message-ttl deletes each message after {_time(millis)}"
    elif "x-message-ttl" not in queue.arguments:
        yield False, f"message-ttl dead-letters a message, unhandled, once it has waited {_time(millis)}"
    elif millis < queue.arguments["x-message-ttl"]:
        yield False, f"message-ttl cuts the delay to {_time(millis)}"


def _delivery_limit(queue: Governed, limit: int, passes_on: bool) -> Iterator[tuple[bool, str]]:
    returned = f"once it has gone back to the queue {limit + 1} time{'s' if limit else ''}"
    if not passes_on:
        yield True, f"delivery-limit deletes a message {returned}, as at each look in the management page"
    elif limit < SUSPECT_DELIVERY_LIMIT and "x-message-ttl" not in queue.arguments:
        yield False, f"delivery-limit dead-letters a healthy message {returned}, as at each crash"


def _time(millis: int) -> str:
    return format_duration(millis / 1000)
