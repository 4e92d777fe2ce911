"""The last day's turns as figures for each step of a chart, when each trigger last fired, and where events went."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from heapq import nlargest
from itertools import product
from typing import Any, Literal, NamedTuple

import anyio
import msgspec

from quiesce import Event, Trigger, TurnRecord
from quiesce.admin import UnfinishedTurn
from quiesce.contracts.agent import FILTER_GATE, FILTERED_OPTION
from quiesce.contracts.names import agent_handler
from quiesce.shared.spenders import by_spender, last_spender
from quiesce.shared.steps import fork_point

from ._figures import Figures, total_of

Identity = tuple[str, float]  # of an event: its id and its time
Scopes = frozenset[str] | None  # None is all of them
_DAY = 86400
_KEPT = _DAY + 3600  # a day on which the clocks go back
# How many steps, and the seconds in each. Every time zone's day begins on a quarter of an hour.
_RANGES = {"1h": (60, 60), "6h": (72, 300), "24h": (48, 1800), "today": (_KEPT // 900, 900)}
_GROUPS = 6  # the rest are summed
_EVENTS = 20_000  # the newest, whose sessions are remembered


class ChartQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`midnight` is when the viewer's day began. By default that is in UTC."""

    range: Literal["1h", "6h", "24h", "today"] = "1h"
    by: Literal["agent", "scope"] = "agent"
    handler: str = ""
    scope: str = ""
    midnight: int | None = None


