"""Which budgets a turn draws on, and how much of its usage goes to each."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from quiesce import Event, Turn, Usage
from quiesce.contracts.client_tools import SUGGEST
from quiesce.contracts.context import AGENT, HANDED, LINEAGE, ORIGIN
from quiesce.contracts.control import DELIVER, JUDGE, Joining, OnBehalf
from quiesce.contracts.keys import scope_prefix, segment
from quiesce.contracts.names import agents_among
from quiesce.contracts.usage import COST

Amounts = dict[str, float]  # by measure
_Limit = Annotated[float, msgspec.Meta(ge=0)] | None
_MEASURES = ("tokens", "money", "calls", "seconds")
_PERIODS = {"hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "month": "%Y-%m", "ever": "ever"}
_CHARGED = "agent:"  # begins the names in a usage entry which says whose budgets the entries after it go to
_DIGITS = 9  # so that sums of floats in another order leave nothing to count


class Budget(msgspec.Struct):
    tokens: _Limit = None
    money: _Limit = None
    calls: _Limit = None
    seconds: _Limit = None

    def limits(self) -> Amounts:
        given = {measure: getattr(self, measure) for measure in _MEASURES}
        return {measure: limit for measure, limit in given.items() if limit is not None}


class Recurring(Budget):
    per: Literal["hour", "day", "month", "ever"] = "ever"


class Section(msgspec.Struct):
    turn: Budget | None = None
    session: Recurring | None = None
    agents: dict[str, Recurring] = {}


class Account(NamedTuple):
    """One budget, for one turn, session or agent, in one period."""

    name: str
    key: str
    limits: Amounts
    agent: str | None = None

    def mark(self, measure: str) -> str:
        """The name under which a turn's usage says how much of it has been added to this account already."""
        return f"counted:{self.name}:{measure}"

    def uncounted(self, usage: list[Usage], first: Collection[str]) -> Amounts:
        """What a turn has spent and not yet added. It is negative once a held call's usage has been taken back."""
        total = spent(_share(self.agent, usage, first))
        counted = spent(usage)
        due = {measure: round(total[measure] - counted[self.mark(measure)], _DIGITS) for measure in self.limits}
        return {measure: amount for measure, amount in due.items() if amount}


def accounts_of(
    section: Section, turn: str, session: str, scope: str | None, context: Mapping[str, Any], now: float
) -> Iterator[Account]:
    """Every agent's is among them. A child draws on its ancestors'."""
    origin = context.get(ORIGIN, {"turn": turn, "session": session})
    today = datetime.fromtimestamp(now, UTC)
    if section.turn:
        yield turn_account(section.turn, origin["turn"], scope)
    if section.session:
        period = today.strftime(_PERIODS[section.session.per])
        key = f"{scope_prefix(scope)}budgets/sessions/{segment(origin['session'])}/{period}"
        yield Account("session", key, section.session.limits())
    for name, budget in section.agents.items():
        key = f"budgets/agents/{segment(name)}/{today.strftime(_PERIODS[budget.per])}"
        yield Account(f'agent "{name}"', key, budget.limits(), name)


def turn_account(budget: Budget, turn: str, scope: str | None) -> Account:
    return Account("turn", f"{scope_prefix(scope)}budgets/turns/{turn}", budget.limits())


def spent(usage: Iterable[Usage]) -> Amounts:
    """A measure that is missing reads as 0."""
    total: Amounts = defaultdict(int)
    for call in usage:
        for name, amount in call.amounts.items():
            total[_measure_of(name)] += amount
    return total


def _measure_of(name: str) -> str:
    if name.endswith("_tokens"):
        return "tokens"
    return "money" if name == COST else name


def asked(handler: str, event: Event) -> list[str]:
    """The agent that a message is for, if it is for one."""
    if handler == SUGGEST:
        return [event.data_as(str)]
    if handler == JUDGE:
        handler = event.data_as(OnBehalf).handler
    return [event.data_as(Joining).agent] if handler == DELIVER else agents_among([handler])


def payer(session: str, handler: str, event: Event) -> str:
    return event.data_as(OnBehalf).session if handler == JUDGE else session


def present_agents(turn: Turn) -> set[str]:
    """Those whose budgets apply. An agent that has handed its conversation on is no longer one of them."""
    return {*turn.context.get(LINEAGE, ()), *(() if _is_handed(turn) else asked(turn.handler, turn.event))}


def first_agents(turn: Turn) -> set[str]:
    """Those that a turn spends for until a hand-off."""
    successors = {turn.context.get(AGENT)} if _is_handed(turn) else set()
    return {*(present_agents(turn) - successors), *asked(turn.handler, turn.event)}


def note_hand_off(turn: Turn) -> None:
    """Each attempt starts with the agent that was asked, so after one hand-off every change of agent is noted."""
    agents = present_agents(turn)
    last = next(filter(None, map(_charged, reversed(turn.usage))), None)
    if agents != last and (last or _is_handed(turn)):
        turn.record_usage(**{_CHARGED + name: 0 for name in sorted(agents)})


def _is_handed(turn: Turn) -> bool:
    return bool(turn.context.get(HANDED) == turn.id)


def _charged(call: Usage) -> set[str]:
    return {name.removeprefix(_CHARGED) for name in call.amounts if name.startswith(_CHARGED)}


def _share(agent: str | None, usage: list[Usage], first: Collection[str]) -> list[Usage]:
    """What a turn has spent for one agent, or in all."""
    if agent is None:
        return usage
    share = []
    charged = first
    for call in usage:
        charged = _charged(call) or charged
        if agent in charged:
            share.append(call)
    return share
