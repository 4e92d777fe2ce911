"""Every span passes here on its way to the exporter, whoever opened it."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanKind, Status, StatusCode

from quiesce.contracts.secrets import Secrets
from quiesce.contracts.tracing import EndedSpan
from quiesce.lowlevel import URL_PASSWORD
from quiesce.shared.tracing import as_ended_span, span_context_of


class Redacting(SpanProcessor):
    def __init__(self, exporting: SpanProcessor, resource: Resource, secrets: Secrets | None) -> None:
        self._exporting = exporting
        self._resource = resource
        self._secrets = secrets

    def on_end(self, span: ReadableSpan) -> None:
        self.send(as_ended_span(span))

    def shutdown(self) -> None:
        self._exporting.shutdown()

    def send(self, span: EndedSpan) -> None:
        code, description = span.status
        linked = [(span_context_of(context), attributes) for context, attributes in span.links]
        clean = ReadableSpan(
            name=self.redact(span.name),
            context=span_context_of(span.context, span.state),
            parent=span_context_of(span.parent) if span.parent else None,
            resource=self._resource,
            attributes=self._scrub(span.attributes),
            events=[Event(self.redact(name), self._scrub(attributes), time) for name, attributes, time in span.events],
            links=[Link(context, self._scrub(attributes)) for context, attributes in linked if context],
            kind=SpanKind[span.kind],
            status=Status(StatusCode[code], self._scrub(description)),
            start_time=span.start,
            end_time=span.end,
            instrumentation_scope=InstrumentationScope(*span.library),
        )
        self._exporting.on_end(clean)

    def redact(self, text: str) -> str:
        """Also the password of any URL, which the config may never have named."""
        if self._secrets:
            text = self._secrets.redact(text)
        return URL_PASSWORD.sub(lambda url: f"{text[url.start() : url.start(1)]}[secret]@", text)

    def _scrub(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.redact(value)
        if isinstance(value, bytes):
            return self.redact(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        if isinstance(value, Mapping):
            return {self.redact(key): self._scrub(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return tuple(map(self._scrub, value))
        return value
