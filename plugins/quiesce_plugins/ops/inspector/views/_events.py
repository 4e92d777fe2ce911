"""What has arrived, and where it went.

The ledger keeps no note of routing. So today's triggers say where to look, and only what is found there is reported.
"""

from typing import Any

import msgspec

from quiesce import Event, InvalidInput, Kernel, Trigger, admin, suggest
from quiesce.admin import DeadLetter, LoggedEvent
from quiesce.contracts.agent import FILTERED_OPTION

from .._routes import Position, route
from ..watching import Deployment, target_of

_SHOWN = 25
_SEARCHED = 1000  # events for one page, or turns of one session
_PAGE = 50
_FILTERS = ("when", "cooldown", "rule", "debounce", "batch")
_SKEW = 5.0


class _Search(msgspec.Struct, forbid_unknown_fields=True):
    q: str = ""
    before: Position | None = None


class _Outcome(msgspec.Struct, omit_defaults=True):
    """`state` is that of a turn, or "dead", "filtered" or "unknown". `note` is its error, or the filters' word."""

    state: str
    session: str | None = None
    turn: int | None = None
    note: str | None = None


_Found = dict[str | tuple[str, float, str], _Outcome]  # by a turn's id, and by its event's id and time and its handler


class Events:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._kernel = deployment.kernel

    @route("GET", "/page/events", _Search)
    async def events(self, query: _Search) -> Any:
        found, following = await self._search(query.q.casefold(), query.before)
        triggers = await admin.triggers(self._kernel)
        dead = await self._deployment.dead.get()
        tracer = _Tracer(self._kernel, [each.event for each in found], dead)
        await self._deployment.catalogue.keep_up()
        return {
            "events": [await _describe(each, triggers, tracer) for each in found],
            "next": following,
            "triggers": [self._describe_trigger(trigger) for trigger in triggers],
            "whole": self._deployment.catalogue.is_whole,
        }

    async def _search(self, text: str, before: int | None) -> tuple[list[LoggedEvent], int | None]:
        found: list[LoggedEvent] = []
        for _ in range(_SEARCHED // _PAGE):
            for each in (page := await admin.events(self._kernel, before=before, limit=_PAGE)):
                if len(found) == _SHOWN:
                    return found, before
                before = each.position
                found += [each] if text in each.event.subject.casefold() or text == each.event.id.casefold() else []
            if len(page) < _PAGE:
                return found, None
        return found, before

    def _describe_trigger(self, trigger: Trigger) -> dict[str, Any]:
        target = target_of(trigger)
        entry = {} if target_of(trigger) is trigger else trigger.options[FILTERED_OPTION]
        return {name: getattr(target, name) for name in ("name", "subject", "handler", "session")} | {
            "filters": {name: entry[name] for name in _FILTERS if entry.get(name)},
            "last": self._deployment.activity.firings.get(trigger.name),
        }


async def _describe(logged: LoggedEvent, triggers: list[Trigger], tracer: "_Tracer") -> dict[str, Any]:
    matching = [each for each in triggers if logged.routed and each.matches(logged.event.subject)]
    routes = [
        {"trigger": each.name, "handler": target_of(each).handler, "outcome": await tracer.outcome(each, logged)}
        for each in matching
    ]
    hint = "" if matching else suggest(logged.event.subject, [each.subject for each in triggers])
    return msgspec.structs.asdict(logged) | {"routes": routes, "hint": hint}


class _Tracer:
    """Finds the turns of one page's events. It reads each session once."""

    def __init__(self, kernel: Kernel, events: list[Event], dead: list[DeadLetter]) -> None:
        self._kernel = kernel
        self._since = min((event.time for event in events), default=0) - _SKEW
        self._until = max((event.time for event in events), default=0)
        self._unroutable = {each.id: each.error for each in dead if each.session is None}
        self._sessions: dict[str, _Found] = {}

    async def outcome(self, trigger: Trigger, logged: LoggedEvent) -> _Outcome:
        event = logged.event
        id = logged.turn_for(trigger.name)
        target = target_of(trigger)
        if id in self._unroutable:
            return _Outcome("dead", note=self._unroutable[id])
        try:
            session = trigger.route(event)[0]
            first = (await self._turns_of(session)).get(id, _Outcome("unknown", session))
            if target is trigger or first.state != "committed":
                return first
            passed = (await self._turns_of(target.route(event)[0])).get((event.id, event.time, target.handler))
        except InvalidInput as error:
            return _Outcome("unknown", note=str(error))
        return passed or msgspec.structs.replace(first, state="filtered")

    async def _turns_of(self, session: str) -> _Found:
        if session not in self._sessions:
            self._sessions[session] = await self._read(session)
        return self._sessions[session]

    async def _read(self, session: str) -> _Found:
        found: _Found = {}
        for each in await admin.unfinished_turns(self._kernel, session, limit=_PAGE):
            found[each.id] = found[each.event.id, each.event.time, each.handler] = _Outcome(each.state, session)
        after = await admin.seek_turn(self._kernel, session, lambda turn: turn.time < self._since)
        for _ in range(_SEARCHED // _PAGE):
            page = await self._kernel.history(session, after=after, limit=_PAGE)
            for turn in await admin.with_whole_errors(self._kernel, page):
                note = turn.error or (turn.result[:300] if isinstance(turn.result, str) else None)
                outcome = _Outcome(turn.status, session, turn.number, note)
                found[turn.id] = found[turn.event.id, turn.event.time, turn.handler] = outcome
            if len(page) < _PAGE or page[-1].event.time > self._until:
                break
            after = page[-1].position
        return found
