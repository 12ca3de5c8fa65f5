"""The alerts of every queue and worker."""

import math
from collections.abc import Iterator

from headrace.capacity.fleets import Fleet
from headrace.config.topology import dead_queue
from headrace.core.units import format_duration
from headrace.manifests.alerts.alert import Alert
from headrace.manifests.promql import Scope

NEAR_LIMIT = 0.8
STORM_RECONNECTS = 5


def queue_alerts(fleet: Fleet, scope: Scope) -> Iterator[Alert]:
    yield _no_consumer(fleet, scope)
    yield _wait_too_long(fleet, scope)
    if fleet.has_broker:
        yield _dead_letters(fleet, scope)
        yield _unsafe_policy(fleet, scope)
    yield _pause_forgotten(fleet, scope)
    yield _stalled(fleet, scope)
    yield _stuck_handlers(fleet, scope)
    if fleet.scaling.max_replicas > 1 and not fleet.settings.single_active_consumer:
        yield _at_maximum(fleet, scope)
    if fleet.settings.max_length:
        yield _near_limit(fleet, scope, fleet.settings.max_length)


def _paused(fleet: Fleet, scope: Scope) -> str:
    """The scaler knows of a pause even while there are no workers."""
    names = ["headrace_fleet_paused", *(["headrace_scaler_paused"] if fleet.scaling.rule else [])]
    return f"max({' or '.join(scope.worker(name, queue=fleet.queue) for name in names)}) == 1"


def _unless_paused(expr: str, fleet: Fleet, scope: Scope) -> str:
    return "\nor ".join(f"{side}\nunless {_paused(fleet, scope)}" for side in expr.split("\nor "))


def _pause_forgotten(fleet: Fleet, scope: Scope) -> Alert:
    return Alert(
        "HeadracePauseForgotten",
        "warning",
        _paused(fleet, scope),
        60,
        f"{fleet.queue} has been paused for an hour.",
        "The pause silences the alerts on its consumers and its wait, so this one takes their place.",
        "`headrace status` shows since when, and until when. `headrace resume` ends it.",
    )


def _no_consumer(fleet: Fleet, scope: Scope) -> Alert:
    start = fleet.scaling.polling_interval + fleet.settings.scaling.startup_time
    if fleet.has_broker:
        consumers = scope.total("rabbitmq_queue_consumers", fleet)
        unserved = f"{scope.depth(fleet)} > 0\nand {consumers} == 0"
    else:  # only workers count the jobs, so with none up there may be no depth
        workers = scope.worker("headrace_prefetch", queue=fleet.queue)
        unserved = f"{scope.depth(fleet)} > 0\nunless count({workers})"
        unserved += f"\nor absent({workers})" if fleet.scaling.min_replicas else ""
    return Alert(
        "HeadraceNoConsumer",
        "critical",
        _unless_paused(unserved, fleet, scope),
        max(2, math.ceil(2 * start / 60)),
        f"Messages wait in {fleet.queue}, and nothing consumes it.",
        f"It waits for twice the time to wake and start a pod ({format_duration(start)}), and at least 2m.",
        "Look for crashing or pending pods, or a failing dependency, then at the autoscaler's events.",
    )


def _wait_too_long(fleet: Fleet, scope: Scope) -> Alert:
    limit = fleet.settings.scaling.max_wait
    window = max(2, math.ceil(2 * fleet.settings.timeout / 60))

    def rate(metric: str) -> str:
        return f"sum(rate({scope.worker(metric, queue=fleet.queue)}[{window}m]))"

    measured = f"{rate('headrace_queue_wait_seconds_sum')} / {rate('headrace_queue_wait_seconds_count')}"
    expected = f"{scope.depth(fleet)} / {rate('headrace_messages_total')}"
    return Alert(
        "HeadraceWaitTooLong",
        "warning",
        _unless_paused(f"{measured} > {limit:.10g}\nor {expected} > {limit:.10g}", fleet, scope),
        max(5, window),
        f"Messages in {fleet.queue} wait longer than max_wait ({format_duration(limit)}).",
        "The mean wait, or backlog ÷ completions for messages with no timestamp, against max_wait. "
        "The window holds two of the slowest messages, and so does `for`: until one ends, the rate is 0.",
        "If pods are still being added, wait. If not, compare the handler's time with handler_time.",
    )


