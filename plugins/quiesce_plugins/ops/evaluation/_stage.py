"""What stands between an agent and the world while a case runs. It notes each call, and holds back each effect."""

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any

from quiesce import Call, CallError, Denied, InvalidInput, Tool, Turn, hookimpl
from quiesce.contracts.control import Question, Verdict
from quiesce.contracts.evaluation import Made
from quiesce.contracts.names import PREFETCH
from quiesce.shared.placeholders import placeholder

from ._cases import Case, Wanted
from ._judge import judge
from ._tools import Tools


class Scene:
    """One run of one case."""

    def __init__(self, case: Case, tools: Tools, allowed: Sequence[str]) -> None:
        self.calls: dict[str, Made] = {}  # by id, so that a turn's next attempt adds none twice
        self.cost = 0.0  # of the tools that have a price
        self._case = case
        self._tools = tools
        self._allowed = allowed
        self._stand_ins = case.stand_ins
        self._chosen: dict[str, Wanted] = {}

    def enter(self, call: Call) -> None:
        if call.tool.kind == "tool":
            name = self._tools.shown(call.name)
            effect = call.tool.effect != "none"
            made = self.calls[call.id] = Made(name, call.args, effect, "it was denied", failed=True)
            fitting = [each for each in self._stand_ins if self._tools.fits(each, made)]
            # Results that fit the same call are given in turn, and then the last for ever.
            fresh = [each for each in fitting if not any(each is used for used in self._chosen.values())]
            if fitting:
                self._chosen.setdefault(call.id, fresh[0] if fresh else fitting[-1])

    def stand_in(self, call: Call) -> Tool | None:
        tool = call.tool
        given = self._chosen.get(call.id)
        if given is None and (tool.effect == "none" or self._is_allowed(call.name)):
            return None
        answer = given or Wanted(tool.name, result=placeholder(tool.output_schema) if tool.output_schema else "done")

        async def run(turn: Turn, args: Any) -> Any:
            if answer.error is not None:
                raise CallError(answer.error, retry=False)
            return answer.result

        return dataclasses.replace(tool, run=run)

    def leave(self, call: Call, error: CallError | None) -> None:
        made = self.calls.get(call.id)
        if made:
            made.refused = None
            made.failed = error is not None
            self.cost += call.tool.meta.get("price", 0)

    def approves(self, id: str) -> bool:
        """Only a call that will not run, or that the user has allowed to."""
        if not self._case.approve or not (made := self.calls.get(id)):
            return False
        return id in self._chosen or made.effect or self._is_allowed(made.name)

    def _is_allowed(self, name: str) -> bool:
        shown = self._tools.shown(name)
        return any(fnmatchcase(shown, self._tools.shown(pattern)) for pattern in self._allowed)


class Stage:
    """The hooks of one scratch kernel. It is also that kernel's `Approvals`, since nobody is there to ask."""

    def __init__(self) -> None:
        self.scene: Scene | None = None

    def plugin(self) -> Any:
        @hookimpl(tryfirst=True)
        def before_call(call: Call) -> None:
            if call.name == PREFETCH:  # or a case's verdict would depend on the cases before it
                raise Denied("an evaluation reads nothing ahead")
            if self.scene:
                self.scene.enter(call)

        @hookimpl
        def stand_in(call: Call) -> Tool | None:
            if self.scene:
                return self.scene.stand_in(call)
            if call.tool.effect != "none":
                raise Denied("no case is running")
            return None

        @hookimpl
        def after_call(call: Call, error: CallError | None) -> None:
            if self.scene:
                self.scene.leave(call, error)

        members = before_call, stand_in, after_call, judge
        return SimpleNamespace(__name__="quiesce-eval", **{member.__name__: member for member in members})

    async def ask(self, turn: Turn, kind: str, tool: str, args: dict[str, Any]) -> Verdict:
        if kind == "approval" and self.scene and self.scene.approves(turn.idempotency_key):
            return Verdict("approved", "quiesce eval", turn.now())
        return Verdict("denied", "quiesce eval", turn.now())

    async def pending(self, origin: str | None = None) -> list[Question]:
        return []

    async def answer(self, id: str, approved: bool, *, by: str, answer: Any = None) -> None:
        raise InvalidInput("an evaluation leaves no question open")
