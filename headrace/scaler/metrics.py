"""The scaler's metrics. Each replica reports its own, so take their `max`."""

from collections.abc import Collection, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headrace.scaler.queue_scaler import QueueScaler

_QUEUE = ["queue"]


class ScalerMetrics(Collector):
    """Reads each queue's answer at the scrape, so that the gauges say what `/scale` says."""

    def __init__(self, scalers: Collection[QueueScaler]) -> None:
        self._scalers = scalers

    def collect(self) -> Iterator[Metric]:
        replicas = GaugeMetricFamily("headrace_scaler_replicas", "Pods that the work needs.", labels=_QUEUE)
        seconds = GaugeMetricFamily("headrace_scaler_handler_seconds", "Handler time in use.", labels=_QUEUE)
        saturated = GaugeMetricFamily(
            "headrace_scaler_saturated", "1 if more pods add nothing.", labels=_QUEUE
        )
        blind = GaugeMetricFamily("headrace_scaler_blind", "1 while it has no answer.", labels=_QUEUE)
        paused = GaugeMetricFamily(
            "headrace_scaler_paused", "1 while `headrace pause` is in force.", labels=_QUEUE
        )
        workers = GaugeMetricFamily(
            "headrace_scaler_workers", "Workers, by whether they report.", labels=["queue", "state"]
        )
        malformed = CounterMetricFamily(
            "headrace_scaler_malformed_reports", "Ignored reports.", labels=_QUEUE
        )
        for scaler in self._scalers:
            queue, answer = scaler.queue, scaler.answer()
            if not answer.blind:  # without the series a plain HPA holds, where a zero would shrink its fleet
                replicas.add_metric([queue], answer.replicas)
                workers.add_metric([queue, "reporting"], scaler.reporting)
                workers.add_metric([queue, "silent"], scaler.silent)
            seconds.add_metric([queue], answer.handler_seconds)
            saturated.add_metric([queue], answer.saturated)
            blind.add_metric([queue], answer.blind)
            paused.add_metric([queue], scaler.pause is not None)
            malformed.add_metric([queue], scaler.fleet.malformed)
        yield from (replicas, seconds, saturated, blind, paused, workers, malformed)
