"""Ids of spans that come from the kernel's own, so that workers agree on them."""

from hashlib import blake2b

from opentelemetry.trace import SpanContext, TraceFlags, TraceState

from quiesce import Event
from quiesce.lowlevel import span_of_turn, trace_headers


class TurnIds:
    """A turn is in the trace that its event names. Otherwise it is in that of `origin`, its family's first turn."""

    def __init__(self, turn: str, event: Event, origin: str | None) -> None:
        self._family = origin or turn
        self._state = TraceState()
        self.parent: SpanContext | None = None
        given = trace_headers(event.headers)
        if given:
            _, trace, parent, _ = given["traceparent"].split("-")
            self._family = turn
            self._trace = int(trace, 16)
            if "tracestate" in given:
                self._state = TraceState.from_header([given["tracestate"]])
            self.own = self._span(int(span_of_turn(turn), 16))
            self.parent = self._span(int(parent, 16))
        else:
            self._trace = _number(self._family, 16)
            self.own = self.named(event.id)  # which is what its children know as their cause
            if origin and event.cause:
                self.parent = self.named(event.cause)

    def named(self, id: str) -> SpanContext:
        return self._span(_number(f"{self._family} {id}", 8))

    def _span(self, id: int) -> SpanContext:
        return SpanContext(self._trace, id, False, TraceFlags(TraceFlags.SAMPLED), self._state)


def _number(name: str, size: int) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=size).digest())
