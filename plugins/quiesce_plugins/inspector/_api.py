"""The HTTP API. docs/inspector.md describes each route."""

import asyncio
import getpass
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from quiesce import InvalidInput, Kernel, Update, admin
from quiesce.contracts.control import Approvals, Question

from ._recordings import HOW_TO_RECORD, read_traces
from ._timeline import context, frames

T = TypeVar("T")
_PAGE = 50
_LARGEST_BODY = 8 * 2**20
_POLL = 1.0  # seconds between looks at the ledger for a live page


class _Message(msgspec.Struct, forbid_unknown_fields=True):
    data: Any
    handler: str = "agent:default"
    session: str | None = None
    scope: str | None = None
    id: str | None = None
    through_waits: bool = False


class _Answer(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    approved: bool
    answer: Any = None


class _Letter(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    fresh: bool = False


class _Session(msgspec.Struct, forbid_unknown_fields=True):
    session: str


class Api:
    def __init__(self, kernel: Kernel, stopping: Callable[[], bool]) -> None:
        self._kernel = kernel
        self._stopping = stopping
        self.routes = {
            "GET": [self.sessions, self.session, self.turn, self.live, self.system, self.state, self.attention],
            "POST": [self.send, self.stream, self.cancel, self.answer, self.retry, self.discard],
        }

    async def sessions(self, request: Request) -> Any:
        query = request.query_params
        names = await self._kernel.sessions(
            containing=query.get("q", ""), after=query.get("after", ""), limit=_PAGE + 1
        )
        rows = [
            msgspec.structs.replace(await admin.session_status(self._kernel, name), event=None)
            for name in names[:_PAGE]
        ]
        return {"sessions": rows, "next": names[_PAGE - 1] if len(names) > _PAGE else None}

    async def session(self, request: Request) -> Any:
        name = _required(request, "session")
        status, turns = await admin.session_status(self._kernel, name), await self._kernel.history(name)
        before = _number(request, "before") if "before" in request.query_params else status.turns + 1
        return {"status": status, "turns": [turn for turn in turns if turn.number < before][-_PAGE:]}

    async def turn(self, request: Request) -> Any:
        name, number = _required(request, "session"), _number(request, "number")
        status = await admin.session_status(self._kernel, name)
        record = next((turn for turn in await self._kernel.history(name) if turn.number == number), None)
        if record:
            id, event = record.id, record.event
        elif status.turn and status.event and number == status.turns + 1:
            id, event = status.turn, status.event
        else:
            raise InvalidInput(f'session "{name}" has no turn {number}')
        traces = await read_traces(self._kernel, name, status.scope, id, number)
        committed = traces and record and record.status == "committed"
        return {
            "id": id,
            "record": record,
            "causes": [*await admin.causes(self._kernel, event), event],
            "origin": traces[-1].context.get("origin") if traces else None,
            "attempts": [{"start": trace.start, "end": trace.end} for trace in traces],
            "frames": frames(traces),
            "context": context(traces, record.calls if record else []),
            "edge": {"writes": traces[-1].writes, "events": traces[-1].events} if committed else None,
            "hint": HOW_TO_RECORD if record and not traces else None,
        }

    async def system(self, request: Request) -> Any:
        kernel = self._kernel
        mounts = [
            {"name": mount.name, "contract": mount.contract.rpartition(".")[2], "plugin": mount.plugin}
            for mount in kernel.mounts.mounts
        ]
        return {"mounts": mounts, "plugins": kernel.plugins, "workers": await admin.workers(kernel)}

    async def state(self, request: Request) -> Any:
        collection, after = request.query_params.get("collection", "").strip("/"), request.query_params.get("after", "")
        prefix, found = collection and f"{collection}/", await self._kernel.scan(collection, type=msgspec.Raw)
        rows: dict[str, dict[str, Any]] = {}
        for key, value in found.items():
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash:
                rows.setdefault(f"{prefix}{name}/", {"keys": 0})["keys"] += 1
            else:
                rows[key] = {"value": value}
        keys = sorted(key for key in rows if key > after)
        following = keys[_PAGE - 1] if len(keys) > _PAGE else None
        return {"rows": [{"key": key, **rows[key]} for key in keys[:_PAGE]], "next": following}

    async def attention(self, request: Request) -> Any:
        return {"approvals": await self._questions(), "dead": await admin.dead_letters(self._kernel)}

    async def _questions(self) -> list[Question]:
        return await desk.pending() if (desk := self._desk()) else []

    def _desk(self) -> Approvals | None:
        return next(iter(self._kernel.mounts.services(Approvals).values()), None)  # type: ignore[type-abstract]

    async def live(self, request: Request) -> Any:
        session = request.query_params.get("session")
        if session:
            await admin.session_status(self._kernel, session)  # refuses a bad name while an error can still be sent
        return _event_stream(self._changes(session))

    async def _changes(self, session: str | None) -> AsyncIterator[Any]:
        updates: asyncio.Queue[Update] = asyncio.Queue(10_000)

        def receive(update: Update) -> None:
            with suppress(asyncio.QueueFull):  # a slow page loses output, and catches up from the ledger
                updates.put_nowait(update)

        async with AsyncExitStack() as stack:
            if session:
                await stack.enter_async_context(self._kernel.watch(session, receive))
            seen, due, clock = None, 0.0, asyncio.get_running_loop().time
            while not self._stopping():
                if clock() >= due:
                    status = await admin.session_status(self._kernel, session) if session else None
                    now = {
                        "type": "changed",
                        "approvals": [question.id for question in await self._questions()],
                        "dead": [letter.id for letter in await admin.dead_letters(self._kernel)],
                        "session": status and [status.version, status.state],
                    }
                    if now != seen:
                        yield (seen := now)
                    due = clock() + _POLL
                try:
                    update = await asyncio.wait_for(updates.get(), max(due - clock(), 0.01))
                except TimeoutError:
                    continue
                yield update

    async def _message(self, request: Request) -> _Message:
        message = await _body(request, _Message)
        handlers = await admin.handlers(self._kernel)
        if message.handler not in handlers:
            raise InvalidInput(f'there is no handler "{message.handler}". Use one of: {", ".join(handlers)}')
        return message

    async def send(self, request: Request) -> Any:
        sent = await self._message(request)
        session, turn = await self._kernel.send(
            sent.handler, sent.data, session=sent.session, scope=sent.scope, id=sent.id
        )
        return {"session": session, "turn": turn}

    async def stream(self, request: Request) -> Any:
        sent = await self._message(request)

        async def updates() -> AsyncIterator[Any]:
            async with self._kernel.stream(
                sent.handler,
                sent.data,
                session=sent.session,
                scope=sent.scope,
                id=sent.id,
                through_waits=sent.through_waits,
            ) as stream:
                yield {"type": "accepted", "session": stream.session, "turn": stream.turn}
                async for update in stream:
                    yield update

        return _event_stream(updates())

    async def cancel(self, request: Request) -> Any:
        return {"cancelled": await self._kernel.cancel((await _body(request, _Session)).session)}

    async def answer(self, request: Request) -> Any:
        given = await _body(request, _Answer)
        if (desk := self._desk()) is None:
            raise InvalidInput('answering needs the plugin "approvals": see `quiesce plugins`')
        await desk.answer(given.id, given.approved, by=getpass.getuser(), answer=given.answer)
        return {}

    async def retry(self, request: Request) -> Any:
        letter = await _body(request, _Letter)
        await admin.retry_dead_letter(self._kernel, letter.id, fresh=letter.fresh)
        return {}

    async def discard(self, request: Request) -> Any:
        await admin.discard_dead_letter(self._kernel, (await _body(request, _Letter)).id)
        return {}


def _event_stream(items: AsyncIterator[Any]) -> Response:
    async def lines() -> AsyncIterator[bytes]:
        try:
            async for item in items:
                yield b"data: %b\n\n" % msgspec.json.encode(item)
        except InvalidInput as error:
            yield b"data: %b\n\n" % msgspec.json.encode({"type": "error", "error": str(error)})

    return StreamingResponse(lines(), media_type="text/event-stream")


async def _body(request: Request, kind: type[T]) -> T:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LARGEST_BODY:
            raise InvalidInput("the body is larger than 8 MiB")
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(f"the body does not fit this route: {error}") from None


def _required(request: Request, name: str) -> str:
    if not (value := request.query_params.get(name)):
        raise InvalidInput(f'the query needs "{name}"')
    return value


def _number(request: Request, name: str) -> int:
    if not (text := _required(request, name)).isdecimal() or len(text) > 18:
        raise InvalidInput(f'"{name}" must be a whole number')
    return int(text)
