"""`[permissions]`: which calls are allowed, which need a person's approval, and which are denied."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import msgspec

from quiesce import (
    Call,
    CallError,
    Config,
    Denied,
    Event,
    InvalidInput,
    Kernel,
    Plugin,
    Turn,
    handler,
    hookimpl,
    lifespan,
    provide,
    settings,
    suggest,
)
from quiesce.contracts.agent import Hosted
from quiesce.contracts.context import AGENT, LINEAGE
from quiesce.contracts.control import Approvals, Children, Expressions
from quiesce.shared.readings import Readings, far_reader, readings
from quiesce.shared.sections import warn_of_unknown_agents

_VERDICTS = ("allow", "ask", "defer", "deny")  # from the mildest to the strictest
_TYPO = 0.8  # how alike two names must be to warn, which is more than it takes to suggest one
_DEFERRED = "permissions.deferred"


class _Conditional(msgspec.Struct):
    tool: str
    when: str


class _Lists(msgspec.Struct):
    allow: list[str | _Conditional] = []
    ask: list[str | _Conditional] = []
    defer: list[str | _Conditional] = []
    deny: list[str | _Conditional] = []


class _Section(_Lists):
    settle: list[str] = []
    agents: dict[str, _Lists] = {}


@settings(top_level=True)
class Settings(msgspec.Struct):
    permissions: _Section = msgspec.field(default_factory=_Section)


class _Rule(NamedTuple):
    verdict: str
    pattern: str
    holds: Callable[[Mapping[str, Any]], bool] | None
    reads_context: bool = False  # a plugin may have put things there that an expression cannot take

    def applies(self, turn: Turn, call: Call, read: Readings | None) -> bool:
        if not _names(call, self.pattern):
            return False
        if self.holds is None:
            return True
        answers = []
        known = {"scope": turn.scope, "agent": turn.context.get(AGENT)}
        if self.reads_context:
            known["context"] = msgspec.to_builtins(dict(turn.context), enc_hook=repr)
        for args in readings(call.tool, call.args) if read is None else read:
            with suppress(InvalidInput):
                answers.append(self.holds({"args": args, **known}))
        if not answers:  # a missing argument must not get a call past a rule
            return self.verdict != "allow"
        return all(answers) if self.verdict == "allow" else any(answers)


def _names(call: Call, pattern: str) -> bool:
    return fnmatchcase(call.name, pattern) or fnmatchcase(call.tool.meta.get("name", call.name), pattern)


class Policy:
    def __init__(self, section: _Section, expressions: Expressions | None) -> None:
        def compiled(verdict: str, rule: str | _Conditional) -> _Rule:
            if isinstance(rule, str):
                return _Rule(verdict, rule, None)
            if expressions is None:
                raise InvalidInput('has a "when", which needs the plugin "expressions"')
            return _Rule(verdict, rule.tool, expressions.predicate(rule.when), "context" in rule.when)

        def rules(lists: _Lists) -> list[_Rule]:
            return [compiled(verdict, rule) for verdict in _VERDICTS for rule in getattr(lists, verdict)]

        self.settle = section.settle
        self._everyone = rules(section)
        self._agents = {name: rules(lists) for name, lists in section.agents.items()}
        tables = self._everyone, *self._agents.values()
        self.patterns = {*self.settle, *(rule.pattern for table in tables for rule in table)}
        self.conditional = {rule.pattern for table in tables for rule in table if rule.holds}

    def has_condition_for(self, call: Call) -> bool:
        return any(_names(call, pattern) for pattern in self.conditional)

    def verdict(self, turn: Turn, call: Call, read: Readings | None = None) -> str:
        """The strictest of what the agent would be told, and each agent above it. `read` is from a `far_reader`."""
        unnamed = "ask" if call.tool.meta.get("ask") else "allow"
        if not self._everyone and not self._agents:
            return unnamed
        general = _said(self._everyone, turn, call, read)
        own = [_said(self._agents.get(name, []), turn, call, read) for name in turn.context.get(LINEAGE, ())] or [[]]
        return max((verdict for said in own for verdict in general + said or [unnamed]), key=_VERDICTS.index)


def _said(rules: list[_Rule], turn: Turn, call: Call, read: Readings | None) -> list[str]:
    """The verdicts of one table. A bare "*" covers only what no other rule in it names."""
    applying = [rule for rule in rules if rule.applies(turn, call, read)]
    named = [rule for rule in applying if rule.pattern != "*" or rule.holds]
    return [rule.verdict for rule in named or applying]


# Every service is optional here. Were one needed, disabling its plugin would take this guard away with it.
@provide
def policy(own: Settings, expressions: Expressions | None, config: Config) -> Policy:
    try:
        return Policy(own.permissions, expressions)
    except InvalidInput as error:
        raise config.error("permissions", str(error)) from None


@lifespan
def warn_of_near_misses(plugin: Plugin, kernel: Kernel, policy: Policy, config: Config, own: Settings) -> None:
    """A rule may name a tool that is mounted later or elsewhere, so only what looks like a typo is reported."""

    async def warn() -> None:
        tools = [tool for tool in kernel.mounts.tools.values() if tool.kind == "tool"]
        names = {name for tool in tools for name in (tool.name, tool.meta.get("name", tool.name))}
        names.update(*(agent.tools for agent in kernel.mounts.services(Hosted).values()))
        for pattern in sorted(policy.patterns):
            if pattern.startswith("transfer_to_") or any(fnmatchcase(name, pattern) for name in names):  # no mount
                continue
            close = get_close_matches(pattern, names - policy.patterns, 1, _TYPO)
            if close:
                problem = f'names "{pattern}", which is no tool here.{suggest(pattern, close)}'
                logging.getLogger("quiesce").warning("%s", config.error("permissions", problem))

    if policy.patterns:
        plugin.spawn(warn)
    if own.permissions.agents:
        plugin.spawn(warn_of_unknown_agents, kernel, config, "permissions.agents", own.permissions.agents)


@hookimpl(trylast=True)
def before_call(
    turn: Turn, call: Call, policy: Policy, approvals: Approvals | None, children: Children | None
) -> Awaitable[None] | None:
    # A turn that waited comes through here again, so the rules of that moment apply before the effect.
    if call.tool.kind != "tool":
        return None
    reader = far_reader(call.tool) if policy.conditional else None
    if not (reader and policy.has_condition_for(call)):
        verdict = policy.verdict(turn, call)
        if verdict == "allow":
            return None
        return _enforce(verdict, turn, call, approvals, children)

    async def judge_once_read() -> None:
        verdict = policy.verdict(turn, call, await reader(call.args))
        if verdict == "allow":
            return
        waiting = _enforce(verdict, turn, call, approvals, children)
        if waiting:
            await waiting

    return judge_once_read()


def _enforce(
    verdict: str, turn: Turn, call: Call, approvals: Approvals | None, children: Children | None
) -> Awaitable[None] | None:
    if verdict == "deny":
        raise Denied(f'"{call.name}" is denied by [permissions]')
    if approvals is None:
        raise Denied(f'"{call.name}" needs approval, and the plugin "approvals" is not active')
    is_mounted = turn.mounts.tools.get(call.name) is call.tool  # or else no other turn can make the call
    if verdict == "defer" and children and is_mounted and turn.handler != _DEFERRED:
        return _defer(turn, call, children)
    return _ask(turn, call, approvals)


async def _defer(turn: Turn, call: Call, children: Children) -> None:
    job = await children.start(turn, _DEFERRED, _Deferred(call.name, call.args))
    message = f'"{call.name}" has not run yet: it awaits approval as job {job}, and its outcome will follow.'
    raise CallError(f"{message} Do not call it again.", code="deferred", retry=False)


async def _ask(turn: Turn, call: Call, approvals: Approvals) -> None:
    answer = await approvals.ask(turn, "approval", call.name, call.args)
    if answer.outcome == "expired":
        raise Denied(f'nobody approved "{call.name}" in time')
    if answer.outcome != "approved":
        raise Denied(f'"{call.name}" was denied by {answer.by}' + (f": {answer.answer}" if answer.answer else ""))


@hookimpl
async def settle_call(turn: Turn, call: Call, policy: Policy, approvals: Approvals | None) -> Any:
    if approvals is None or not any(_names(call, pattern) for pattern in policy.settle):
        return None
    answer = await approvals.ask(turn, "unknown", call.name, call.args)
    if answer.outcome == "denied":
        raise CallError(f'"{call.name}" was interrupted, and {answer.by} found that it did not happen', retry=False)
    return msgspec.Raw(msgspec.json.encode(answer.answer)) if answer.outcome == "approved" else None


class _Deferred(msgspec.Struct):
    tool: str
    args: dict[str, Any]


@handler(name=_DEFERRED)
async def deferred(turn: Turn, event: Event) -> dict[str, Any]:
    """Makes a deferred call, which waits here for its approval. A denial is an outcome, and not a dead letter."""
    call = event.data_as(_Deferred)
    try:
        return {"tool": call.tool, "args": call.args, "result": await turn.call(call.tool, call.args)}
    except CallError as error:
        return {"tool": call.tool, "args": call.args, "error": str(error)}
