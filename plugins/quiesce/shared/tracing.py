"""Takes the current span to another process, and ended spans back. OpenTelemetry is imported only once it is in use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from quiesce.contracts.tracing import EndedSpan

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.trace import SpanContext

__all__ = ["as_ended_span", "current_traceparent", "span_context_of", "under"]


def current_traceparent() -> str:
    """Empty outside any span."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None:
        return ""
    current = trace.get_current_span().get_span_context()
    return _traceparent_of(current) if current.is_valid else ""


@contextmanager
def under(traceparent: str) -> Iterator[None]:
    """Spans that are opened inside have that parent. With none, or without OpenTelemetry, it does nothing."""
    parent = span_context_of(traceparent) if traceparent else None
    if parent is None:
        yield
        return
    from opentelemetry import context, trace

    token = context.attach(trace.set_span_in_context(trace.NonRecordingSpan(parent)))
    try:
        yield
    finally:
        context.detach(token)


def span_context_of(traceparent: str, state: str = "") -> "SpanContext | None":
    """None if it is not valid, or if OpenTelemetry is not installed."""
    try:
        from opentelemetry.trace import SpanContext, TraceFlags, TraceState

        _, trace, span, flags = (int(part, 16) for part in traceparent.split("-"))
    except (ImportError, ValueError):
        return None
    return SpanContext(trace, span, False, TraceFlags(flags), TraceState.from_header([state]))


def as_ended_span(span: "ReadableSpan") -> EndedSpan:
    library = span.instrumentation_scope
    assert span.context
    return EndedSpan(
        name=span.name,
        context=_traceparent_of(span.context),
        parent=_traceparent_of(span.parent) if span.parent else None,
        library=(library.name, library.version) if library else ("", None),
        kind=span.kind.name,
        start=span.start_time,
        end=span.end_time,
        status=(span.status.status_code.name, span.status.description),
        attributes=dict(span.attributes or {}),
        events=[(event.name, dict(event.attributes or {}), event.timestamp) for event in span.events],
        links=[(_traceparent_of(link.context), dict(link.attributes or {})) for link in span.links],
        state=span.context.trace_state.to_header(),
    )


def _traceparent_of(span: "SpanContext") -> str:
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
