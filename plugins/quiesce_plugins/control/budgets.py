"""`[budgets]`: limits on tokens, money, calls and time, checked before each call."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from weakref import WeakKeyDictionary

import msgspec

from quiesce import (
    Call,
    Config,
    Denied,
    Event,
    Kernel,
    Plugin,
    QuiesceError,
    Turn,
    TurnRecord,
    Usage,
    hookimpl,
    lifespan,
    settings,
)
from quiesce.contracts.agent import Agent, warn_of_unknown_agents
from quiesce.contracts.context import AGENT, HANDED, LINEAGE, ORIGIN
from quiesce.contracts.control import DELIVER, JUDGE, Joining, OnBehalf
from quiesce.contracts.keys import scope_prefix, segment
from quiesce.contracts.model import Prices
from quiesce.contracts.names import MODEL_KIND, agents_among, model_of
from quiesce.contracts.usage import COST, INPUT_TOKENS
from quiesce.shared.sections import agent_sections

_Limit = Annotated[float, msgspec.Meta(ge=0)] | None
_MEASURES = ("tokens", "money", "calls", "seconds")
_PERIODS = {"hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "month": "%Y-%m", "ever": "ever"}
_CHARGED = "agent:"  # begins the names in a usage entry which says whose budgets the entries after it go to


class _Budget(msgspec.Struct):
    tokens: _Limit = None
    money: _Limit = None
    calls: _Limit = None
    seconds: _Limit = None

    def limits(self) -> dict[str, float]:
        return {measure: limit for measure in _MEASURES if (limit := getattr(self, measure)) is not None}


class _Recurring(_Budget):
    per: Literal["hour", "day", "month", "ever"] = "ever"


class _Section(msgspec.Struct):
    turn: _Budget | None = None
    session: _Recurring | None = None
    agents: dict[str, _Recurring] = {}


@settings(top_level=True)
class Settings(msgspec.Struct):
    budgets: _Section | None = None


def _spent(usage: Iterable[Usage]) -> Counter[str]:
    total: Any = Counter()
    for call in usage:
        for name, amount in call.amounts.items():
            total["tokens" if name.endswith("_tokens") else "money" if name == COST else name] += amount
    spent: Counter[str] = total
    return spent


def _asked(handler: str, event: Event) -> list[str]:
    """The agent that a message is for, if it is for one."""
    if handler == JUDGE:
        handler = event.data_as(OnBehalf).handler
    return [event.data_as(Joining).agent] if handler == DELIVER else agents_among([handler])


def _payer(session: str, handler: str, event: Event) -> str:
    return event.data_as(OnBehalf).session if handler == JUDGE else session


def _agents(turn: Turn) -> set[str]:
    """Those whose budgets apply. An agent that has handed its conversation on is no longer one of them."""
    is_handed = turn.context.get(HANDED) == turn.id
    return {*turn.context.get(LINEAGE, ()), *(() if is_handed else _asked(turn.handler, turn.event))}


def _charged(call: Usage) -> set[str]:
    return {name.removeprefix(_CHARGED) for name in call.amounts if name.startswith(_CHARGED)}


def _share(agent: str | None, usage: list[Usage], first: Collection[str]) -> list[Usage]:
    """What a turn has spent for one agent, or in all. Until a hand-off, it spends for the `first`."""
    if agent is None:
        return usage
    share, charged = [], first
    for call in usage:
        if agent in (charged := _charged(call) or charged):
            share.append(call)
    return share


def _note_hand_off(turn: Turn, agents: set[str]) -> None:
    """Each attempt starts with the agent that was asked, so after one hand-off every change of agent is noted."""
    last = next(filter(None, map(_charged, reversed(turn.usage))), None)
    if agents != last and (last or turn.context.get(HANDED) == turn.id):
        turn.record_usage(**{_CHARGED + name: 0 for name in sorted(agents)})


def _accounts(
    section: _Section, turn: str, session: str, scope: str | None, context: Mapping[str, Any], now: float
) -> Iterator[tuple[str, str, _Budget, str | None]]:
    """The name, key and limits of each budget, and its agent if it has one. A child draws on its ancestors'."""
    origin = context.get(ORIGIN, {"turn": turn, "session": session})
    today, prefix = datetime.fromtimestamp(now, UTC), f"{scope_prefix(scope)}budgets"
    if section.turn:
        yield "turn", f"{prefix}/turns/{origin['turn']}", section.turn, None
    if budget := section.session:
        yield "session", f"{prefix}/sessions/{segment(origin['session'])}/{today:{_PERIODS[budget.per]}}", budget, None
    for name, budget in section.agents.items():
        yield f'agent "{name}"', f"budgets/agents/{segment(name)}/{today:{_PERIODS[budget.per]}}", budget, name


