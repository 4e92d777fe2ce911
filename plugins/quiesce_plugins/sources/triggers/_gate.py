"""Filters. A filtered trigger sends its events to a gate, whose turn delivers those that pass."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from quiesce import Event, Handler, InvalidInput, Kernel, Trigger, Turn, convert
from quiesce.contracts.agent import FILTERED_OPTION
from quiesce.contracts.control import Expressions, Timers
from quiesce.contracts.keys import Cleanup, scope_prefix, segment

from ._entry import Entry
from ._judge import judge

_GATE, _SETTLED, EXPLAIN = "triggers.gate", "triggers.settled", "triggers.explain"
_FILTERS, _JUDGED = "triggers.filters", "triggers.judged"  # the gate's sessions
_VERDICTS = "triggers/verdicts"
_HELD = r"(scopes/[^/]+/)?triggers/debounce/"


class _Held(msgspec.Struct):
    token: str
    entry: Entry
    event: Event


class Gate:
    def __init__(self, expressions: Expressions, timers: Timers, model: str) -> None:
        self._expressions = expressions
        self._timers = timers
        self._model = model
        self._entries: list[Entry] = []
        self._predicates: dict[str, Callable[[Mapping[str, Any]], bool]] = {}

    def add(self, entry: Entry) -> Trigger:
        """The trigger to mount for an entry."""
        self._entries.append(entry)
        trigger = entry.trigger()
        if entry.when:
            self._predicate(entry.when)
        if not entry.filters:
            return trigger
        # One session keeps events in order. Those that wait for a model have their own, and hold up no others.
        session = _JUDGED if entry.rule else _FILTERS
        return Trigger(
            trigger.name, entry.subject, _GATE, session, options={FILTERED_OPTION: msgspec.to_builtins(entry)}
        )

    def settled_trigger(self) -> Trigger:
        return Trigger(_SETTLED, _SETTLED, _SETTLED, _FILTERS)

    def handlers(self) -> list[Handler]:
        return [
            Handler(_GATE, self._filter),
            Handler(_SETTLED, self._release),
            Handler(EXPLAIN, self._explain, retries=0),
        ]

    async def _filter(self, turn: Turn, event: Event) -> str:
        entry = convert(turn.options[FILTERED_OPTION], Entry)
        if refusal := await self._cheap_refusal(turn, entry, event):
            return refusal
        if entry.rule and not await self._holds(turn, entry, event):
            return "the rule does not hold"
        if entry.debounce:
            key, token = _key("debounce", entry, event), turn.new_id()
            turn.state.put(key, _Held(token, entry, event))
            await self._timers.set(turn, key, _SETTLED, (key, token), after=entry.debounce)
            return "held until events stop"
        return self._fire(turn, entry, event, event.time)

    async def _release(self, turn: Turn, event: Event) -> str:
        # Anyone may publish on this subject, so the event only points to what the gate holds.
        key, token = event.data_as(tuple[str, str])
        held = await turn.state.get(key, type=_Held) if re.match(_HELD, key) else None
        if held is None or held.token != token:
            return "a later event has taken its place"
        turn.state.delete(key)
        return self._fire(turn, held.entry, held.event, event.time)

    def _fire(self, turn: Turn, entry: Entry, event: Event, time: float) -> str:
        if entry.cooldown:
            turn.state.put(_key("cooldown", entry, event), time)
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
        except InvalidInput as error:  # an event of another shape is one that the trigger is not for
            return str(error)
        last = await turn.state.get(_key("cooldown", entry, event)) if entry.cooldown else None
        return (
            f"it fired less than {entry.cooldown:g} s before"
            if last is not None and event.time - last < entry.cooldown
            else None
        )

    async def _verdicts(self, turn: Turn, event: Event, needed: list[str]) -> dict[str, bool]:
        rules = list(needed)
        for entry in self._entries:
            try:
                if (
                    entry.rule
                    and entry.trigger().matches(event.subject)
                    and not await self._cheap_refusal(turn, entry, event)
                ):
                    rules.append(entry.rule)
            except InvalidInput:  # its own turn at the gate reports that
                continue
        rules, text = list(dict.fromkeys(rules)), f"{event.subject}\n{msgspec.json.encode(event.data).decode()}"
        return dict(zip(rules, await judge(turn, self._model, rules, text), strict=True)) if rules else {}

    async def _holds(self, turn: Turn, entry: Entry, event: Event) -> bool:
        """An event's turns at the gate follow each other, so the first judges all its rules for the rest."""
        assert entry.rule
        judged, verdicts = await turn.state.get(_VERDICTS, (None, {}))
        if judged != [event.id, event.time] or entry.rule not in verdicts:
            verdicts = await self._verdicts(turn, event, [entry.rule])
            turn.state.put(_VERDICTS, ([event.id, event.time], verdicts))
        return bool(verdicts[entry.rule])

    async def _explain(self, turn: Turn, message: Event) -> list[dict[str, Any]]:
        """What each trigger would do with an event. Only the model is really called."""
        event = msgspec.structs.replace(message.data_as(Event), id="ID", time=turn.now())
        verdicts, entries = await self._verdicts(turn, event, []), {entry.name: entry for entry in self._entries}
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
                if refusal or (entry.rule and not verdicts[entry.rule]):
                    rows.append(row | {"why": refusal or "the rule does not hold"})
                    continue
                templates = {"session": trigger.session or name, "scope": trigger.scope, "prompt": entry.prompt}
                filled = {field: event.render(template) for field, template in templates.items() if template}
                rows.append(
                    row | filled | {"fires": True, "why": " and ".join(["subject", *entry.filters]) + " passed"}
                )
            except InvalidInput as error:
                rows.append(row | {"why": f"it would be a dead letter: {error}"})
        return rows


async def erase_filtered(kernel: Kernel, scope: str, cleanup: Cleanup) -> None:
    """The gate's sessions hold events of every scope, and those that it refused are held nowhere else."""
    from quiesce.admin import triggers

    gated = [each.options[FILTERED_OPTION] for each in await triggers(kernel) if each.handler == _GATE]
    targets = [convert(entry, Entry).trigger() for entry in gated]

    def is_for_scope(event: Event) -> bool:
        for target in targets:
            with suppress(InvalidInput):
                if target.scope and target.matches(event.subject) and event.render(target.scope) == scope:
                    return True
        return False

    await cleanup.drop_events(is_for_scope, [_FILTERS, _JUDGED])


def _key(kind: str, entry: Entry, event: Event) -> str:
    """Debounce and cooldown count for each session that the trigger names, or else for each scope or for all."""
    prefix = scope_prefix(event.render(entry.scope) if entry.scope else None)
    return f"{prefix}triggers/{kind}/{segment(entry.name or '')}/{segment(event.render(entry.session or ''))}"
