"""Advertises this worker's tools, and runs them for other processes."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

import anyio
import msgspec

from quiesce import CallError, Generation, Kernel, LedgerError, QuiesceError, Tool, Turn
from quiesce.contracts.names import ERRORS_PLUGIN, SECRETS_PLUGIN
from quiesce.contracts.network import Network
from quiesce.lowlevel import FarEnd
from quiesce.shared.offers import Offer, offer_of, takes_turn
from quiesce.shared.tracing import under

from . import _wire
from ._wire import FORMAT, HEARTBEAT, Advertisement, Aside, Call, Cancel, Problem, encode

_TICK = 0.1
_GRACE = 1.0  # so that it is the caller's deadline that ends a call, unless the caller has gone
_logger = logging.getLogger("quiesce")


class Provider:
    def __init__(self, kernel: Kernel, network: Network) -> None:
        self._kernel = kernel
        self._network = network
        self._id = secrets.token_hex(10)
        self._generation: Generation | None = None
        self._offered: dict[str, tuple[Tool, str, Offer]] = {}
        self._advertised = 0
        self._calls: dict[str, _Served] = {}

    async def run(self) -> None:
        def receive(data: bytes | None) -> None:
            try:
                frame = _wire.decode_for_provider(data or b"")
            except (ValueError, RecursionError) as error:
                _logger.warning("a caller sent something that is not in the wire format: %s", error)
                return
            if isinstance(frame, Call):
                if frame.id not in self._calls:
                    self._calls[frame.id] = _Served(frame.id)
                    tasks.start_soon(self._serve, frame)
            elif frame.id in self._calls:
                self._calls[frame.id].take(frame)

        async with anyio.create_task_group() as tasks, self._network.listen(_wire.provider_address(self._id), receive):
            try:
                await self._keep_advertising()
            finally:
                with anyio.move_on_after(1, shield=True):
                    await self._advertise([])

    async def _keep_advertising(self) -> None:
        shown = None
        pages = list[bytes]()
        due = 0.0
        while True:
            now = (self._offers(), self._kernel.worker_id)
            if now != shown:
                shown = now
                pages = list(self._pages(now[1])) if now[1] else []
                due = 0.0
            if anyio.current_time() >= due and await self._advertise(pages):
                due = anyio.current_time() + HEARTBEAT
            await anyio.sleep(_TICK)

    async def _advertise(self, pages: list[bytes]) -> bool:
        try:
            for number in range(max(len(pages), self._advertised)):
                await self._network.advertise(f"{self._id}.{number}", pages[number] if number < len(pages) else None)
        except LedgerError:
            return False
        self._advertised = len(pages)
        return True

    def _offers(self) -> dict[str, tuple[Tool, str, Offer]]:
        generation = self._kernel.mounts
        if generation is not self._generation:
            own = [m.service for m in generation.all if isinstance(m.service, Tool) and not m.fallback]
            self._generation = generation
            self._offered = {tool.name: self._offer(tool) for tool in own if not tool.meta.get("local")}
        return self._offered

    def _offer(self, tool: Tool) -> tuple[Tool, str, Offer]:
        old = self._offered.get(tool.name)
        if old and old[0] is tool:
            return old
        offer = offer_of(tool)
        contract = offer.contract()
        since = old[2].since if old and old[1] == contract else self._kernel.clock()
        return tool, contract, msgspec.structs.replace(offer, since=since)

    def _pages(self, worker: str) -> Iterator[bytes]:
        room = self._network.capacity - 256
        page = Advertisement(FORMAT, self._id, [], worker)
        size = 0
        for _, _, offer in self._offered.values():
            data = encode(offer)
            if len(data) >= room:
                _logger.warning('tool "%s" is not shared: its schema is past the payload limit', offer.name)
                continue
            if size + len(data) >= room:
                yield encode(page)
                page.tools = []
                size = 0
            page.tools.append(msgspec.Raw(data))
            size += len(data) + 1
        if page.tools:
            yield encode(page)

    async def _serve(self, call: Call) -> None:
        served = self._calls[call.id]
        if call.timeout is not None:
            served.cancel_scope.deadline = anyio.current_time() + call.timeout + _GRACE
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(served.forward, lambda frame: self._send(call, frame))
                with served.cancel_scope:
                    ending = await self._run(call, served)
                    tasks.cancel_scope.shield = True  # a result that is ready still leaves a worker that is closing
                    served.frames.put_nowait(encode(ending))
                if served.has_missed_one:
                    served.frames.put_nowait(encode(Problem("a message was lost", "interrupted", asides=served.told)))
                served.frames.put_nowait(None)
        finally:
            del self._calls[call.id]

    async def _run(self, call: Call, served: "_Served") -> _wire.ToCaller:
        offered = self._offers().get(call.tool)
        if not offered or offered[1] != call.contract or not self._kernel.worker_id:
            return _wire.Unavailable()
        kernel = self._kernel
        tool = offered[0]
        hooked = [plugin for plugin in call.hooked if plugin not in (ERRORS_PLUGIN, SECRETS_PLUGIN)]

        async def run(turn: Turn) -> bytes:
            with under(call.traceparent):
                return await kernel.lend(tool, call.args, turn, hooked=hooked)

        journals_timers = tool.kind == "tool" and takes_turn(tool)
        try:
            served.far = FarEnd(
                call.turn, served.tell, journals_timers=journals_timers, clock=kernel.clock, mounts=kernel.mounts
            )
            return _wire.Result(msgspec.Raw(await served.far.run(run)), served.told)
        except CallError as error:
            return Problem(str(error), error.code, error.retry, served.told)
        except (QuiesceError, ValueError) as error:
            return Problem(str(error), retry=False, asides=served.told)

    async def _send(self, call: Call, frame: bytes) -> None:
        with suppress(LedgerError):
            await self._network.send(_wire.call_address(call.id), frame)


class _Served:
    """The provider's end of one call."""

    def __init__(self, id: str) -> None:
        self.cancel_scope = anyio.CancelScope()
        self.far: FarEnd | None = None
        self.frames: asyncio.Queue[bytes | None] = asyncio.Queue()  # for the caller, and then None
        self.told = 0  # asides
        self.has_missed_one = False
        self._id = id
        self._heard = 0

    def tell(self, message: bytes) -> None:
        self.told += 1
        self.frames.put_nowait(encode(Aside(self._id, self.told, msgspec.Raw(message))))

    def take(self, frame: Cancel | Aside) -> None:
        if isinstance(frame, Aside) and frame.number == self._heard + 1 and self.far:
            self._heard += 1
            self.far.receive(frame.message)
        else:
            self.has_missed_one |= isinstance(frame, Aside)
            self.cancel_scope.cancel()

    async def forward(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            frame: bytes | None = encode(_wire.Alive())
            with anyio.move_on_after(HEARTBEAT):
                frame = await self.frames.get()
            if frame is None:
                return
            await send(frame)
