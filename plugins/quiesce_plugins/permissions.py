"""`[permissions]`: which calls are allowed, which need a person's approval, and which are denied."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import msgspec

from quiesce import Call, CallError, Config, Denied, Event, InvalidInput, Turn, handler, hookimpl, provide, settings
from quiesce.contracts.control import Approvals, Expressions

_VERDICTS = ("allow", "ask", "defer", "deny")  # from the mildest to the strictest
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

    def applies(self, turn: Turn, call: Call) -> bool:
        if not _names(call, self.pattern):
            return False
        try:
            variables = {"args": call.args, "scope": turn.scope, "agent": turn.context.get("agent")}
            return self.holds is None or self.holds(variables)
        except InvalidInput:  # a missing argument must not get a call past a rule
            return self.verdict != "allow"


def _names(call: Call, pattern: str) -> bool:
    return fnmatchcase(call.name, pattern) or fnmatchcase(call.tool.meta.get("name", call.name), pattern)


class Policy:
    def __init__(self, section: _Section, expressions: Expressions) -> None:
        def rules(lists: _Lists) -> list[_Rule]:
            return [
                _Rule(verdict, rule, None)
                if isinstance(rule, str)
                else _Rule(verdict, rule.tool, expressions.predicate(rule.when))
                for verdict in _VERDICTS
                for rule in getattr(lists, verdict)
            ]

        self.settle = section.settle
        self._everyone = rules(section)
        self._agents = {name: rules(lists) for name, lists in section.agents.items()}

    def verdict(self, turn: Turn, call: Call) -> str:
        """The strictest of what the general rules say, and those of the agent and of each agent above it."""
        layers = [self._everyone, *(self._agents.get(name, []) for name in turn.context.get("lineage", ()))]
        found = []
        for rules in layers:
            applying = [rule for rule in rules if rule.applies(turn, call)]
            named = [rule for rule in applying if rule.pattern != "*" or rule.holds]
            found += [rule.verdict for rule in named or applying]
        return max(found, key=_VERDICTS.index, default="ask" if call.tool.meta.get("ask") else "allow")


@provide
def policy(own: Settings, expressions: Expressions, config: Config) -> Policy:
    try:
        return Policy(own.permissions, expressions)
    except InvalidInput as error:
        raise config.error("permissions", str(error)) from None


@hookimpl(trylast=True)
async def before_call(turn: Turn, call: Call, policy: Policy, approvals: Approvals) -> None:
    # A turn that waited comes through here again, so the rules of that moment apply before the effect.
    if call.tool.kind != "tool" or (verdict := policy.verdict(turn, call)) == "allow":
        return
    if verdict == "deny":
        raise Denied(f'"{call.name}" is denied by [permissions]')
    if verdict == "defer" and turn.handler != _DEFERRED:
        job = _Deferred(call.name, call.args, turn.session, turn.handler)
        await turn.send("approvals.deferred", job, handler=_DEFERRED)
        message = (
            f'"{call.name}" has not run yet: it awaits approval, and its outcome will follow. Do not call it again.'
        )
        raise CallError(message, code="deferred", retry=False)
    answer = await approvals.ask(turn, "approval", call.name, call.args)
    if answer.outcome == "expired":
        raise Denied(f'nobody approved "{call.name}" in time')
    if answer.outcome != "approved":
        raise Denied(f'"{call.name}" was denied by {answer.by}' + (f": {answer.answer}" if answer.answer else ""))


@hookimpl
async def settle_call(turn: Turn, call: Call, policy: Policy, approvals: Approvals) -> Any:
    if not any(_names(call, pattern) for pattern in policy.settle):
        return None
    answer = await approvals.ask(turn, "unknown", call.name, call.args)
    if answer.outcome == "denied":
        raise CallError(f'"{call.name}" was interrupted, and {answer.by} found that it did not happen', retry=False)
    return msgspec.Raw(msgspec.json.encode(answer.answer)) if answer.outcome == "approved" else None


class _Deferred(msgspec.Struct):
    tool: str
    args: dict[str, Any]
    session: str
    handler: str


@handler(name=_DEFERRED)
async def deferred(turn: Turn, event: Event) -> None:
    """Makes a deferred call, which waits here for its approval, and reports back."""
    job = event.data_as(_Deferred)
    outcome: dict[str, Any] = {"tool": job.tool, "args": job.args, "session": job.session}
    try:
        outcome["result"] = await turn.call(job.tool, job.args)
    except CallError as error:
        outcome["error"] = str(error)
    turn.emit("approvals.finished", outcome)
    if job.handler.startswith("agent:"):
        back = turn.with_context(program_depth=0)
        await back.send("approvals.finished", outcome, handler=job.handler, session=job.session, key="outcome")
