"""The core's metrics, in prometheus-client's default registry, so a user's own are served beside them.

Label values are queue names and the fixed words below; nothing comes from a message.
"""

from prometheus_client import Counter, Gauge

from headrace.core.outcomes import Ack, DeadLetter, Defer, Delay, GiveBack, Isolate
from headrace.telemetry.histogram import QueueHistogram
from headrace.telemetry.tally import TalliedCounter

SETTLED = {
    Ack: "ack",
    Delay: "retry",
    DeadLetter: "dead_letter",
    GiveBack: "requeue",
    Isolate: "isolated",
    Defer: "deferred",
}
OUTCOMES = ("ack", "retry", "dead_letter", "requeue", "stale", "isolated", "deferred")
REASONS = ("rejected", "invalid", "error", "timeout", "crash", "retry")
RESULTS = ("confirmed", "refused", "returned", "unknown")
STALLS = ("handlers", "loop", "source", "settlement", "dependency", "isolation", "unknown")

_QUEUE = ["queue"]

MESSAGES = TalliedCounter("headrace_messages", "Deliveries, by how they were settled.", ["queue", "outcome"])
FAILURES = Counter("headrace_failures", "Failed attempts, by reason.", ["queue", "reason"])
REDELIVERIES = Counter("headrace_redeliveries", "Deliveries that a consumer had held before.", _QUEUE)
HANDLER_SECONDS = QueueHistogram("headrace_handler_seconds", "Time in the handler.")
WAIT_SECONDS = QueueHistogram(
    "headrace_queue_wait_seconds", "Time from publish, or a retry's due time, to start."
)
IN_FLIGHT = Gauge("headrace_in_flight", "Messages that occupy a handler slot.", _QUEUE)
BUFFERED = Gauge("headrace_buffered", "Messages held that wait for a handler slot.", _QUEUE)
PREFETCH = Gauge("headrace_prefetch", "The prefetch in force.", _QUEUE)
CONCURRENCY = Gauge("headrace_concurrency", "Handler slots.", _QUEUE)
CONFIGURED = Gauge("headrace_configured_handler_seconds", "The config's handler_time.", _QUEUE)
PAUSED = Gauge("headrace_paused", "1 while consuming is paused, for whatever reason.", _QUEUE)
FLEET_PAUSED = Gauge("headrace_fleet_paused", "1 while `headrace pause` is in force.", _QUEUE)
PARTITIONS = Gauge("headrace_partitions", "The partitions that this worker consumes.", _QUEUE)
OVERDUE = Gauge("headrace_overdue_handlers", "Handlers that timed out and cannot be stopped.", _QUEUE)
STALLED = Gauge("headrace_stalled", "1 while a queue has work and makes no progress.", ["queue", "reason"])
UNSAFE_POLICIES = Gauge("headrace_unsafe_policies", "Broker policies that can lose its messages.", _QUEUE)
RECONNECTS = Counter("headrace_reconnects", "Connections made to replace a lost one.")
LOOP_LAG = Gauge("headrace_loop_lag_seconds", "How late the event loop runs a timer.")
PUBLISHED = Counter("headrace_published", "Messages given to a Publisher.", _QUEUE)
PUBLISH_RESULTS = Counter("headrace_publish_results", "What became of them.", ["queue", "result"])
