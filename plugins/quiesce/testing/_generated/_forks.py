"""An agent's turns are forked at their steps, and those forks again. Its model always asks for the same payments."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from random import Random
from typing import Any

from quiesce import InvalidInput, Tool, Turn, admin
from quiesce.contracts.messages import ToolCall, ToolResult
from quiesce.contracts.model import Request

from .._application import action
from .._samples import Samples
from .._simulated_models import Models
from ._jobs import SCOPES, Part, Program

_ROUNDS = (["rent"], ["wages", "tax"])  # the payments of each step


class Forks(Part):
    needs = ("agent", "models", "scripted", "catalogue")

    def __init__(self) -> None:
        self._models = Models(self._answer, Samples())
        self.helpers = [self._models]
        self._paid = Counter[tuple[str, str]]()  # by bill and item
        self._unforked: list[str] = []  # forks of one turn know nothing of each other, so each turn has one
        self._sessions = 0

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        models = config.setdefault("models", {})
        models["cashier"] = self._models.sections({"cashier": {"price": {"input": 0, "output": 0}}})["cashier"]
        config.setdefault("agents", {})["cashier"] = {"model": "cashier", "tools": ["pay_bill"]}

    def mounts(self, program: Program) -> list[Any]:
        async def pay_bill(turn: Turn, args: Mapping[str, Any]) -> str:
            payment = (args["bill"], args["item"])
            self._paid[payment] += 1
            if self._paid[payment] > 1:
                self.story.fail("forks repeat nothing", f'{payment} is paid again in session "{turn.session}"')
            return f"paid {args['item']}"

        schema = {"type": "object", "properties": {"bill": {"type": "string"}, "item": {"type": "string"}}}
        return [Tool("pay_bill", pay_bill, input_schema=schema)]

    def _answer(self, request: Request, chance: Random) -> Any:
        bill = request.messages[0].text
        told = [block for message in request.messages for block in message.content if isinstance(block, ToolResult)]
        asked = [call for message in request.messages for call in message.calls]
        for call, result in zip(asked, told, strict=True):
            if not result.is_error and not self._paid[bill, call.arguments["item"]]:
                self.story.fail("forks invent nothing", f"the model is told that {call.arguments} is paid")
        step = sum(message.role == "assistant" for message in request.messages)
        if step >= len(_ROUNDS):
            return "Settled."
        return [ToolCall("", "pay_bill", {"bill": bill, "item": item}) for item in _ROUNDS[step]]

    def _new_session(self, scope: str) -> str:
        self._sessions += 1
        self._unforked.append(f"{scope}-till-{self._sessions}")
        return self._unforked[-1]

    @action(2)
    async def settle_a_bill(self, chance: Random, target: str) -> None:
        scope = chance.choice(SCOPES)
        session = self._new_session(scope)
        self.story.tell(f'the cashier is asked to settle a bill, in session "{session}"')
        await self.story.kernel.send("agent:cashier", f"Bill {self._sessions}", session=session, scope=scope)

    @action(3)
    async def fork_at_a_step(self, chance: Random, target: str) -> None:
        if not self._unforked:
            return
        session = self._unforked.pop(chance.randrange(len(self._unforked)))
        step = chance.randint(1, len(_ROUNDS) + 1)
        try:
            await admin.plan_fork(self.story.kernel, session, step=step)
        except InvalidInput:  # its turn has not ended, has not come so far, or has been removed
            self._unforked.append(session)
            return
        new = self._new_session(session.partition("-")[0])
        self.story.tell(f'session "{session}" is forked at step {step}, as "{new}"')
        with suppress(InvalidInput):  # it has been removed since
            await admin.fork_session(self.story.kernel, session, new, step=step)
            self.story.reach("fork at a step", str(step))

    def excuses(self, session: str | None, error: str) -> bool:
        return "-till-" in (session or "") and 'the model "cashier"' in error
