"""`[budgets]`: ceilings on tokens, money, calls and time, over all workers."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec

from quiesce import Call, Config, Kernel, Plugin, Turn, TurnRecord, hookimpl, lifespan, settings
from quiesce.contracts.agent import Agent
from quiesce.contracts.batches import Batcher
from quiesce.contracts.context import LINEAGE, ORIGIN
from quiesce.contracts.model import Prices
from quiesce.contracts.names import HAND_OFF, MODEL_KIND
from quiesce.shared.sections import agent_sections, batched_models, warn_of_unknown_agents

from ._abandoned import abandoned
from ._accounts import Account, Section, accounts_of, asked, payer, turn_account
from ._guard import Guard


@settings(top_level=True)
class Settings(msgspec.Struct):
    budgets: Section | None = None


async def _require_prices(section: Section, config: Config, prices: Prices) -> None:
    """A model that has no price would spend without limit, so it is refused at start-up."""
    for name, budget in (("turn", section.turn), ("session", section.session)):
        if budget and budget.money is not None:
            await prices.require(None, f"[budgets.{name}]")
    for name, agent in {"default": {}, **agent_sections(config)}.items():
        if name in section.agents and section.agents[name].money is not None:
            await prices.require(str(agent.get("model", Agent().model)), f"[budgets.agents.{name}]")


def _counts(call: Call) -> bool:
    return call.tool.kind in ("tool", MODEL_KIND) and HAND_OFF not in call.tool.meta


@lifespan
async def enforce(
    plugin: Plugin, kernel: Kernel, config: Config, own: Settings, prices: Prices | None, batcher: Batcher | None
) -> None:
    section = own.budgets
    if section is None:
        return
    if prices:
        await _require_prices(section, config, prices)
    plugin.spawn(warn_of_unknown_agents, kernel, config, "budgets.agents", section.agents)
    guard = Guard(kernel, section, prices, batcher)
    has_batches = bool(batched_models(config))

    @hookimpl(tryfirst=True)
    def around_turn(turn: Turn) -> AbstractAsyncContextManager[None]:
        return guard.during(turn)

    @hookimpl(tryfirst=True)
    async def before_call(turn: Turn, call: Call) -> None:
        if _counts(call) and kernel.role != "inspector":  # `deploy check` must store nothing
            await guard.admit(turn, call)

    @hookimpl
    def around_call(turn: Turn, call: Call) -> AbstractAsyncContextManager[None] | None:
        return guard.running(turn, call, guard.accounts(turn)) if _counts(call) else None

    async def left_in_batches(account: Account, turn: str) -> dict[str, float]:
        return await abandoned(kernel, batcher, account, turn) if batcher and has_batches else {}

    @hookimpl
    async def count_turn(session: str, record: TurnRecord, context: Mapping[str, Any]) -> dict[str, float]:
        session = payer(session, record.handler, record.event)
        first = {*context.get(LINEAGE, ()), *asked(record.handler, record.event)}
        has_family = bool(record.children) or ORIGIN in context
        counts: dict[str, float] = {}
        for account in accounts_of(section, record.id, session, record.scope, context, record.time):
            if account.name == "turn" and not has_family:
                continue
            for amounts in (account.uncounted(record.usage, first), await left_in_batches(account, record.id)):
                for measure, amount in amounts.items():
                    key = f"{account.key}/{measure}"
                    counts[key] = counts.get(key, 0) + amount
        return counts

    @hookimpl
    async def after_edge(record: TurnRecord) -> None:
        """A turn's own account is needed afterwards only by its children."""
        if section.turn and record.usage and not record.children:
            account = turn_account(section.turn, record.id, record.scope)
            await guard.books.change(account, lambda page: page.close(account))

    for hook in (around_turn, before_call, around_call, count_turn):
        plugin.mount(hook)
    if section.turn:
        plugin.mount(after_edge)
