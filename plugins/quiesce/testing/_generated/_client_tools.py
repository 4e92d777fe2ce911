"""An agent calls tools that run in its client. Two tabs race to give each result, or the client never does."""

from contextlib import suppress
from random import Random
from typing import Any

from quiesce.chat import AgentMessage, Conversations, NotFound
from quiesce.contracts.client_tools import CLIENT_TOOLS
from quiesce.contracts.messages import ToolCall, ToolResult
from quiesce.contracts.model import Request

from .._application import action
from .._samples import Samples
from .._simulated_models import Models
from ._jobs import SCOPES, Part

_ROUNDS = (["door"], ["left", "right"])  # what each step looks at
_CONTEXT = {CLIENT_TOOLS: [{"name": "look"}]}


class ClientTools(Part):
    needs = ("agent", "models", "scripted", "catalogue", "chat-conversations", "approvals")

    def __init__(self) -> None:
        self._models = Models(self._answer, Samples())
        self.helpers = [self._models]
        self._visits: list[tuple[str, str]] = []  # the scope and the id of each conversation
        self._taken: dict[str, str] = {}  # by call, the result that a tab was told had counted

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        models = config.setdefault("models", {})
        models["guide"] = self._models.sections({"guide": {"price": {"input": 0, "output": 0}}})["guide"]
        guide = {"model": "guide", "tools": [], "client_timeout": chance.choice([5, 3600])}
        config.setdefault("agents", {})["guide"] = guide

    def _answer(self, request: Request, chance: Random) -> Any:
        told = [block for message in request.messages for block in message.content if isinstance(block, ToolResult)]
        for result in told:
            taken = self._taken.get(result.call_id)
            is_another_calls = not result.is_error and not str(result.content).startswith(f"{result.call_id} ")
            if is_another_calls or taken not in (None, result.content):
                self.story.fail("client results", f'the client gave "{taken}", and the model is told {result}')
        step = sum(message.role == "assistant" for message in request.messages)
        if step >= len(_ROUNDS):
            return "Seen."
        return [ToolCall("", "look", {"at": place}) for place in _ROUNDS[step]]

    @action(2)
    async def open_a_page(self, chance: Random, target: str) -> None:
        scope = chance.choice(SCOPES)
        id = f"visit-{len(self._visits)}"
        self._visits.append((scope, id))
        self.story.tell(f'a client with a tool begins the conversation "{id}" of {scope}')
        await Conversations(self.story.kernel, scope).send(id, "Look around", agent="guide", context=_CONTEXT)

    @action(4)
    async def answer_from_two_tabs(self, chance: Random, target: str) -> None:
        if not self._visits:
            return
        scope, id = chance.choice(self._visits[-2:])
        chats = Conversations(self.story.kernel, scope)
        with suppress(NotFound):  # it has been removed
            messages = await chats.messages(id, limit=1, live=False)
            waiting = [call for each in messages if isinstance(each, AgentMessage) for call in each.client_calls]
            if not waiting:
                return
            call = chance.choice(waiting)
            self.story.tell(f'two tabs give the result of {call.call.id} in "{id}"')
            for tab in ("first", "second"):
                result = f"{call.call.id} from the {tab}"
                if await chats.give_result(id, call, result):
                    if call.call.id in self._taken:
                        self.story.fail("client results", f"{call.call.id} has taken two results")
                    self._taken[call.call.id] = result
                    self.story.reach("a client's result", tab)

    def excuses(self, session: str | None, error: str) -> bool:
        return "/visit-" in (session or "") and 'the model "guide"' in error
