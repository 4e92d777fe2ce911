"""Spans that code opens in a process with no exporter of its own."""

from typing import Any, Protocol

import msgspec

__all__ = ["EndedSpan", "SpanSink"]

Attributes = dict[str, Any]


class EndedSpan(msgspec.Struct):
    """An OpenTelemetry span as plain data. Each context is a `traceparent`, and times are in nanoseconds."""

    name: str
    context: str
    parent: str | None
    library: tuple[str, str | None]  # the tracer's name and version
    kind: str
    start: int | None
    end: int | None
    status: tuple[str, str | None]  # its code and description
    attributes: Attributes
    events: list[tuple[str, Attributes, int]]
    links: list[tuple[str, Attributes]]
    state: str = ""  # its `tracestate`


class SpanSink(Protocol):
    def send(self, span: EndedSpan) -> None:
        """Redact it, and queue it for export. Any thread may call this."""
