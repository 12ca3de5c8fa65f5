"""OpenTelemetry spans. Imported only when `tracing.enabled` is set, so it costs nothing otherwise.

The context travels in headers, which every retry keeps.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from headrace.core.errors import needs_extra

with needs_extra("otel", "tracing.enabled"):
    from opentelemetry import propagate, trace

_tracer = trace.get_tracer("headrace")


def trace_publish(queue: str, id: str, headers: dict[str, object]) -> Callable[[asyncio.Future[None]], None]:
    """Start a span and put its context in `headers`. The result ends it, given the confirm."""
    span = _tracer.start_span(
        f"send {queue}", kind=trace.SpanKind.PRODUCER, attributes=_about(queue, id, "send")
    )
    carrier: dict[str, str] = {}
    propagate.inject(carrier, trace.set_span_in_context(span))
    headers.update(carrier)

    def end(confirm: asyncio.Future[None]) -> None:
        if not confirm.cancelled() and (error := confirm.exception()):
            mark_failed(span, type(error).__name__, str(error))
        span.end()

    return end


def trace_attempt(
    queue: str, id: str | None, attempt: int, headers: Mapping[str, object]
) -> AbstractContextManager[trace.Span]:
    """The current span for one attempt, as a child of the span that sent the message."""
    return _tracer.start_as_current_span(
        f"process {queue}",
        context=propagate.extract({name: value for name, value in headers.items() if isinstance(value, str)}),
        kind=trace.SpanKind.CONSUMER,
        attributes=_about(queue, id, "process") | {"headrace.attempt": attempt},
    )


def mark_failed(span: trace.Span, kind: str, description: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR, description)


def _about(queue: str, id: str | None, operation: str) -> dict[str, str | int]:
    return {
        "messaging.system": "rabbitmq",
        "messaging.destination.name": queue,
        "messaging.operation.type": operation,
        "messaging.message.id": (id or "").encode(errors="backslashreplace").decode(),
    }
