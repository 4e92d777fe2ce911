"""In a guest: says which turn each printed line is of, and sends the spans that the plugin opens to the worker."""

import io
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from functools import cache
from typing import Any

from quiesce.lowlevel import dump_json
from quiesce.shared.tracing import as_ended_span, under

from ._channel import NULL, Channel, Request
from ._output import MARK

_labels: ContextVar[dict[str, Any] | None] = ContextVar("labels", default=None)


@contextmanager
def _labelled(labels: dict[str, Any]) -> Iterator[None]:
    token = _labels.set((_labels.get() or {}) | labels)
    try:
        yield
    finally:
        _labels.reset(token)


@contextmanager
def observed(request: Request, channel: Channel) -> Iterator[None]:
    if request.traceparent:
        _forward_spans(channel)
    with _labelled(request.labels), under(request.traceparent):
        yield


class _LabelledLines(io.TextIOWrapper):
    """The labels go in the line itself, since the worker may read it after the call has ended."""

    _is_mid_line = False

    def write(self, text: str) -> int:
        labels = _labels.get()
        marked = text
        if labels and isinstance(text, str) and text:
            start = f"{MARK}{json.dumps(labels)}{MARK}"
            marked = text[:-1].replace("\n", f"\n{start}") + text[-1]
            marked = marked if self._is_mid_line else start + marked
        super().write(marked)
        if text:
            self._is_mid_line = not text.endswith("\n")
        return len(text)


class _Records(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        with _labelled({"level": record.levelno}):
            super().emit(record)


def label_output() -> None:
    for name in ("stdout", "stderr"):
        plain = getattr(sys, name)
        setattr(sys, name, _LabelledLines(plain.buffer, plain.encoding, plain.errors, write_through=True))
    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[_Records()])


@cache
def _forward_spans(channel: Channel) -> None:
    """Unless the plugin has a tracer provider of its own, or its environment lacks OpenTelemetry's SDK."""
    try:
        from opentelemetry import trace
        from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
    except ImportError:
        return

    class Forwarding(SpanProcessor):
        def on_end(self, span: ReadableSpan) -> None:
            with suppress(ValueError, TypeError, OverflowError):  # a span with no JSON form must not fail its call
                body = dump_json(as_ended_span(span))
                request = Request(next(channel.ids), "span", NULL)
                channel.loop.call_soon_threadsafe(channel.send, request, body, context=Context())

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(Forwarding())
        trace.set_tracer_provider(provider)
