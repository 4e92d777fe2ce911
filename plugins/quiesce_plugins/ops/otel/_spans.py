"""Spans whose ids come from the kernel's own, so that workers agree on them without passing anything."""

from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, set_span_in_context


class _ChosenIds(IdGenerator):
    trace = span = 0

    def generate_trace_id(self) -> int:
        return self.trace

    def generate_span_id(self) -> int:
        return self.span


class Spans:
    def __init__(self, endpoint: str, resource: Resource) -> None:
        self._ids = _ChosenIds()
        self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False, id_generator=self._ids)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint}/v1/traces", timeout=3)))
        self._tracer = self._provider.get_tracer("quiesce")

    def add(
        self,
        name: str,
        attributes: Mapping[str, Any],
        *,
        family: str,
        id: str,
        parent: str | None,
        start: float,
        end: float,
        client: bool = False,
    ) -> None:
        """Send a span that has ended. None is ever held open, since a turn may end on another worker."""
        self._ids.trace = _number(family, 16)
        self._ids.span = _number(f"{family} {id}", 8)
        context = Context()
        if parent:
            above = SpanContext(self._ids.trace, _number(f"{family} {parent}", 8), is_remote=False)
            context = set_span_in_context(NonRecordingSpan(above), context)
        known = {key: value for key, value in attributes.items() if value is not None}
        kind = SpanKind.CLIENT if client else SpanKind.INTERNAL
        span = self._tracer.start_span(name, context, kind, known, start_time=int(min(start, end) * 1e9))
        if "error.type" in known:
            span.set_status(StatusCode.ERROR)
        span.end(int(end * 1e9))

    def close(self) -> None:
        self._provider.shutdown()


def _number(name: str, size: int) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=size).digest())
