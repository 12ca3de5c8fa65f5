"""The middleware that a worker adds by itself, for the libraries that it finds in use."""

import sys
from collections.abc import Iterator
from functools import partial

from headrace.config import Config
from headrace.engine import django_support
from headrace.engine.handler import Handler
from headrace.engine.signatures import Function


def built_in_middleware(
    config: Config, queue: str, handler: Handler, *, is_celery: bool
) -> Iterator[Function]:
    """Outermost first. On the loop and in threads, the stages have set the trace and Sentry's scope."""
    if not handler.is_async and config.queue(queue).workload == "cpu":
        if config.tracing.enabled:
            from headrace.telemetry import tracing

            yield tracing.in_pool_process
        if "sentry_sdk" in sys.modules:
            from headrace.telemetry import sentry

            # A batch fails again in each part that narrows it down, so the worker reports the culprits.
            yield partial(sentry.message_scope if handler.batching else sentry.in_pool_process, queue)
    # Celery looks after the connections of its tasks, and imports Django wherever that is installed.
    if "django" in sys.modules and not is_celery:
        yield (
            django_support.shared_connections().check
            if handler.is_async
            else django_support.renew_connections
        )
