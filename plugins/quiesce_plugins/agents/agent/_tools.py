"""Running the calls that a model asks for."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import anyio
import msgspec

from quiesce import CallError, Permanent, Tool, Turn, suggest
from quiesce.contracts import outputs
from quiesce.contracts.agent import Agent
from quiesce.contracts.forks import FROM_RECORD
from quiesce.contracts.messages import UNFINISHED, Message, ToolCall, ToolResult
from quiesce.contracts.model import ToolSpec
from quiesce.contracts.names import HAND_OFF, READ_RESULT
from quiesce.contracts.tools import Offer
from quiesce.shared.calling import beside, call_for_model
from quiesce.shared.past_effects import PastEffects

from ._client_tools import ClientTools
from ._past_effects import take_recorded
from ._services import Services

_WARNINGS = 2  # repeats that are refused before the turn fails
_sorted_json = msgspec.json.Encoder(order="sorted").encode


class Toolbox:
    """Runs one agent's calls in one turn. Of the tools `listed` in the prompt, it runs those `shown` or offered."""

    def __init__(
        self,
        turn: Turn,
        offers: Mapping[str, Offer],
        shown: Mapping[str, Offer],
        listed: Mapping[str, Offer],
        in_client: ClientTools,
        successors: list[Agent],
        services: Services,
        past: PastEffects | None,
        max_repeats: int,
    ) -> None:
        self._turn = turn
        self.offers = offers if shown is offers else {**offers, **shown}
        self._listed = listed
        self._in_client = in_client
        self._successors = {_transfer(agent).name: agent for agent in successors}
        self._successor: Agent | None = None
        self.specs = [*(offer.spec for offer in listed.values()), *map(_transfer, successors)]
        self.specs += in_client.specs.values()  # last, so that the server's stay a prefix that can be cached
        self._pager = services.pager if READ_RESULT in self.offers else None  # a handle is of no use without it
        self._lenience = services.lenience
        self._past = past
        self._max_repeats = max_repeats
        self._repeats: dict[bytes, tuple[Any, int]] = {}  # each call's last result, and how often in a row it gave it

    async def run(self, calls: list[ToolCall], say: Callable[[Message], None]) -> Agent | None:
        """Run calls in parallel and say their results. Each gets exactly one, however the turn ends.

        Returns the agent that one of them handed the conversation to.
        """
        results = []
        signatures = []
        counts = []
        transfers = []
        for call in calls:
            results.append(ToolResult(call.id, UNFINISHED, is_error=True))
            signatures.append(_sorted_json((call.name, call.arguments)))
            counts.append(self._repeats.get(signatures[-1], (None, 0))[1])
            if call.name in self._successors:
                transfers.append(call)

        async def run_one(index: int) -> None:
            if calls[index].name in self._successors:
                results[index] = await self._hand_off(calls[index], transfers[0])
            else:
                results[index] = await self._result(calls[index], counts[index])
            self._turn.output(outputs.TOOL_RESULT, results[index])

        try:
            for call in calls:
                self._turn.output(outputs.TOOL_CALL, call)
            if len(calls) == 1:
                await run_one(0)
            else:
                async with anyio.create_task_group() as tasks:
                    for index in range(len(calls)):
                        tasks.start_soon(run_one, index)
        finally:
            say(Message("user", [*results]))
        for call, signature, count, result in zip(calls, signatures, counts, results, strict=True):
            if count >= self._max_repeats + _WARNINGS:
                raise Permanent(f'the model kept repeating the same call to "{call.name}"')
            same = count >= self._max_repeats or (count and self._repeats[signature][0] == result.content)
            self._repeats[signature] = result.content, count + 1 if same else 1
        return self._successor

    async def _hand_off(self, call: ToolCall, first: ToolCall) -> ToolResult:
        """It is a call, so that permissions and hooks have their say. Of several in one reply, the `first` is made."""
        if call is not first:
            return ToolResult(call.id, f"not done: this reply already has a hand-off, {first.name}", True)
        agent = self._successors[call.name]

        async def transfer(turn: Turn, args: dict[str, Any]) -> str:
            return f'Agent "{agent.name}" has the conversation now, and goes on from here.'

        tool = Tool(call.name, transfer, effect="none", meta={HAND_OFF: agent.name})
        try:
            said = await beside(self._turn, call).invoke(tool, {})
        except CallError as error:
            return ToolResult(call.id, str(error), is_error=True)
        self._successor = agent
        return ToolResult(call.id, str(said))

    async def _result(self, call: ToolCall, repeats: int) -> ToolResult:
        if call.name not in self.offers and call.name in self._listed:
            return ToolResult(call.id, f'"{call.name}" is no longer available to this user', is_error=True)
        is_in_client = call.name in self._in_client.specs
        if call.name not in self.offers and not is_in_client:
            hint = suggest(call.name.rpartition(".")[2], self.offers)  # some models write "functions.NAME"
            return ToolResult(call.id, f'there is no tool "{call.name}"' + (hint and f".{hint}"), is_error=True)
        if call.error:
            return ToolResult(call.id, call.error, is_error=True)
        if repeats >= self._max_repeats:
            refusal = (
                f"not run: this same call has given the same result {self._max_repeats} times. Try something else."
            )
            return ToolResult(call.id, refusal, is_error=True)
        if is_in_client:
            return await self._in_client.run(call, self._pager)
        turn = self._turn
        if self._past:
            recorded = take_recorded(self._past, call, self.offers)
            if recorded:
                turn.log(FROM_RECORD, call.id)
                return recorded
            turn = self._past.guarding(turn)
        return await call_for_model(turn, self.offers[call.name].tool, call, self._lenience, self._pager)


def _transfer(agent: Agent) -> ToolSpec:
    name = re.sub(r"[^\w-]", lambda odd: f"_{ord(odd[0]):x}", f"transfer_to_{agent.name}", flags=re.ASCII)[:64]
    purpose = f'Pass this conversation to agent "{agent.name}", which sees all of it and answers from then on.'
    return ToolSpec(name, f"{purpose} {agent.description}".strip(), {"type": "object", "properties": {}})
