"""The HTTP API. docs/reference/inspector.md describes each route."""

import asyncio
import getpass
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import msgspec

from quiesce import InvalidInput, Update, admin
from quiesce.contracts.names import agent_handler

from ._overview import overview
from ._routes import PAGE, Nothing, event_stream, route
from .watching import ChartQuery, Deployment

_POLL = 1.0  # seconds between looks at the ledger for a live page


class _Message(msgspec.Struct, forbid_unknown_fields=True):
    data: Any
    handler: str = agent_handler("default")
    session: str | None = None
    scope: str | None = None
    id: str | None = None


class _Answer(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    approved: bool
    answer: Any = None


class _Letter(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    time: float | None = None


class _Retry(_Letter):
    fresh: bool = False
    again: bool = False


class _Session(msgspec.Struct, forbid_unknown_fields=True):
    session: str


class _Cancel(_Session):
    turn: str | None = None


class _Fork(_Session):
    new: str
    step: int
    turn: int | None = None
    results: dict[str, str] = {}
    repeat: list[str] = []


class _Search(msgspec.Struct, forbid_unknown_fields=True):
    q: str = ""
    after: str = ""


class _Turns(_Session):
    before: int | None = None


class _Live(msgspec.Struct, forbid_unknown_fields=True):
    session: str = ""


class _Streamed(_Message):
    through_waits: bool = False


class Api:
    def __init__(self, deployment: Deployment, stopping: Callable[[], bool]) -> None:
        self._deployment = deployment
        self._kernel = deployment.kernel
        self._stopping = stopping

    @route("GET", "/api/overview", ChartQuery)
    async def overview(self, query: ChartQuery) -> Any:
        return await overview(self._deployment, query)

    @route("GET", "/api/sessions", _Search)
    async def sessions(self, query: _Search) -> Any:
        names = await self._kernel.sessions(containing=query.q, after=query.after, limit=PAGE + 1)
        found = [await admin.session_status(self._kernel, name) for name in names[:PAGE]]
        rows = [msgspec.structs.replace(status, event=None) for status in found]
        return {"sessions": rows, "next": names[PAGE - 1] if len(names) > PAGE else None}

    @route("GET", "/api/session", _Turns)
    async def session(self, query: _Turns) -> Any:
        status = await admin.session_status(self._kernel, query.session)
        before = status.turns + 1 if query.before is None else min(query.before, status.turns + 1)
        after = await admin.seek_turn(self._kernel, query.session, lambda turn: turn.number < before - PAGE)
        turns = await self._kernel.history(query.session, after=after, limit=PAGE)
        earlier = [turn for turn in turns if turn.number < before]
        return {"status": status, "turns": await admin.with_whole_errors(self._kernel, earlier)}

    @route("GET", "/api/attention", Nothing)
    async def attention(self, _: Nothing) -> Any:
        questions = self._deployment.questions
        dead = self._deployment.dead
        return {"approvals": await questions.get(newest=True), "dead": await dead.get(newest=True)}

    @route("GET", "/api/live", _Live)
    async def live(self, query: _Live) -> Any:
        session = query.session
        if session:
            await admin.session_status(self._kernel, session)  # refuses a bad name while an error can still be sent
        return event_stream(self._changes(session))

    async def _changes(self, session: str) -> AsyncIterator[Any]:
        updates: asyncio.Queue[Update] = asyncio.Queue(10_000)

        def receive(update: Update) -> None:
            with suppress(asyncio.QueueFull):  # a slow page loses output, and catches up from the ledger
                updates.put_nowait(update)

        async with AsyncExitStack() as stack:
            if session:
                await stack.enter_async_context(self._kernel.watch(session, receive))
            seen = None
            due = 0.0
            clock = asyncio.get_running_loop().time
            while not self._stopping():
                if clock() >= due:
                    status = await admin.session_status(self._kernel, session) if session else None
                    now = {
                        "type": "changed",
                        "approvals": [question.id for question in await self._deployment.questions.get()],
                        "dead": [letter.id for letter in await self._deployment.dead.get()],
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

    async def _check_handler(self, message: _Message) -> None:
        handlers = await admin.handlers(self._kernel)
        if message.handler not in handlers:
            raise InvalidInput(f'there is no handler "{message.handler}". Use one of: {", ".join(handlers)}')

    @route("POST", "/api/send", _Message)
    async def send(self, sent: _Message) -> Any:
        await self._check_handler(sent)
        session, turn = await self._kernel.send(
            sent.handler, sent.data, session=sent.session, scope=sent.scope, id=sent.id
        )
        return {"session": session, "turn": turn}

    @route("POST", "/api/stream", _Streamed)
    async def stream(self, sent: _Streamed) -> Any:
        await self._check_handler(sent)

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

        return event_stream(updates())

    @route("POST", "/api/cancel", _Cancel)
    async def cancel(self, given: _Cancel) -> Any:
        if given.turn is not None:  # the kernel would go on to cancel the background jobs of one that has ended
            unfinished = await admin.unfinished_turns(self._kernel, given.session)
            if given.turn not in [turn.id for turn in unfinished]:
                return {"cancelled": False}
        return {"cancelled": await self._kernel.cancel(given.session, given.turn)}

    @route("POST", "/api/fork", _Fork)
    async def fork(self, given: _Fork) -> Any:
        kernel = self._kernel
        options: dict[str, Any] = {name: getattr(given, name) for name in ("turn", "step", "results", "repeat")}
        copied = await admin.fork_session(kernel, given.session, given.new, **options)
        last = (await kernel.history(given.new, limit=copied))[-1].number if copied else 0
        return {"session": given.new, "turn": last + 1}

    @route("POST", "/api/answer", _Answer)
    async def answer(self, given: _Answer) -> Any:
        desk = self._deployment.desk
        if desk is None:
            raise InvalidInput('answering needs the plugin "approvals": see `quiesce plugins`')
        await desk.answer(given.id, given.approved, by=getpass.getuser(), answer=given.answer)
        self._deployment.questions.expire()
        return {}

    @route("POST", "/api/retry", _Retry)
    async def retry(self, letter: _Retry) -> Any:
        await admin.retry_dead_letter(self._kernel, letter.id, fresh=letter.fresh, again=letter.again, time=letter.time)
        self._deployment.dead.expire()
        return {}

    @route("POST", "/api/discard", _Letter)
    async def discard(self, letter: _Letter) -> Any:
        await admin.discard_dead_letter(self._kernel, letter.id, time=letter.time)
        self._deployment.dead.expire()
        return {}
