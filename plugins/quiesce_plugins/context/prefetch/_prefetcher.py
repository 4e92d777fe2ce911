"""Prefetching in a running turn. Each use is one journalled call, so a rerun is given what the first run was."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import msgspec

from quiesce import CallError, Tool, Turn
from quiesce.contracts.context import AGENT, MODEL, READING_AHEAD
from quiesce.contracts.messages import Message, ToolCall
from quiesce.contracts.model import Prices
from quiesce.contracts.names import PREFETCH, STEP_KIND, is_program, model_of
from quiesce.contracts.prefetch import Forecast, Read, RuleReport, TokenCosts
from quiesce.contracts.tools import Offer
from quiesce.contracts.transcripts import Transcript
from quiesce.contracts.usage import INPUT_TOKENS, PROMPT_TOKENS
from quiesce.lowlevel import digest
from quiesce.shared.calling import call_for_model
from quiesce.shared.schemas import fields_of
from quiesce.shared.transcripts import BYTES_A_TOKEN

from ._choosing import Choice, Chooser, Situation
from ._evidence import Evidence
from ._forecast import forecast
from ._learning import lesson_of
from ._report import report
from ._rules import ANY_EFFECT, Rule
from ._store import Learnt, Store

_HELD_OUT = 32  # one turn in so many reads nothing ahead, since only that shows whether a rule still pays
_PATIENCE = 2.0  # seconds for each wave of reads, which is about what a model's call would take


class LearningPrefetcher:
    def __init__(self, store: Store, prices: Prices | None) -> None:
        self._store = store
        self._prices = prices

    async def read_ahead(
        self, turn: Turn, offers: Mapping[str, Offer], messages: Sequence[Message], key: str
    ) -> list[Read]:
        if int(digest(turn.id.encode()), 16) % _HELD_OUT == 0:
            return []
        after = {"after": digest(msgspec.json.encode(messages[-2:]))}  # after other results, a rerun reads anew
        with suppress(CallError):
            step = _step(partial(self._read_ahead, offers, messages))
            reads: list[Read] = await turn.invoke(step, after, key=key, type=list[Read])
            return reads
        return []

    async def learn(
        self, turn: Turn, offers: Mapping[str, Offer], instructions: str, messages: Sequence[Message], start: int
    ) -> None:
        def public(name: str) -> str:
            offer = offers[name]
            if "scope" in offer.tool.meta:
                return instructions
            return f"{instructions} {offer.spec.description} {offer.spec.input_schema}"

        async def run(turn: Turn, _: Any) -> None:
            learnt = await self._store.of(turn.context[AGENT])
            lesson = lesson_of(learnt.evidence, messages, start, partial(_is_read, offers), public)
            _keep_shared_names(lesson, learnt.evidence, offers, is_scoped=turn.scope is not None)
            self._publish_shared(learnt, [*lesson.rules], turn.scope)
            for rule in lesson.rules:
                if turn.scope is not None and rule not in learnt.evidence.rules and not _is_declared(rule, offers):
                    learnt.private[rule] = turn.scope
            self._store.add(learnt, lesson)

        with suppress(CallError):
            await turn.invoke(_step(run), {}, key="learn")

    async def rules(self) -> list[RuleReport]:
        return report(await self._store.everything())

    async def forecast(
        self,
        learnt: Sequence[Transcript],
        tried: Sequence[Transcript],
        is_read: Callable[[str], bool],
        costs: TokenCosts,
    ) -> Forecast:
        return await forecast(learnt, tried, is_read, costs)

    async def _read_ahead(
        self, offers: Mapping[str, Offer], messages: Sequence[Message], turn: Turn, _: Any
    ) -> list[Read]:
        turn.only_read()
        learnt = await self._store.of(turn.context[AGENT])
        situation = Situation(
            messages,
            is_read=partial(_is_read, offers),
            price_of=lambda name: offers[name].tool.meta.get("price", 0),
            costs=await self._costs(turn.context[MODEL]),
            prompt_tokens=_prompt_tokens(turn, messages),
        )
        chooser = Chooser(learnt.evidence, situation)
        reads = await chooser.read(partial(_read_all, turn.with_context(**{READING_AHEAD: True}), offers))
        if chooser.lesson.rules:
            self._publish_shared(learnt, [*chooser.lesson.rules], turn.scope)
            self._store.add(learnt, chooser.lesson)
        return reads

    def _publish_shared(self, learnt: Learnt, fitting: list[Rule], scope: str | None) -> None:
        for rule in fitting:
            if learnt.private.get(rule, scope) != scope:
                self._store.publish(learnt, rule)

    async def _costs(self, model: str) -> TokenCosts:
        rates = await self._prices.rates(model) if self._prices else {}
        if not rates.get(INPUT_TOKENS):  # a free model still takes time for each token
            return TokenCosts()
        first_sent = max(rates["cache_write_tokens"], rates[INPUT_TOKENS])
        return TokenCosts(first_sent, rates["cache_read_tokens"], rates["output_tokens"], are_dollars=True)


def _step(run: Callable[[Turn, Any], Any]) -> Tool:
    return Tool(PREFETCH, run, effect="none", kind=STEP_KIND, retries=0, unpredictable=True)


def _is_read(offers: Mapping[str, Offer], name: str) -> bool:
    """As far as its declaration shows. If it stages something or calls an effect after all, the kernel stops it."""
    tool = offers[name].tool if name in offers else None
    return tool is not None and tool.effect == "none" and not (tool.unpredictable or is_program(tool.name))


def _prompt_tokens(turn: Turn, messages: Sequence[Message]) -> float:
    for usage in reversed(turn.usage):
        if model_of(usage.call) == turn.context[MODEL]:
            return sum(usage.amounts.get(kind, 0) for kind in PROMPT_TOKENS)
    return sum(Transcript("", [*messages]).sizes()) / BYTES_A_TOKEN


async def _read_all(turn: Turn, offers: Mapping[str, Offer], choices: list[Choice]) -> list[Read | None]:
    reads: list[Read | None] = [None] * len(choices)

    async def read(at: int, name: str, arguments: dict[str, Any]) -> None:
        result = await call_for_model(turn, offers[name].tool, ToolCall("", name, arguments), None, None)
        if isinstance(result.content, str) and not result.is_error:
            reads[at] = Read(name, arguments, result.content)

    with anyio.move_on_after(_PATIENCE):
        async with anyio.create_task_group() as tasks:
            for at, choice in enumerate(choices):
                tasks.start_soon(read, at, choice.rule.read, choice.arguments)
    return reads


def _keep_shared_names(lesson: Evidence, known: Evidence, offers: Mapping[str, Offer], *, is_scoped: bool) -> None:
    """The name of a scope's own tool may be its data. So may one that its model made up, of a tool or an argument."""
    shared = {ANY_EFFECT, *(name for name, offer in offers.items() if "scope" not in offer.tool.meta)}

    def is_shared(rule: Rule) -> bool:
        if not shared.issuperset([rule.after, rule.read, *(each.tool for each in rule.sources)]):
            return False
        arguments = {each.argument for each in rule.sources} | {each.argument for each in rule.constants}
        return not is_scoped or arguments.issubset(fields_of(offers[rule.read].tool.input_schema))

    lesson.tools = {name: use for name, use in lesson.tools.items() if name in shared}
    lesson.rules = {rule: tally for rule, tally in lesson.rules.items() if rule in known.rules or is_shared(rule)}


def _is_declared(rule: Rule, offers: Mapping[str, Offer]) -> bool:
    """Whether each key in its paths is in a tool's schema, and so is nobody's data."""
    for source in rule.sources:
        tool = offers[source.tool].tool
        declared = {None, *fields_of(tool.output_schema if source.side == "result" else tool.input_schema)}
        if not declared.issuperset(source.path):
            return False
    return True
