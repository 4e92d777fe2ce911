"""Sends spans with chosen ids, once they have ended."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, set_span_in_context

from quiesce.contracts.secrets import Secrets

from ._own_spans import receivers
from ._redaction import Redacting


class _ChosenIds(IdGenerator):
    trace = span = 0

    def generate_trace_id(self) -> int:
        return self.trace

    def generate_span_id(self) -> int:
        return self.span


class Spans:
    def __init__(self, endpoint: str, resource: Resource, secrets: Secrets | None) -> None:
        self._ids = _ChosenIds()
        self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False, id_generator=self._ids)
        exporting = BatchSpanProcessor(OTLPSpanExporter(f"{endpoint}/v1/traces", timeout=3))
        self.sink = Redacting(exporting, resource, secrets)
        self._provider.add_span_processor(self.sink)
        self._receivers = receivers(resource)
        self._receivers.append(self.sink)
        self._tracer = self._provider.get_tracer("quiesce")

    def add(
        self,
        name: str,
        attributes: Mapping[str, Any],
        *,
        own: SpanContext,
        parent: SpanContext | None,
        start: float,
        end: float,
        client: bool = False,
    ) -> None:
        """Send a span that has ended. None is ever held open, since a turn may end on another worker."""
        self._ids.trace = own.trace_id
        self._ids.span = own.span_id
        context = Context()
        if parent:
            context = set_span_in_context(NonRecordingSpan(parent), context)
        known = {key: value for key, value in attributes.items() if value is not None}
        kind = SpanKind.CLIENT if client else SpanKind.INTERNAL
        span = self._tracer.start_span(name, context, kind, known, start_time=int(min(start, end) * 1e9))
        if "error.type" in known:
            span.set_status(StatusCode.ERROR)
        span.end(int(end * 1e9))

    def close(self) -> None:
        self._receivers.remove(self.sink)
        self._provider.shutdown()
