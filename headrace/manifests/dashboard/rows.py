"""What the dashboard asks, from top to bottom."""

from functools import partial

from headrace.manifests.dashboard.queries import (
    COMPANIONS,
    NAMESPACE,
    WORKERS,
    Panel,
    depth,
    highest,
    keda,
    of_broker,
    quantile,
    rate,
    sampled,
    total,
    with_partitions,
)
from headrace.manifests.promql import KEDA_ERRORS, KEDA_READING, PUBLISH_COUNTERS

_ARRIVING = with_partitions(
    lambda suffix: " or ".join(rate(metric, of=of_broker(suffix)) for metric in PUBLISH_COUNTERS)
)
_FINISHED = rate("headrace_messages_total", ', outcome=~"ack|dead_letter"')
_READY = with_partitions(partial(depth, "messages_ready"))
_UNACKED = with_partitions(partial(depth, "messages_unacked"))
_READINGS = " or ".join(keda(KEDA_READING))
_ERROR_RATES = " or ".join(f"rate({series}[$__rate_interval])" for series in keda(KEDA_ERRORS))
_KEDA_ERRORS = f"max by (scaledObject) ({_ERROR_RATES})"
_IN_FALLBACK = (
    '(max by (scaledObject) (ALERTS{alertname="HeadraceKedaFallback"}) '
    f"and on (scaledObject) ({_READINGS}))"
)

KEEPING_UP = (
    Panel(
        "Arrivals and completions",
        "mps",
        "Publishes that the broker counted, against messages acked or dead-lettered. "
        "While arrivals are higher, the backlog grows.",
        {"{{queue}} arriving": _ARRIVING, "{{queue}} completed": _FINISHED},
    ),
    Panel(
        "Backlog",
        "short",
        "Ready messages wait for a worker. Unacked ones are held by one. The autoscaler counts both.",
        {"{{queue}} ready": _READY, "{{queue}} unacked": _UNACKED},
    ),
    Panel(
        "Wait",
        "s",
        "From publish to the start of the handler, for messages with a timestamp. Compare it with max_wait.",
        {
            "{{queue}} median": quantile(0.5, "headrace_queue_wait_seconds"),
            "{{queue}} p99": quantile(0.99, "headrace_queue_wait_seconds"),
        },
    ),
    Panel(
        "Time to drain",
        "s",
        "The backlog ÷ how much faster messages complete than arrive. A gap means that it is not shrinking.",
        {"{{queue}}": f"{_READY} / (({_FINISHED} - ({_ARRIVING} or 0 * {_READY})) > 0) or {_READY} == 0"},
    ),
)

SCALING = (
    Panel(
        "Replicas",
        "short",
        "Workers that answer, and what the HPA wants and allows. If it wants more than answer, "
        "pods are pending or starting. The HPA's lines need kube-state-metrics.",
        {
            "{{queue}} workers": f"count by (queue) (headrace_prefetch{{{WORKERS}}})",
            "{{horizontalpodautoscaler}} wanted": "max by (horizontalpodautoscaler) "
            f"(kube_horizontalpodautoscaler_status_desired_replicas{{{NAMESPACE}}})",
            "{{horizontalpodautoscaler}} maximum": "max by (horizontalpodautoscaler) "
            f"(kube_horizontalpodautoscaler_spec_max_replicas{{{NAMESPACE}}})",
        },
    ),
    Panel(
        "Busy share",
        "percentunit",
        "Handler slots in use. Near 100%, more pods help, unless the slots wait for fleet_rate_limit. "
        "Low with a backlog points at a pause or a lost connection.",
        {"{{queue}}": f"{sampled('headrace_in_flight')} / {sampled('headrace_concurrency')}"},
    ),
    Panel(
        "Prefetch",
        "short",
        "What the fleet may hold, what it is running, and what it holds but has not started.",
        {
            "{{queue}} prefetch": total("headrace_prefetch"),
            "{{queue}} running": total("headrace_in_flight"),
            "{{queue}} buffered": total("headrace_buffered"),
        },
    ),
    Panel(
        "Handler time",
        "s",
        "Measured, beside the config's handler_time. In fixed mode the autoscaler's targets assume that, "
        "so change it if the mean is far away.",
        {
            "{{queue}} configured": highest("headrace_configured_handler_seconds"),
            "{{queue}} mean": f"{rate('headrace_handler_seconds_sum')} / "
            + rate("headrace_handler_seconds_count"),
            "{{queue}} p99": quantile(0.99, "headrace_handler_seconds"),
        },
    ),
    Panel(
        "What KEDA sees",
        "short",
        "Each trigger's last reading: messages, or messages a second. There is a gap while KEDA cannot read "
        "the queue, since it then repeats an old figure or makes one up. Needs KEDA's metrics.",
        {
            "{{scaledObject}} {{scaler}}": f"max by (scaledObject, scaler) ({_READINGS}) "
            f"unless on (scaledObject) ({_KEDA_ERRORS} > 0 or {_IN_FALLBACK})"
        },
    ),
    Panel(
        "KEDA errors and fallback",
        "short",
        "Failed readings a second, during which the fleet holds its size. KEDA stops counting them when "
        "its fallback begins, and the fallback's line, from the alert HeadraceKedaFallback, is then 1.",
        {
            "{{scaledObject}} errors": _KEDA_ERRORS,
            "{{scaledObject}} in fallback": f"{_IN_FALLBACK} or 0 * max by (scaledObject) ({_READINGS})",
        },
    ),
)

FAILING = (
    Panel(
        "Failures",
        "mps",
        "Handler runs that did not end in an ack, by reason.",
        {"{{queue}} {{reason}}": rate("headrace_failures_total", by="queue, reason")},
    ),
    Panel(
        "Retries and dead letters",
        "mps",
        "Messages sent to a delay queue, and messages given up on.",
        {
            "{{queue}} {{outcome}}": rate(
                "headrace_messages_total", ', outcome=~"retry|dead_letter"', by="queue, outcome"
            )
        },
    ),
    Panel(
        "Set aside",
        "short",
        "Dead letters, waiting retries and suspects of a crash; the bus's unmatched events and held copies.",
        {"{{queue}}": depth("messages", COMPANIONS)},
    ),
    Panel(
        "Redeliveries",
        "mps",
        "Messages that a worker had held before: a crash, a lost connection or a cut-off drain.",
        {"{{queue}}": rate("headrace_redeliveries_total")},
    ),
    Panel(
        "Reconnects and pauses",
        "short",
        "Connections lost in the last five minutes, and workers that stopped because most calls fail.",
        {
            "reconnects": f"sum(increase(headrace_reconnects_total{{{NAMESPACE}}}[5m]))",
            "{{queue}} paused": total("headrace_paused"),
        },
    ),
    Panel(
        "Stalls",
        "short",
        "Workers that have work and make no progress, and handlers that timed out and cannot be stopped.",
        {
            "{{queue}} stalled": total("headrace_stalled"),
            "{{queue}} stuck handlers": total("headrace_overdue_handlers"),
        },
    ),
    Panel(
        "Event loop lag",
        "s",
        "The worst worker. Above a few milliseconds, an async handler is blocking or the CPU is throttled.",
        {"worst": f"max(headrace_loop_lag_seconds{{{NAMESPACE}}})"},
    ),
)

ROWS = {"Are we keeping up?": KEEPING_UP, "Is scaling working?": SCALING, "What is failing?": FAILING}
