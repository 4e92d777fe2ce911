"""Publishing events to one sink.

A sink is a trigger with a session of its own. So its events queue in the ledger, go out in order, and outlast any
crash, and one that the broker will never take becomes a dead letter.
"""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import anyio

from quiesce import CallError, Event, Handler, Kernel, LedgerError, Plugin, Tool, Trigger, Turn, admin
from quiesce.contracts.sources import Broker, Endpoint, Outgoing, Refused, Writer
from quiesce.lowlevel import dump_json, trace_headers

from ._arrivals import DEPTH
from ._settings import SINK_PREFIX, SinkSection
from ._trouble import describe

_PATIENCE = 20.0
_LOOK_EVERY = 2.0  # at whether an event that failed here is still unpublished
_Request = tuple[Outgoing, asyncio.Future[CallError | None]]


class Sink:
    def __init__(
        self, plugin: Plugin, kernel: Kernel, section: SinkSection, broker: Broker, locate: Callable[[], Endpoint]
    ):
        self._plugin = plugin
        self._kernel = kernel
        self._section = section
        self._broker = broker
        self._locate = locate
        self._endpoint = locate()
        self._name = SINK_PREFIX + section.label
        self._part = f'the sink "{section.label}"'
        self._requests: asyncio.Queue[_Request] = asyncio.Queue()
        self._unanswered: set[asyncio.Future[CallError | None]] = set()
        self._has_stopped = False
        self._tool = Tool(self._name, self._publish, effect="idempotent", kind="sink", retries=0, timeout=2 * _PATIENCE)

    def mount(self) -> None:
        self._plugin.mount(Handler(self._name, self._handle, retries=sys.maxsize))  # to give up would break the order
        self._plugin.mount(Trigger(self._name, self._section.subject, self._name, internal=True))

    async def _handle(self, turn: Turn, event: Event) -> None:
        key = event.render(self._section.key) if self._section.key else self._section.label
        await turn.invoke(self._tool, {"key": key})

    async def _publish(self, turn: Turn, args: dict[str, Any]) -> None:
        done: asyncio.Future[CallError | None] = asyncio.get_running_loop().create_future()
        if self._has_stopped:
            raise self._stopped()
        self._requests.put_nowait((_outgoing(turn.event, args["key"]), done))
        self._unanswered.add(done)
        try:
            failure = await done
        finally:
            self._unanswered.discard(done)
        if failure:
            raise failure

    async def run(self) -> None:
        """The connection lives in this task, since one that a turn opened would count as that turn's work."""
        try:
            await self._serve()
        except anyio.get_cancelled_exc_class():  # a reload ends this task, and then waits for the turn
            self._has_stopped = True
            for done in self._unanswered:
                if not done.done():
                    done.set_result(self._stopped())
            raise

    def _stopped(self) -> CallError:
        return CallError(f"{self._part} has stopped on this worker", retry=True)

    async def _serve(self) -> None:
        request = await self._requests.get()
        while True:
            try:
                self._endpoint = self._locate()  # its password may have been rotated
                async with self._broker.writer(self._endpoint) as writer:
                    while True:
                        await self._send(writer, request)
                        request = await self._requests.get()
            except Exception as error:
                trouble = describe(error, self._endpoint)
                await self._plugin.report(self._part, trouble)
                _answer(request, CallError(trouble, retry=True))
                request = await self._next_after_failure(request[0].attributes["id"])

    async def _next_after_failure(self, event_id: str) -> _Request:
        """The retry may fall to another worker, and this one would then stay degraded until it next published."""
        while True:
            with anyio.move_on_after(_LOOK_EVERY):
                return await self._requests.get()
            with suppress(LedgerError):
                turns = await admin.unfinished_turns(self._kernel, self._name, limit=1)
                if not turns or turns[0].event.id != event_id:
                    await self._plugin.report(self._part, None)
                    return await self._requests.get()

    async def _send(self, writer: Writer, request: _Request) -> None:
        message, done = request
        if done.done():  # its turn has stopped, and another worker may have gone on
            return
        try:
            with anyio.fail_after(_PATIENCE):
                await writer.publish(message)
        except Refused as error:
            _answer(request, CallError(f"{self._part} refuses the event: {error}", retry=False))
        else:
            _answer(request, None)
        await self._plugin.report(self._part, None)


def _answer(request: _Request, failure: CallError | None) -> None:
    _, done = request
    if not done.done():
        done.set_result(failure)


def _outgoing(event: Event, key: str) -> Outgoing:
    attributes = {
        "specversion": "1.0",
        "id": event.id,
        "source": "quiesce",
        "type": event.subject,
        "time": datetime.fromtimestamp(event.time, UTC).isoformat(),
        DEPTH: str(event.depth),
    }
    if event.scope:
        attributes["scope"] = event.scope
    if event.headers:
        attributes |= trace_headers(event.headers)
    return Outgoing(dump_json(event.data), attributes, key)
