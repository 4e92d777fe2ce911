"""The HTTP API. docs/reference/inspector.md describes each route."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, suppress
from typing import Annotated, Any

import msgspec

from quiesce import Failed, InvalidInput, Output, Update, admin
from quiesce.contracts.names import agent_handler, agent_of
from quiesce.lowlevel import check_name

from ._access import Access
from ._actions import read_actions
from ._overview import overview
from ._routes import PAGE, Nothing, route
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
    session: str | None = None

    def __post_init__(self) -> None:
        self.session = self.session or None


class _Actions(msgspec.Struct, forbid_unknown_fields=True):
    before: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f-]{0,40}$")] = ""


class _Streamed(_Message):
    through_waits: bool = False


class Api:
    def __init__(self, deployment: Deployment, stopping: Callable[[], bool]) -> None:
        self._deployment = deployment
        self._kernel = deployment.kernel
        self._stopping = stopping

    @route("GET", "/api/overview", ChartQuery)
    async def overview(self, query: ChartQuery, access: Access) -> Any:
        return await overview(self._deployment, query, access)

    @route("GET", "/api/sessions", _Search)
    async def sessions(self, query: _Search, access: Access) -> Any:
        names = []
        for scope in (None,) if access.scopes is None else access.scopes:
            names += await self._kernel.sessions(scope=scope, containing=query.q, after=query.after, limit=PAGE + 1)
        names.sort()
        found = [await access.status(name) for name in names[:PAGE]]
        rows = [msgspec.structs.replace(status, event=None) for status in found if access.sees(status.scope)]
        return {"sessions": rows, "next": names[PAGE - 1] if len(names) > PAGE else None}

    @route("GET", "/api/session", _Turns)
    async def session(self, query: _Turns, access: Access) -> Any:
        status = await access.status(query.session)
        before = status.turns + 1 if query.before is None else min(query.before, status.turns + 1)
        after = await admin.seek_turn(self._kernel, query.session, lambda turn: turn.number < before - PAGE)
        turns = await self._kernel.history(query.session, after=after, limit=PAGE)
        earlier = [turn for turn in turns if turn.number < before]
        return {"status": status, "turns": await admin.with_whole_errors(self._kernel, earlier)}

    @route("GET", "/api/attention", Nothing)
    async def attention(self, _: Nothing, access: Access) -> Any:
        return {"approvals": await access.questions(newest=True), "dead": await access.dead_letters(newest=True)}

    @route("GET", "/api/live", _Live)
    async def live(self, query: _Live, access: Access) -> Any:
        session = query.session
        if session:
            await admin.session_status(self._kernel, session)  # refuses a bad name while an error can still be sent
        return self._changes(session or "", access)

    async def _changes(self, session: str, access: Access) -> AsyncIterator[Any]:
        updates: asyncio.Queue[Update] = asyncio.Queue(10_000)

        def receive(update: Update) -> None:
            with suppress(asyncio.QueueFull):  # a slow page loses output, and catches up from the ledger
                updates.put_nowait(update)

        async with AsyncExitStack() as stack:
            if session:
                await stack.enter_async_context(self._kernel.watch(session, receive))
            seen = None
            allowed = None  # the turn whose output has been found to be the member's
            due = 0.0
            clock = asyncio.get_running_loop().time
            while not self._stopping():
                if clock() >= due:
                    status = await admin.session_status(self._kernel, session) if session else None
                    if status and not access.sees(status.scope):
                        return
                    now = {
                        "type": "changed",
                        "approvals": [question.id for question in await access.questions()],
                        "dead": [letter.id for letter in await access.dead_letters()],
                        "session": status and [status.version, status.state],
                    }
                    if now != seen:
                        yield (seen := now)
                    due = clock() + _POLL
                try:
                    update = await asyncio.wait_for(updates.get(), max(due - clock(), 0.01))
                except TimeoutError:
                    continue
                is_known = access.sees_all or (isinstance(update, Output) and update.turn == allowed)
                if is_known or await self._sees_update(session, update, access):
                    allowed = update.turn
                    yield update

    async def _sees_update(self, session: str, update: Update, access: Access) -> bool:
        """Another scope's message fails in this session, and this session's name may pass to another scope."""
        if not await access.sees_session(session):
            return False
        if isinstance(update, Failed):
            with suppress(InvalidInput):  # a turn that is cancelled leaves no dead letter
                letter = await admin.dead_letter(self._kernel, update.turn)
                return letter.scope is None or access.sees(letter.scope)
        return True

    async def _scope_of(self, session: str) -> str | None:
        return (await admin.session_status(self._kernel, session)).scope

    async def _address(self, message: _Message, access: Access) -> str | None:
        """Check its handler, and hold it to the member's scopes. Returns the scope that its turn will have."""
        handlers = await access.handlers()
        if access.scopes is not None:
            handlers = [name for name in handlers if agent_of(name)]  # others may act for the whole deployment
            own = [await self._scope_of(message.session)] if message.session else sorted(access.scopes)
            if message.scope is None and len(own) == 1:
                message.scope = own[0]
            if message.scope not in own:
                raise InvalidInput(f"the message's scope must be one of: {', '.join(map(str, own))}")
        if message.handler not in handlers:
            raise InvalidInput(f'there is no handler "{message.handler}". Use one of: {", ".join(handlers)}')
        if message.scope is not None:
            return check_name(message.scope, "a scope")
        return None if message.session is None else await self._scope_of(message.session)

    @route("POST", "/api/send", _Message)
    async def send(self, sent: _Message, access: Access) -> Any:
        scope = await self._address(sent, access)
        async with access.acting("send", scope, sent.session) as action:
            action.session, action.target = await self._kernel.send(
                sent.handler, sent.data, session=sent.session, scope=sent.scope, id=sent.id, headers=access.headers
            )
        return {"session": action.session, "turn": action.target}

    @route("POST", "/api/stream", _Streamed)
    async def stream(self, sent: _Streamed, access: Access) -> Any:
        scope = await self._address(sent, access)
        sending = self._kernel.stream(
            sent.handler,
            sent.data,
            session=sent.session,
            scope=sent.scope,
            id=sent.id,
            headers=access.headers,
            through_waits=sent.through_waits,
        )

        async def updates() -> AsyncIterator[Any]:
            async with AsyncExitStack() as stack:
                async with access.acting("send", scope, sent.session) as action:
                    stream = await stack.enter_async_context(sending)
                    action.session = stream.session
                    action.target = stream.turn
                yield {"type": "accepted", "session": stream.session, "turn": stream.turn}
                async for update in stream:
                    yield update

        return updates()

    @route("POST", "/api/cancel", _Cancel)
    async def cancel(self, given: _Cancel, access: Access) -> Any:
        if given.turn is not None:  # the kernel would go on to cancel the background jobs of one that has ended
            unfinished = await admin.unfinished_turns(self._kernel, given.session)
            if given.turn not in [turn.id for turn in unfinished]:
                return {"cancelled": False}
        status = await admin.session_status(self._kernel, given.session)
        async with access.acting("cancel", status.scope, given.session, given.turn or status.turn) as action:
            cancelled = await self._kernel.cancel(given.session, given.turn)
            action.outcome = "done" if cancelled else "refused"
        return {"cancelled": cancelled}

    @route("POST", "/api/fork", _Fork)
    async def fork(self, given: _Fork, access: Access) -> Any:
        kernel = self._kernel
        start = f"{given.session}-fork-"
        if not (access.sees_all or given.new.startswith(start)):  # or it could take a name that another scope needs
            raise InvalidInput(f'the name of the new session must begin with "{start}"')
        options: dict[str, Any] = {name: getattr(given, name) for name in ("turn", "step", "results", "repeat")}
        new = check_name(given.new, "a session")
        async with access.acting("fork", await self._scope_of(given.session), given.session, new):
            copied = await admin.fork_session(kernel, given.session, new, **options)
        last = (await kernel.history(given.new, limit=copied))[-1].number if copied else 0
        return {"session": given.new, "turn": last + 1}

    @route("POST", "/api/answer", _Answer, needs="approver")
    async def answer(self, given: _Answer, access: Access) -> Any:
        desk = self._deployment.desk
        if desk is None:
            raise InvalidInput('answering needs the plugin "approvals": see `quiesce plugins`')
        question = await desk.find(given.id)
        if question is None or not access.sees(question.scope):
            raise InvalidInput(f'"{given.id}" is not open: it is unknown, answered or expired, or its turn has ended')
        async with access.acting("approve" if given.approved else "deny", question.scope, question.session, given.id):
            await desk.answer(given.id, given.approved, by=access.member.name, answer=given.answer)
        self._deployment.questions.expire()
        return {}

    @route("POST", "/api/retry", _Retry)
    async def retry(self, given: _Retry, access: Access) -> Any:
        letter = await admin.dead_letter(self._kernel, given.id)
        action = "start over" if given.fresh else "call again" if given.again else "retry"
        async with access.acting(action, await access.scope_of_letter(letter), letter.session, letter.id):
            await admin.retry_dead_letter(self._kernel, given.id, fresh=given.fresh, again=given.again, time=given.time)
        self._deployment.dead.expire()
        return {}

    @route("POST", "/api/discard", _Letter)
    async def discard(self, given: _Letter, access: Access) -> Any:
        letter = await admin.dead_letter(self._kernel, given.id)
        async with access.acting("discard", await access.scope_of_letter(letter), letter.session, letter.id):
            await admin.discard_dead_letter(self._kernel, given.id, time=given.time)
        self._deployment.dead.expire()
        return {}

    @route("GET", "/api/actions", _Actions)
    async def actions(self, query: _Actions, access: Access) -> Any:
        found = await read_actions(self._kernel, access.scopes, query.before, PAGE + 1)
        return {"actions": found[:PAGE], "next": found[PAGE - 1].id if len(found) > PAGE else None}
