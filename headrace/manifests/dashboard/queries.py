"""The parts of a panel's PromQL, filtered by the dashboard's variables."""

from collections.abc import Callable
from dataclasses import dataclass

from headrace.manifests.promql import KEDA_NAMESPACE_LABELS, either_endpoint

COMPANIONS = "[.](dead|suspect|unmatched|held|retry[.].+)"
_PARTITION = "[.][0-9]+"


@dataclass(frozen=True)
class Panel:
    """`queries` maps a legend to its PromQL. `unit` is Grafana's name for it."""

    title: str
    unit: str
    description: str
    queries: dict[str, str]


NAMESPACE = 'namespace=~"$namespace"'
WORKERS = f'{NAMESPACE}, queue=~"$queue"'


def rate(metric: str, more: str = "", *, by: str = "queue", of: str = WORKERS) -> str:
    return f"sum by ({by}) (rate({metric}{{{of}{more}}}[$__rate_interval]))"


def total(metric: str) -> str:
    return f"sum by (queue) ({metric}{{{WORKERS}}})"


def highest(metric: str, by: str = "queue") -> str:
    """For a gauge that several pods report alike."""
    return f"max by ({by}) ({metric}{{{WORKERS}}})"


def sampled(metric: str) -> str:
    return f"sum by (queue) (sum_over_time({metric}{{{WORKERS}}}[$__rate_interval]))"


def quantile(share: float, metric: str) -> str:
    return f"histogram_quantile({share}, {rate(f'{metric}_bucket', by='queue, le')})"


def of_broker(suffix: str = "") -> str:
    return f'namespace=~"$broker_namespace", queue=~"($queue){suffix}"'


def with_partitions(query: Callable[[str], str]) -> str:
    """A query on the broker's series, given a suffix, and its sum for each queue that has partitions."""
    folded = f'label_replace({query(_PARTITION)}, "queue", "$1", "queue", "(.+){_PARTITION}")'
    return f"({query('')} or sum by (queue) ({folded}))"


def depth(metric: str, suffix: str = "") -> str:
    series = f"{{{either_endpoint(f'rabbitmq_queue_{metric}')}, {of_broker(suffix)}}}"
    return f"sum by (queue) (max by (namespace, vhost, queue) ({series}))"


def keda(metric: str) -> list[str]:
    """The forms that a series of KEDA's can have."""
    return [f'{metric}{{{label}=~"$namespace"}}' for label in KEDA_NAMESPACE_LABELS]
