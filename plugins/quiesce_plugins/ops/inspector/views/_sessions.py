"""The list of sessions, one session's turns, and the output of the one that runs."""

from collections.abc import AsyncIterator, Callable
from heapq import nlargest
from itertools import chain
from typing import Any

import msgspec

from quiesce import Committed, Failed, InvalidInput, admin
from quiesce.admin import SessionStatus, UnfinishedTurn
from quiesce.contracts.messages import MESSAGE, UNFINISHED

from .._access import Access
from .._routes import PAGE, Position, route
from ..watching import Deployment
from ._attention import with_prompt

_TURNS = 20
_LISTEN = 0.5


class _Search(msgspec.Struct, forbid_unknown_fields=True):
    """`time` and `name` are those of the last session of the page before."""

    q: str = ""
    state: str = ""
    scope: str = ""
    time: float | None = None
    name: str = ""


class _Turns(msgspec.Struct, forbid_unknown_fields=True):
    session: str
    after: Position | None = None
    before: Position | None = None


class _Turn(msgspec.Struct, forbid_unknown_fields=True):
    session: str
    turn: str


class Sessions:
    def __init__(self, deployment: Deployment, stopping: Callable[[], bool]) -> None:
        self._deployment = deployment
        self._kernel = deployment.kernel
        self._stopping = stopping

    @route("GET", "/page/sessions", _Search)
    async def sessions(self, query: _Search, access: Access) -> Any:
        catalogue = self._deployment.catalogue
        before = None if query.time is None else (query.time, query.name)
        await self._deployment.census.get()  # which tells the catalogue of the unfinished ones
        await catalogue.keep_up()
        scopes = [query.scope] if access.scopes is None else [s for s in access.scopes if query.scope in ("", s)]
        lists = (catalogue.newest(PAGE + 1, query.state, scope, query.q, before) for scope in scopes)
        places = nlargest(PAGE + 1, chain.from_iterable(lists))
        found = await catalogue.read([name for _, name in places[:PAGE]])
        fitting = [each for each in found if query.state in ("", each.state, *(wait.kind for wait in each.waits))]
        return {
            "sessions": [
                msgspec.structs.replace(await access.own_part(status), event=None)
                for status in fitting
                if access.sees(status.scope)
            ],
            "next": places[PAGE - 1] if len(places) > PAGE else None,
            "known": catalogue.count(access.scopes),
            "whole": catalogue.is_whole,
        }

    @route("GET", "/page/session", _Turns)
    async def session(self, query: _Turns, access: Access) -> Any:
        kernel = self._kernel
        name = query.session
        if query.before is not None:
            turns = await kernel.history(name, before=query.before, limit=_TURNS, reverse=True)
            return {"turns": await admin.with_whole_errors(kernel, turns[::-1])}
        status, unfinished = await self._unfinished(name)
        # Read second, so that a turn which ends meanwhile is in both lists, and not in neither.
        after = query.after or await admin.seek_turn(kernel, name, lambda turn: turn.number <= status.turns - _TURNS)
        turns = await kernel.history(name, after=after, limit=10 * _TURNS)
        oldest = await kernel.history(name, limit=1)  # the page lets go of those that have been removed
        asked = [each for each in await access.questions() if name in (each.origin, each.session)]
        return {
            "status": msgspec.structs.replace(await access.own_part(status), event=None),
            "turns": await admin.with_whole_errors(kernel, turns),
            "unfinished": [await self._as_it_stands(turn) for turn in unfinished],
            "first": oldest[0].position if oldest else None,
            "details": await self._details(name, access) if unfinished else None,
            "questions": [await with_prompt(kernel, each) for each in asked[:PAGE]],
        }

    async def _as_it_stands(self, turn: UnfinishedTurn) -> dict[str, Any]:
        is_cancelled = turn.state == "queued" and await admin.is_cancelled(self._kernel, turn.id)
        return msgspec.structs.asdict(with_open_calls(turn)) | {"is_cancelled": is_cancelled}

    async def _unfinished(self, name: str) -> tuple[SessionStatus, list[UnfinishedTurn]]:
        """The turns follow those that the status counts, unless the session never stands still."""
        for _ in range(5):
            status = await admin.session_status(self._kernel, name)
            turns = await admin.unfinished_turns(self._kernel, name, limit=_TURNS)
            if status.turn == (turns[0].id if turns else None):
                return status, turns
        return status, []

    async def _details(self, name: str, access: Access) -> dict[str, Any] | None:
        try:
            found = await admin.session_details(self._kernel, name)
        except InvalidInput:  # it has just been deleted
            return None
        if found.queued and not access.sees_all:  # another scope's messages queue there until they are refused
            found.queued = max(len(await admin.unfinished_turns(self._kernel, name)) - 1, 0)
        errors = [each for each in found.errors if each.turn == found.status.turn]
        return {"turn": found.status.turn, "waits": found.waits, "queued": found.queued, "errors": errors}

    @route("GET", "/page/output", _Turn)
    async def output(self, query: _Turn, access: Access) -> Any:
        await admin.session_status(self._kernel, query.session)  # refuses a bad name while an error can still be sent
        if not (access.sees_all or await self._is_recent(query.session, query.turn)):
            raise InvalidInput(f'session "{query.session}" has no such turn among its last')
        return self._output(query.session, query.turn)

    async def _is_recent(self, session: str, turn: str) -> bool:
        """Following a turn finds its dead letter by the id alone, whichever session it is of."""
        unfinished = [each.id for each in await admin.unfinished_turns(self._kernel, session)]
        ended = [each.id for each in await self._kernel.history(session, limit=_TURNS, reverse=True)]
        return turn in unfinished + ended

    async def _output(self, session: str, turn: str) -> AsyncIterator[Any]:
        """Lists of updates, from the start of the attempt that is running."""
        async with self._kernel.follow(session, turn, through_waits=True) as stream:
            while not self._stopping():
                updates = await stream.take(_LISTEN)
                if updates:
                    yield updates
                    if isinstance(updates[-1], Committed | Failed):
                        return


def with_open_calls(turn: UnfinishedTurn) -> UnfinishedTurn:
    """Its log closes each call that still waits, in case the turn stops there. Those have not failed."""

    def is_open(block: Any) -> bool:
        return isinstance(block, dict) and block.get("type") == "tool_result" and block.get("content") == UNFINISHED

    for entry in turn.log:
        if entry.kind == MESSAGE and isinstance(entry.data, dict) and isinstance(entry.data.get("content"), list):
            entry.data["content"] = [block for block in entry.data["content"] if not is_open(block)]
    return turn
