"""OpenTelemetry spans. Imported only when `tracing.enabled` is set, so it costs nothing otherwise.

The context travels in headers, which every retry keeps.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from headrace.core.errors import needs_extra
from headrace.core.message import Message

with needs_extra("otel", "tracing.enabled"):
    from opentelemetry import context, propagate, trace

_tracer = trace.get_tracer("headrace")


def trace_publish(
    exchange: str, message: Message, server: tuple[str, int]
) -> tuple[dict[str, str], Callable[[BaseException | None], None]]:
    """Start a send span. Returns the headers that carry its context, and a function that ends it.

    Where no span is current, it continues a trace that is in the message's headers, as a job's is.
    """
    key = message.routing_key
    attributes = _about(":".join(filter(None, (exchange, key))), message.id, "send")
    attributes["server.address"], attributes["server.port"] = server
    if key:
        attributes["messaging.rabbitmq.destination.routing_key"] = key
    if message.correlation_id:
        attributes["messaging.message.conversation_id"] = message.correlation_id
    parent = None if trace.get_current_span().get_span_context().is_valid else _context_in(message.headers)
    # A routing key may hold an id, and a span's name must be one of few.
    span = _tracer.start_span(f"send {exchange or key}", parent, trace.SpanKind.PRODUCER, attributes)
    carrier: dict[str, str] = {}
    propagate.inject(carrier, trace.set_span_in_context(span, parent))

    def end(error: BaseException | None) -> None:
        if error:
            mark_failed(span, type(error).__name__, str(error))
        span.end()

    return carrier, end


def trace_attempt(
    queue: str, id: str | None, attempt: int, headers: Mapping[str, object]
) -> AbstractContextManager[trace.Span]:
    """The current span for one attempt, as a child of the span that sent the message."""
    return _tracer.start_as_current_span(
        f"process {queue}",
        context=_context_in(headers),
        kind=trace.SpanKind.CONSUMER,
        attributes=_about(queue, id, "process") | {"headrace.attempt": attempt},
    )


def mark_failed(span: trace.Span, kind: str, description: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR, description)


def _context_in(headers: Mapping[str, object]) -> context.Context:
    texts = {name: value for name, value in headers.items() if isinstance(value, str)}
    return propagate.extract(texts, context.get_current())


def _about(queue: str, id: str | None, operation: str) -> dict[str, str | int]:
    return {
        "messaging.system": "rabbitmq",
        "messaging.destination.name": queue,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.message.id": (id or "").encode(errors="backslashreplace").decode(),
    }
