"""Where events went, from the turns and dead letters that they made. Today's triggers only say where else to look."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import msgspec

from quiesce import Event, InvalidInput, Trigger, TurnRecord, admin
from quiesce.admin import DeadLetter, LoggedEvent, UnfinishedTurn
from quiesce.contracts.agent import FILTER_GATE, NOT_REFUSED

from .._access import Access
from ..watching import Deployment, Identity, events_in, target_of

_SEARCHED = 1000  # turns of one session, and as many of its queue
_PAGE = 50
_OTHERS = 20  # unfinished sessions in each state, whose queues are read wherever the triggers lead
_SKEW = 5.0


class Outcome(msgspec.Struct, omit_defaults=True):
    """`state` is a turn's, or "dead", "filtered", "held" or "unknown". `note` is an error, or the filters' word."""

    state: str
    session: str | None = None
    turn: int | None = None
    note: str | None = None
    batch: int = 0  # the size of the one that it was delivered in


class Route(msgspec.Struct):
    trigger: str
    handler: str
    outcome: Outcome


class _Sighting(NamedTuple):
    id: str
    trigger: str | None  # an earlier release did not keep it
    handler: str
    outcome: Outcome


class Tracer:
    """For one page's events. It reads each session once."""

    def __init__(
        self, deployment: Deployment, access: Access, triggers: list[Trigger], events: list[LoggedEvent]
    ) -> None:
        self.queued = Counter[str]()  # by trigger, in the sessions that have been read
        self.unfinished = 0  # all such turns in those sessions
        self._deployment = deployment
        self._access = access
        self._kernel = deployment.kernel
        self._triggers = triggers
        self._events = [each.event for each in events if each.routed]
        self._since = min((event.time for event in self._events), default=0) - _SKEW
        self._until = max((event.time for event in self._events), default=0)
        self._sightings: dict[Identity, list[_Sighting]] = {(event.id, event.time): [] for event in self._events}
        self._sessions: set[str] = set()

    async def search(self, dead: list[DeadLetter]) -> None:
        for event in self._events:
            for session in [*self._deployment.activity.sessions_of(event), *self._expected(event)]:
                await self._read(session, ended=True)
        for state in ("waiting", "busy"):
            for session in self._deployment.catalogue.oldest(state, _OTHERS, self._access.scopes):
                await self._read(session, ended=False)
        for letter in dead:
            seen = self._sightings.get((letter.event.id, letter.event.time))
            if seen is not None and letter.id not in [each.id for each in seen]:  # it never became a turn
                seen.append(_Sighting(letter.id, letter.trigger, letter.handler, Outcome("dead", note=letter.error)))

    def has_read_all(self) -> bool:
        """Whether it has read each of the member's unfinished sessions."""
        oldest = self._deployment.catalogue.oldest
        return all(self._sessions.issuperset(oldest(each, None, self._access.scopes)) for each in ("waiting", "busy"))

    async def routes(self, logged: LoggedEvent) -> list[Route]:
        if not logged.routed:
            return []
        event = logged.event
        matching = [each for each in self._triggers if each.matches(event.subject)]
        found: dict[str, _Sighting] = {}
        # A later turn for the same trigger is a retry. The filters' own turn says only what came before that.
        for each in sorted(self._sightings[event.id, event.time], key=lambda each: each.handler != FILTER_GATE):
            found[each.trigger or _likely_trigger(each, logged, matching)] = each
        routes = [Route(name, each.handler, await self._outcome(each)) for name, each in found.items()]
        for trigger in matching:
            if trigger.name not in found and self._access.sees_route(trigger, event):
                routes.append(Route(trigger.name, target_of(trigger).handler, _not_found(trigger, event)))
        return sorted(routes, key=lambda route: route.trigger)

    async def _outcome(self, sighting: _Sighting) -> Outcome:
        outcome = sighting.outcome
        if outcome.state == "queued" and await admin.is_cancelled(self._kernel, sighting.id):
            return msgspec.structs.replace(outcome, state="cancelled")
        if sighting.handler == FILTER_GATE and outcome.state == "committed":
            state = "held" if (outcome.note or "").startswith(NOT_REFUSED) else "filtered"
            return msgspec.structs.replace(outcome, state=state)
        return outcome

    def _expected(self, event: Event) -> list[str]:
        sessions = []
        for trigger in self._triggers:
            if trigger.matches(event.subject):
                with suppress(InvalidInput):
                    sessions.append(trigger.route(event)[0])
                    sessions.append(target_of(trigger).route(event)[0])
        return sessions

    async def _read(self, session: str, *, ended: bool) -> None:
        """The queue first, so that a turn which ends meanwhile is seen twice, and not missed."""
        if session in self._sessions:
            return
        self._sessions.add(session)
        scope = (await admin.session_status(self._kernel, session)).scope
        if not self._access.sees(scope):
            return
        unfinished = await admin.unfinished_turns(self._kernel, session, limit=_SEARCHED)
        records = await self._ended(session) if ended else []
        for record in records:
            note = record.error or (record.result[:300] if isinstance(record.result, str) else None)
            self._note(record, Outcome(record.status, session, record.number, note))
        committed = {record.id for record in records if record.status != "failed"}
        for turn in unfinished:
            if turn.id not in committed:
                self._note(turn, Outcome(turn.state, session))
                self._deployment.activity.note_firing(session, scope, turn, None)
                self.queued[turn.trigger or ""] += turn.state == "queued"
                self.unfinished += 1

    async def _ended(self, session: str) -> list[TurnRecord]:
        records = []
        after = await admin.seek_turn(self._kernel, session, lambda turn: turn.time < self._since)
        for _ in range(_SEARCHED // _PAGE):
            page = await self._kernel.history(session, after=after, limit=_PAGE)
            records += await admin.with_whole_errors(self._kernel, page)
            has_failed = any(record.status == "failed" for record in records)  # its retry may come at any later time
            if len(page) < _PAGE or (page[-1].event.time > self._until and not has_failed):
                break
            after = page[-1].position
        return [record for record in records if not record.copied_from]

    def _note(self, turn: TurnRecord | UnfinishedTurn, outcome: Outcome) -> None:
        own, *gathered = events_in(turn.event)
        outcome.batch = len(gathered)
        for identity in (own, *gathered):
            if identity in self._sightings:
                self._sightings[identity].append(_Sighting(turn.id, turn.trigger, turn.handler, outcome))


def _likely_trigger(sighting: _Sighting, logged: LoggedEvent, matching: list[Trigger]) -> str:
    by_id = [each for each in matching if logged.turn_for(each.name) == sighting.id]
    by_handler = [each for each in matching if target_of(each).handler == sighting.handler]
    return next((each.name for each in (*by_id, *by_handler)), sighting.handler)


def _not_found(trigger: Trigger, event: Event) -> Outcome:
    try:
        return Outcome("unknown", trigger.route(event)[0])
    except InvalidInput as error:
        return Outcome("unknown", note=str(error))