def _dead_letters(fleet: Fleet, scope: Scope) -> Alert:
    counted = scope.worker("headrace_messages_total", queue=fleet.queue, outcome="dead_letter")
    dead = scope.broker("rabbitmq_queue_messages", dead_queue(fleet.queue))
    return Alert(
        "HeadraceDeadLetters",
        "warning",
        f"sum(increase({counted}[10m])) > 0\nor max({dead}) - min_over_time(max({dead})[10m:]) > 0",
        1,
        f"Messages from {fleet.queue} are being dead-lettered.",
        "The second line sees those that the broker dead-letters itself, at the delivery limit.",
        "Read them with `headrace dlq summary`, mend the cause, then `headrace dlq redrive`.",
    )


def _unsafe_policy(fleet: Fleet, scope: Scope) -> Alert:
    return Alert(
        "HeadraceUnsafePolicy",
        "critical",
        f"max({scope.worker('headrace_unsafe_policies', queue=fleet.queue)}) > 0",
        1,
        f"A policy on the broker can lose messages of {fleet.queue}.",
        "Each worker reads the policies of its queues twice a minute.",
        "`headrace doctor` and the worker's log name the policy, and give a corrected pattern.",
    )


def _stalled(fleet: Fleet, scope: Scope) -> Alert:
    return Alert(
        "HeadraceStalled",
        "critical",
        f"max by (reason) ({scope.worker('headrace_stalled', queue=fleet.queue)}) > 0",
        2,
        f"A worker of {fleet.queue} has work and makes no progress.",
        "A worker raises the metric after 15s, and the wait here lets a short outage pass.",
        'The label `reason` and the worker\'s log line "is stalled" say why.',
    )


def _stuck_handlers(fleet: Fleet, scope: Scope) -> Alert:
    return Alert(
        "HeadraceHandlersStuck",
        "warning",
        f"sum({scope.worker('headrace_overdue_handlers', queue=fleet.queue)}) > 0",
        10,
        f"Handlers of {fleet.queue} have timed out and still take up slots.",
        "A thread cannot be stopped, and neither can a coroutine that ignores its cancellation.",
        "Give the handler's own calls a timeout. Restarting the pod frees the slots.",
    )


def _at_maximum(fleet: Fleet, scope: Scope) -> Alert:
    most, target = fleet.scaling.max_replicas, fleet.scaling.depth_target
    workers = f"count({scope.worker('headrace_prefetch', queue=fleet.queue)})"
    wants_more = f"{scope.depth(fleet, with_running=True)} > {most * target}"
    reason = f"{most:,} pods × a target of {target:,} messages each."
    if fleet.scaling.rule:
        wants_more = f"max({scope.worker('headrace_scaler_replicas', queue=fleet.queue)}) >= {most}"
        reason = "The scaler never asks for more than the ceiling."
    return Alert(
        "HeadraceAtMaxReplicas",
        "warning",
        f"{wants_more}\nand {workers} >= {most}",
        15,
        f"All {most:,} workers of {fleet.queue} run, and the backlog asks for more.",
        reason,
        "Raise the ceiling that `headrace explain` names, if the dependency can take it.",
    )


def _near_limit(fleet: Fleet, scope: Scope, limit: int) -> Alert:
    return Alert(
        "HeadraceQueueNearLimit",
        "critical",
        f"{scope.depth(fleet)} >= {math.ceil(NEAR_LIMIT * limit)}",
        1,
        f"{fleet.queue} is near its limit of {limit:,} messages, where publishes are refused.",
        f"{NEAR_LIMIT:.0%} of max_length ({limit:,}).",
        "Add workers or slow the publishers, and make sure that they keep what is refused.",
    )


def reconnect_storm(scope: Scope) -> Alert:
    reconnects = scope.worker("headrace_reconnects_total")
    return Alert(
        "HeadraceReconnectStorm",
        "warning",
        f"max by (namespace) (increase({reconnects}[5m])) > {STORM_RECONNECTS}",
        2,
        "A worker keeps losing its connection to the broker.",
        "Per worker, so a broker restart under a large fleet is not a storm.",
        "The worker's log names each cause. Check the broker's alarms and any proxy's idle timeout.",
    )
