"""The spans that a tool or a handler opens itself, through OpenTelemetry's API."""

from opentelemetry import context, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

_RECEIVERS = "quiesce_receivers"  # kept on the global provider, which outlasts a reload of this module


class Under:
    """Makes a span the current one. A plain `def` takes that to its thread."""

    holds_nothing = True

    def __init__(self, span: trace.SpanContext) -> None:
        self._span = span

    async def __aenter__(self) -> None:
        self._token = context.attach(trace.set_span_in_context(trace.NonRecordingSpan(self._span)))

    async def __aexit__(self, *_: object) -> None:
        context.detach(self._token)


class _Relay(SpanProcessor):
    def __init__(self, receivers: list[SpanProcessor]) -> None:
        self._receivers = receivers

    def on_end(self, span: ReadableSpan) -> None:
        for newest in self._receivers[-1:]:
            newest.on_end(span)


def receivers(resource: Resource) -> list[SpanProcessor]:
    """The last processor in this list gets such spans, unless the application has a tracer provider of its own."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(_Relay(vars(provider).setdefault(_RECEIVERS, [])))
        trace.set_tracer_provider(provider)  # which a process can do only once
    return getattr(trace.get_tracer_provider(), _RECEIVERS, [])