class _Range:
    """The last steps of one size, each with figures for every handler and scope."""

    def __init__(self, clock: Callable[[], float], length: int, seconds: int) -> None:
        self.length = length
        self.seconds = seconds
        self.steps: dict[int, defaultdict[tuple[str, str], Figures]] = {}
        self._clock = clock

    @property
    def first(self) -> int:
        return int(self._clock() // self.seconds) - self.length + 1

    def count(self, time: float, scope: str, shares: dict[str, Figures]) -> None:
        step = int(time // self.seconds)
        first = self.first
        if step < first:
            return
        if step not in self.steps:
            self.steps = {kept: figures for kept, figures in self.steps.items() if kept >= first}
            self.steps[step] = defaultdict(Figures)
        for handler, figures in shares.items():
            self.steps[step][handler, scope].merge(figures)


class _SoFar(NamedTuple):
    """What an unfinished turn had spent when it last saved its journal."""

    time: float
    scope: str
    shares: dict[str, Figures]


class Firing(msgspec.Struct):
    time: float
    session: str
    turn: int | None  # None until it has ended


def target_of(trigger: Trigger) -> Trigger:
    """A trigger with filters leads to those first. This is where its events go if they pass."""
    entry = trigger.options.get(FILTERED_OPTION)
    if not isinstance(entry, dict):
        return trigger
    handler = entry.get("handler") or agent_handler(entry.get("agent") or "default")
    return Trigger(trigger.name, trigger.subject, handler, entry.get("session") or "event-{id}", entry.get("scope"))


def events_in(event: Event) -> list[Identity]:
    """Its own identity, and if it is a batch, that of each event in it."""
    found = [(event.id, event.time)]
    items = event.data if isinstance(event.data, list) else []
    if items and all(isinstance(item, dict) for item in items) and items[0].get("id") == (event.cause or ""):
        found += [(str(item.get("id")), item["time"]) for item in items if isinstance(item.get("time"), int | float)]
    return found


def _shares(turn: TurnRecord | UnfinishedTurn) -> defaultdict[str, Figures]:
    shares = defaultdict[str, Figures](Figures)
    for handler, usage in by_spender(turn.handler, turn.usage).items():
        shares[handler].spend(usage)
    return shares


class Activity:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._firings: dict[tuple[str, str | None], Firing] = {}  # by trigger and scope, where None is for any
        self._handlers = defaultdict[str | None, set[str]](set)  # that each scope has used
        self._clock = clock
        self._targets: dict[str, list[Trigger]] = {}  # by handler
        self._ranges = {name: _Range(clock, *shape) for name, shape in _RANGES.items()}
        self._so_far: dict[str, _SoFar] = {}  # by session
        self._sessions: dict[Identity, tuple[str, ...]] = {}
        self._charts: dict[tuple[ChartQuery, Scopes], tuple[float, dict[str, Any]]] = {}  # and until when each will do

    @property
    def since(self) -> float:
        return self._clock() - _KEPT

    def expect(self, triggers: Iterable[Trigger]) -> None:
        self._targets = {}
        for target in map(target_of, triggers):
            self._targets.setdefault(target.handler, []).append(target)

    def add(self, session: str, turns: Iterable[TurnRecord]) -> None:
        for turn in turns:
            self._handlers[turn.scope].add(turn.handler)
            if turn.copied_from:
                continue
            shares = _shares(turn)
            shares[last_spender(turn.handler, turn.usage)].count(turn)
            for each in self._ranges.values():
                each.count(turn.time, turn.scope or "", shares)
            if turn.event.subject != "message" and not fork_point(turn):
                self.note_firing(session, turn.scope, turn, turn.number)
                self._note_session(session, turn.event)

    def add_unfinished(self, session: str, scope: str | None, turn: UnfinishedTurn, time: float) -> None:
        self.forget_unfinished(session)
        self._handlers[scope].add(turn.handler)
        shares = _shares(turn)
        if any(each.tokens or each.cost for each in shares.values()):
            shares[last_spender(turn.handler, turn.usage)].unfinished = 1
            self._so_far[session] = _SoFar(time, scope or "", shares)
        self.note_firing(session, scope, turn, None)

    def forget_unfinished(self, session: str) -> None:
        self._so_far.pop(session, None)

    def handlers_of(self, scopes: Iterable[str]) -> set[str]:
        return {handler for scope in scopes for handler in self._handlers.get(scope, ())}

    # Events

    def last_firing(self, trigger: str, scopes: Scopes) -> Firing | None:
        found = (self._firings.get((trigger, scope)) for scope in ((None,) if scopes is None else scopes))
        return max(filter(None, found), key=lambda firing: firing.time, default=None)

    def note_firing(
        self, session: str, scope: str | None, turn: TurnRecord | UnfinishedTurn, number: int | None
    ) -> None:
        if turn.handler == FILTER_GATE:
            return
        names = [turn.trigger] if turn.trigger else []
        if not names and number:  # an earlier release did not keep it
            names = [each.name for each in self._targets.get(turn.handler, ()) if each.matches(turn.event.subject)]
        for key in product(names, {None, scope}):
            last = self._firings.get(key)
            if last is None or (last.time, last.turn or 0) <= (turn.event.time, number or 0):
                self._firings[key] = Firing(turn.event.time, session, number)

    def _note_session(self, session: str, event: Event) -> None:
        for identity in events_in(event):
            known = self._sessions.get(identity, ())
            if session not in known:
                self._sessions[identity] = (*known, session)
        if len(self._sessions) > 2 * _EVENTS:
            self._sessions = dict(nlargest(_EVENTS, self._sessions.items(), key=lambda item: item[0][1]))

    def sessions_of(self, event: Event) -> tuple[str, ...]:
        """Those in which a turn for it is known to have ended."""
        return self._sessions.get((event.id, event.time), ())

    # Charts

    def chart(self, query: ChartQuery, scopes: Scopes) -> dict[str, Any]:
        """With very many scopes this takes a while, so then it is kept for ten times as long."""
        began = anyio.current_time()
        self._charts = {asked: kept for asked, kept in self._charts.items() if kept[0] > began}
        if (query, scopes) not in self._charts:
            chart = self._chart(query, scopes)
            self._charts[query, scopes] = began + 10 * (anyio.current_time() - began), chart
        return self._charts[query, scopes][1]

    def _span(self, query: ChartQuery) -> range:
        """The numbers of the steps to show."""
        over = self._ranges[query.range]
        end = over.first + over.length
        if query.range != "today":
            return range(over.first, end)
        midnight = self._clock() // _DAY * _DAY if query.midnight is None else query.midnight
        first = min(max(int(midnight // over.seconds), over.first), end - 1)
        return range(first, max(first + _DAY // over.seconds, end))

    def _within(self, over: _Range, span: range) -> Iterator[tuple[int, str, str, Figures]]:
        for step in span:
            for (handler, scope), figures in over.steps.get(step, {}).items():
                yield step, handler, scope, figures
        for each in self._so_far.values():
            step = math.floor(each.time / over.seconds)
            if step in span:
                yield from ((step, handler, each.scope, figures) for handler, figures in each.shares.items())

    def _chart(self, query: ChartQuery, scopes: Scopes) -> dict[str, Any]:
        over = self._ranges[query.range]
        span = self._span(query)
        chosen = [
            (step - span.start, scope if query.by == "scope" else handler, figures)
            for step, handler, scope, figures in self._within(over, span)
            if query.handler in ("", handler) and query.scope in ("", scope) and (scopes is None or scope in scopes)
        ]
        totals = defaultdict[str, Figures](Figures)
        for _, name, figures in chosen:
            totals[name].merge(figures)
        shown = sorted(totals, key=lambda name: _rank(name, totals[name]))[:_GROUPS]
        series = defaultdict[str | None, list[Figures]](lambda: [Figures() for _ in span])
        for step, name, figures in chosen:
            series[name if name in shown else None][step].merge(figures)
        names = [*shown, *([None] if None in series else [])]
        return {
            "start": span.start * over.seconds,
            "step": over.seconds,
            "groups": [{"name": name} | _summed(series[name]) for name in names],
            "all": _summed([total_of(each[step] for each in series.values()) for step in range(len(span))]),
        }


def _rank(name: str, figures: Figures) -> tuple[float, float, int, str]:
    """The dearest first. Among those that cost nothing, or have no price, it goes by tokens and then by turns."""
    return -figures.cost, -figures.tokens, -figures.turns, name


def _summed(steps: list[Figures]) -> dict[str, Any]:
    nothing = Figures()
    return {
        "total": total_of(steps).as_dict(),
        "steps": [None if each == nothing else each.as_dict() for each in steps],
    }