async def _require_prices(section: _Section, config: Config, prices: Prices) -> None:
    """A model that has no price would spend without limit, so it is refused at start-up."""
    for name, budget in (("turn", section.turn), ("session", section.session)):
        if budget and budget.money is not None:
            await prices.require(None, f"[budgets.{name}]")
    for name, agent in {"default": {}, **agent_sections(config)}.items():
        if name in section.agents and section.agents[name].money is not None:
            await prices.require(str(agent.get("model", Agent().model)), f"[budgets.agents.{name}]")


@lifespan
async def enforce(plugin: Plugin, kernel: Kernel, config: Config, own: Settings, prices: Prices | None) -> None:
    if (section := own.budgets) is None:
        return
    if prices:
        await _require_prices(section, config, prices)
    plugin.spawn(warn_of_unknown_agents, kernel, config, "budgets.agents", section.agents)
    started: WeakKeyDictionary[Turn, float] = WeakKeyDictionary()

    @hookimpl(tryfirst=True)
    async def before_call(turn: Turn, call: Call) -> None:
        if call.tool.kind not in ("tool", MODEL_KIND):
            return
        session = _payer(turn.session, turn.handler, turn.event)
        accounts = _accounts(section, turn.id, session, turn.scope, turn.context, kernel.clock())
        agents = _agents(turn)
        # Read outside the turn, so that sharing a budget causes no conflict.
        limits = [
            (name, measure, limit, await kernel.get(f"{key}/{measure}", 0), agent)
            for name, key, budget, agent in accounts
            if agent is None or agent in agents
            for measure, limit in budget.limits().items()
        ]
        limits_money = [name for name, measure, *_ in limits if measure == "money"]
        if limits_money and prices and (model := model_of(call.tool.name)):  # such as a child's, or a summariser
            try:
                await prices.require(model, f"the {limits_money[0]} budget")
            except QuiesceError as error:
                raise Denied(str(error), code="budget") from None
        if section.agents:
            _note_hand_off(turn, agents)
        usage = turn.usage  # nothing is awaited from here on, so parallel calls cannot all take the last one
        successors = {turn.context.get(AGENT)} if turn.context.get(HANDED) == turn.id else set()
        first = {*(agents - successors), *_asked(turn.handler, turn.event)}
        for name, measure, limit, committed, agent in limits:
            if committed + _spent(_share(agent, usage, first))[measure] >= limit:
                raise Denied(f"the {name} budget of {limit:g} {measure} is spent", code="budget")
            if measure == "money" and any(INPUT_TOKENS in u.amounts and COST not in u.amounts for u in usage):
                raise Denied(
                    f"the {name} budget limits money, but a model has no price: set one in [models]", code="budget"
                )
        turn.record_usage(calls=1, **({COST: call.tool.meta["price"]} if "price" in call.tool.meta else {}))
        started[turn] = kernel.clock()

    @hookimpl
    def after_call(turn: Turn, call: Call) -> None:
        if turn in started and call.parent is None:  # a nested call's time is part of its parent's
            turn.record_usage(seconds=round(max(kernel.clock() - started.pop(turn), 0), 4))

    @hookimpl
    def count_turn(session: str, record: TurnRecord, context: Mapping[str, Any]) -> dict[str, float]:
        session = _payer(session, record.handler, record.event)
        first = {*context.get(LINEAGE, ()), *_asked(record.handler, record.event)}
        return {
            f"{key}/{measure}": spent
            for name, key, budget, agent in _accounts(section, record.id, session, record.scope, context, record.time)
            for measure in budget.limits()
            if (spent := _spent(_share(agent, record.usage, first))[measure])
            and (name != "turn" or record.children or ORIGIN in context)
        }

    for hook in (before_call, after_call, count_turn):
        plugin.mount(hook)
