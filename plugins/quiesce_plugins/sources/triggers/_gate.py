"""Filters. A filtered trigger sends its events to a gate, whose turn delivers those that pass."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from quiesce import Event, Handler, InvalidInput, Kernel, Tool, Trigger, Turn, convert
from quiesce.contracts.agent import FILTER_GATE, FILTERED_OPTION
from quiesce.contracts.control import JUDGE, Expressions, MissingField, Timers

from ._batches import Batches
from ._entry import FILTERS, JUDGED, SETTLED, Entry, key_of
from ._judge import judge
from ._judging import DECIDED, Case, Decision, Docket, Waiter, docket_key, judge_mounts, judge_session, pass_on, text_of
from ._lines import Line, Place

GATE = FILTER_GATE
EXPLAIN = "triggers.explain"
MOVE_UP = "triggers.move_up"
_HELD = r"(?:scopes/[^/]+/)?triggers/(debounce|batch)/[^/]+/[^/]+"
_AT_ONCE = 50  # events that one turn lets out of a line


class _Held(msgspec.Struct):
    token: str
    entry: Entry
    event: Event


class Gate:
    def __init__(self, kernel: Kernel, expressions: Expressions, timers: Timers, model: str) -> None:
        self._kernel = kernel
        self._expressions = expressions
        self._timers = timers
        self._batches = Batches(timers)
        self._model = model
        self._entries: list[Entry] = []
        self._predicates: dict[str, Callable[[Mapping[str, Any]], bool]] = {}

    def add(self, entry: Entry, *, meets_rules: bool) -> Trigger:
        """The trigger to mount for an entry. One session sees all the events that must keep their order."""
        self._entries.append(entry)
        trigger = entry.trigger()
        if entry.when:
            self._predicate(entry.when)
        if not (entry.filters or meets_rules):
            return trigger
        options: dict[str, Any] = {FILTERED_OPTION: msgspec.to_builtins(entry)}
        if entry.reply and not entry.filters:
            options["reply"] = entry.reply  # for `Kernel.ask`
        session = JUDGED if entry.rule or meets_rules else FILTERS
        return Trigger(trigger.name, entry.subject, GATE, session, options=options, internal=entry.internal)

    def settled_trigger(self) -> Trigger:
        return Trigger(SETTLED, SETTLED, SETTLED, FILTERS, internal=True)

    def mounts(self) -> list[Handler | Tool]:
        return [
            Handler(GATE, self._filter),
            Handler(SETTLED, self._release),
            Handler(DECIDED, self._decide),
            Handler(MOVE_UP, lambda turn, event: self._move_up(turn, event.data_as(str))),
            Handler(EXPLAIN, self._explain, retries=0),
            *judge_mounts(self._model),
        ]

    async def _filter(self, turn: Turn, event: Event) -> str:
        entry = convert(turn.options[FILTERED_OPTION], Entry)
        refusal = await self._cheap_refusal(turn, entry, event)
        if refusal:
            return refusal
        if turn.session != JUDGED:
            return await self._let_through(turn, entry, event)
        line = Line(turn, session := _session_of(entry, event))
        asked = None
        if entry.rule:
            asked = await self._have_judged(turn, entry, event, session)
        elif await line.is_empty():
            return await self._let_through(turn, entry, event)
        else:
            await line.join(Place(entry, event))
        await self._move_up(turn, session, asked)
        return "passed to the judge of its rule" if entry.rule else "held behind an event that was being judged"

    async def _have_judged(self, turn: Turn, entry: Entry, event: Event, session: str) -> str:
        """Returns the judge. An event's turns here follow each other, so the first has all its rules judged."""
        from quiesce.admin import session_status

        assert entry.rule
        scope = _scope_of(entry, event) or (await session_status(self._kernel, session)).scope
        docket = await turn.state.get(docket_key(name := judge_session(event, scope)), Docket([]), type=Docket)
        if entry.rule not in docket.rules or docket.failed:
            others = [each for each in await self._to_judge(turn, event) if _scope_of(each, event) in (None, scope)]
            rules = [each.rule for each in others if each.rule]
            docket.rules = list(dict.fromkeys([*rules, *docket.rules, entry.rule]))
            docket.failed = False
            pass_on(turn, JUDGE, name, Case(session, entry.target, event, docket.rules), scope)
        docket.waiters.append(Waiter(entry, session, await Line(turn, session).join(Place(judge=name))))
        turn.state.put(docket_key(name), docket)
        return name

    async def _decide(self, turn: Turn, message: Event) -> None:
        decision = message.data_as(Decision)
        docket = await turn.state.get(key := docket_key(decision.judge), Docket([]), type=Docket)
        decided = [each for each in docket.waiters if not decision.event or each.entry.rule in decision.verdicts]
        for waiter in decided:
            line = Line(turn, waiter.session)
            holds = decision.verdicts.get(waiter.entry.rule or "")
            place = Place(waiter.entry, decision.event) if holds else Place()
            if not await line.decide(waiter.number, decision.judge, place) and holds:
                await line.join(place)  # its judge had failed, and has been retried
        if decision.event:
            turn.log("verdict", decision.verdicts)
            docket.waiters = [each for each in docket.waiters if each not in decided]
        if docket.waiters:
            turn.state.put(key, msgspec.structs.replace(docket, failed=not decision.event))
        else:
            turn.state.delete(key)
        for session in dict.fromkeys(waiter.session for waiter in decided):
            await self._move_up(turn, session)

    async def _is_deciding(self, turn: Turn, judge: str) -> bool:
        """A judge whose session has been deleted has lost its docket too. One that has failed may not have said so."""
        from quiesce.admin import session_status

        if await turn.state.get(docket_key(judge)) is None:
            return False
        return (await session_status(self._kernel, judge)).state not in ("failed", "cancelled")

    async def _move_up(self, turn: Turn, session: str, asked: str | None = None) -> None:
        """`asked` is a judge that this very turn asks, and that has therefore yet to hear of it."""
        line = Line(turn, session)
        for _ in range(_AT_ONCE):
            place = await line.first()
            if place is None:
                return
            if place.judge and (place.judge == asked or await self._is_deciding(turn, place.judge)):
                return
            await line.drop_first()
            if place.entry and place.event and not await self._cooling(turn, place.entry, place.event):
                await self._let_through(turn, place.entry, place.event)
        pass_on(turn, MOVE_UP, JUDGED, session)

    async def _let_through(self, turn: Turn, entry: Entry, event: Event) -> str:
        if entry.debounce:
            key = key_of("debounce", entry, event)
            token = turn.new_id()
            turn.state.put(key, _Held(token, entry, event))
            await self._timers.set(turn, key, SETTLED, (key, token), after=entry.debounce)
            return "held until events stop"
        if not entry.batch:
            return self._fire(turn, entry, event, event.time)
        if entry.cooldown:
            turn.state.put(key_of("cooldown", entry, event), event.time)
        return "fired" if await self._batches.add(turn, entry, event) else "held for its batch"

    async def _release(self, turn: Turn, event: Event) -> str:
        # Anyone may publish on this subject, so the event only points to what the gate holds.
        key, token = event.data_as(tuple[str, str])
        kind = re.fullmatch(_HELD, key)
        if kind and kind[1] == "batch":
            return await self._batches.time_is_up(turn, key, token)
        held = await turn.state.get(key, type=_Held) if kind else None
        if held is None or held.token != token:
            return "a later event has taken its place"
        turn.state.delete(key)
        return self._fire(turn, held.entry, held.event, event.time)

    def _fire(self, turn: Turn, entry: Entry, event: Event, time: float) -> str:
        if entry.cooldown:
            turn.state.put(key_of("cooldown", entry, event), time)
        turn.deliver(entry.trigger(), event)
        return "fired"

    def _predicate(self, source: str) -> Callable[[Mapping[str, Any]], bool]:
        if source not in self._predicates:
            self._predicates[source] = self._expressions.predicate(source)
        return self._predicates[source]

    async def _cheap_refusal(self, turn: Turn, entry: Entry, event: Event) -> str | None:
        variables = {
            "data": event.data,
            "subject": event.subject,
            "tokens": event.subject.split("."),
            "headers": event.headers,
        }
        try:
            if entry.when and not self._predicate(entry.when)(variables):
                return f"`{entry.when}` is false"
        except MissingField as error:  # an event of another shape is one that the trigger is not for
            return str(error)
        return f"it fired less than {entry.cooldown:g} s before" if await self._cooling(turn, entry, event) else None

    async def _cooling(self, turn: Turn, entry: Entry, event: Event) -> bool:
        last = await turn.state.get(key_of("cooldown", entry, event)) if entry.cooldown else None
        return last is not None and event.time - last < entry.cooldown

    async def _to_judge(self, turn: Turn, event: Event) -> list[Entry]:
        found = []
        for entry in (entry for entry in self._entries if entry.rule and entry.trigger().matches(event.subject)):
            with suppress(InvalidInput):  # its own turn at the gate reports that
                _session_of(entry, event)
                found += [] if await self._cheap_refusal(turn, entry, event) else [entry]
        return found

    async def _explain(self, turn: Turn, message: Event) -> list[dict[str, Any]]:
        """What each trigger would do with an event. Only the model is really called."""
        event = msgspec.structs.replace(message.data_as(Event), id="ID", time=turn.now())
        rules = list(dict.fromkeys(entry.rule or "" for entry in await self._to_judge(turn, event)))
        verdicts = dict(zip(rules, await judge(turn, self._model, rules, text_of(event)) if rules else [], strict=True))
        entries = {entry.name: entry for entry in self._entries}
        rows = []
        for name, mounted in turn.mounts.triggers.items():
            entry = entries.get(name) or Entry(mounted.subject)
            trigger = entry.trigger() if name in entries else mounted
            row = {"name": name, "handler": trigger.handler, "fires": False}
            try:
                refusal = (
                    await self._cheap_refusal(turn, entry, event)
                    if trigger.matches(event.subject)
                    else f"the subject is not {trigger.subject}"
                )
                if refusal or (entry.rule and not verdicts.get(entry.rule, True)):
                    rows.append(row | {"why": refusal or "the rule does not hold"})
                    continue
                templates = {"session": trigger.session or name, "scope": trigger.scope, "prompt": entry.prompt}
                whole = msgspec.structs.replace(event, data=[msgspec.to_builtins(event)]) if entry.batch else event
                filled = {k: (whole if k == "prompt" else event).render(text) for k, text in templates.items() if text}
                rows.append(
                    row | filled | {"fires": True, "why": " and ".join(["subject", *entry.filters]) + " passed"}
                )
            except InvalidInput as error:
                rows.append(row | {"why": f"it would be a dead letter: {error}"})
        return rows


def _scope_of(entry: Entry, event: Event) -> str | None:
    return event.render(entry.scope) if entry.scope else None


def _session_of(entry: Entry, event: Event) -> str:
    """It raises what delivering would, so that an event which cannot be delivered fails alone, and not in a line."""
    return entry.trigger().route(event)[0]
