"""One call to one provider."""

import asyncio
import math
import secrets
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any

import anyio
import msgspec
from anyio.streams.memory import MemoryObjectReceiveStream

from quiesce import CallError, InvalidInput, LedgerError, Turn
from quiesce.contracts.network import EXPIRY, Network
from quiesce.lowlevel import serve_turn
from quiesce.shared.tracing import current_traceparent

from . import _wire
from ._wire import HEARTBEAT, Answer, Aside, Ask, Problem, Result, Unavailable, encode

Outcome = Result | Problem | Unavailable | None  # None if the provider falls silent, or a message is lost
_PART = ("after", "before", "limit", "reverse")  # of a collection


class Exchange:
    def __init__(self, network: Network, provider: str, turn: Turn) -> None:
        self._id = secrets.token_hex(12)
        self._network = network
        self._address = _wire.provider_address(provider)
        self._turn = turn
        self._near = serve_turn(turn, self._tell)
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self._told = 0  # asides
        self._heard = 0
        self._has_asked_or_shown = False
        self._answering: set[asyncio.Task[None]] = set()
        self._turn_context = copy_context()
        self._carrying = anyio.CancelScope()

    @property
    def seen_from_outside(self) -> bool:
        """It has done what another try would repeat."""
        return self._has_asked_or_shown or self._near.has_acted

    async def run(self, tool: str, contract: str, args: dict[str, Any]) -> Outcome:
        turn = self._turn
        left = anyio.current_effective_deadline() - anyio.current_time()
        timeout = None if left == math.inf else max(left, 0)
        opening = msgspec.Raw(self._near.opening())
        call = _wire.Call(self._id, tool, contract, args, turn.idempotency_key, timeout, opening, turn.mounts.hooked)
        call.traceparent = current_traceparent()
        # The network's tasks and timers are not the turn's, or they would keep it from being parked.
        carrier = asyncio.Task(self._carry(encode(call)), context=Context())
        try:
            outcome: Outcome = await self._near.run()
        finally:
            self._carrying.cancel()
            for task in self._answering:
                task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([carrier, *self._answering])
        return outcome

    def _tell(self, message: bytes) -> None:
        self._told += 1
        self._outgoing.put_nowait(encode(Aside(self._id, self._told, msgspec.Raw(message))))

    async def _carry(self, request: bytes) -> None:
        try:
            with self._carrying:
                self._near.finish(await self._exchange(request))
        except Exception as error:
            self._near.fail(error)

    async def _exchange(self, request: bytes) -> Outcome:
        outcome = None
        reply = _wire.call_address(self._id)
        arrive, frames = anyio.create_memory_object_stream[bytes | None](math.inf)
        with arrive, frames:
            async with self._network.listen(reply, arrive.send_nowait):
                if not self._network.connected:
                    return Unavailable()
                try:
                    async with anyio.create_task_group() as tasks:
                        await self._send(request, reply)
                        tasks.start_soon(self._keep_sending)
                        outcome = await self._until_it_ends(frames)
                        tasks.cancel_scope.cancel()
                finally:
                    if outcome is None:
                        with anyio.move_on_after(1, shield=True):
                            await self._send(encode(_wire.Cancel(self._id)))
        return outcome

    async def _until_it_ends(self, frames: MemoryObjectReceiveStream[bytes | None]) -> Outcome:
        silence = 0.0
        while silence < EXPIRY:
            silence += HEARTBEAT / 2  # in steps, so that a stall of our own counts as one
            with anyio.move_on_after(HEARTBEAT / 2):
                frame = _read(await frames.receive())
                silence = 0
                if self._has_missed_one(frame):
                    return None
                if outcome := self._take(frame):
                    return outcome
        return None

    def _has_missed_one(self, frame: _wire.ToCaller) -> bool:
        if isinstance(frame, Aside):
            return frame.number != self._heard + 1
        return isinstance(frame, (Result, Problem)) and frame.asides > self._heard

    async def _keep_sending(self) -> None:
        while True:
            await self._send(await self._outgoing.get())

    async def _send(self, frame: bytes, reply: str | None = None) -> None:
        with suppress(LedgerError):  # a lost frame shows as silence, or as a gap
            await self._network.send(self._address, frame, reply)

    def _take(self, frame: _wire.ToCaller) -> Outcome:
        try:
            if isinstance(frame, Aside):
                self._heard += 1
                self._near.receive(frame.message)
            elif isinstance(frame, Ask):
                task = asyncio.Task(self._answer(frame), context=self._turn_context.copy())
                self._answering.add(task)
                task.add_done_callback(self._answering.discard, context=Context())
            elif isinstance(frame, _wire.Output):
                self._has_asked_or_shown = True
                self._turn.output(frame.kind, frame.data)
            elif isinstance(frame, _wire.Usage):
                self._turn.record_usage(**frame.amounts)
        except InvalidInput as error:
            return Problem(str(error), retry=False)
        return frame if isinstance(frame, (Result, Problem, Unavailable)) else None

    async def _answer(self, ask: Ask) -> None:
        answer = Answer(self._id, ask.number)
        turn = self._turn
        absent = object()
        try:
            if ask.verb == "get":
                value = await turn.state.get(ask.name, absent)
                answer.value = [] if value is absent else [value]
            elif ask.verb == "scan":
                span = {name: ask.args[name] for name in _PART if name in ask.args}
                answer.value = await turn.state.scan(ask.name, **span)
            else:
                self._has_asked_or_shown = True
                answer.value = await turn.call(ask.name, ask.args, key=ask.key)
        except CallError as error:
            answer.error = Problem(str(error), error.code, error.retry)
        except InvalidInput as error:
            answer.error = Problem(str(error), "invalid", False)
        self._outgoing.put_nowait(encode(answer))


def _read(data: bytes | None) -> _wire.ToCaller:
    if data is None:
        return Unavailable()
    try:
        frame: _wire.ToCaller = _wire.decode_for_caller(data)
    except (ValueError, RecursionError) as error:
        return Problem(f"the provider sent something that is not in the wire format: {error}", retry=False)
    return frame
