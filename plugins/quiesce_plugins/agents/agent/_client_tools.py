"""The tools that a message's sender has declared, and runs itself."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from quiesce import CallError, Kernel, Tool, Turn
from quiesce.contracts.agent import Agent
from quiesce.contracts.client_tools import CLIENT_TOOLS, ClientCall, ClientTool
from quiesce.contracts.context import ORIGIN
from quiesce.contracts.forks import FORK_OPTION
from quiesce.contracts.messages import ToolCall, ToolResult
from quiesce.contracts.tools import Pager
from quiesce.lowlevel import digest, dump_json
from quiesce.shared.calling import beside
from quiesce.shared.client_calls import ClientCalls, read_client_tools, spec_of
from quiesce.shared.past_effects import plain_name


class ClientTools:
    """Those that one agent is offered in one turn. `listed` are the names of the server's tools in its prompt."""

    def __init__(self, kernel: Kernel, turn: Turn, agent: Agent, listed: Collection[str]) -> None:
        self._kernel = kernel
        self._turn = turn
        self._timeout = agent.client_timeout
        self.specs = {tool.name: spec_of(tool) for tool in _offered(turn, agent, listed)}

    async def run(self, call: ToolCall, pager: Pager | None) -> ToolResult:
        """It is a call, so that permissions and hooks have their say. No rule for a server's tool fits its name."""
        calls = ClientCalls(self._kernel, self._turn.scope, self._turn.session)
        # An attempt that died before it waited may have opened another call in this place.
        id = self._turn.id + digest(dump_json([self._turn.new_id(), call]))
        waiting = ClientCall(id, self._turn.id, call)

        async def wait(turn: Turn, args: dict[str, Any]) -> Any:
            result = await calls.wait(turn, waiting, self._timeout)
            if result.is_error:
                raise CallError(str(result.content), retry=False)
            return result.content

        tool = Tool(f"client:{call.name}", wait, effect="none")
        is_error = False
        try:
            value = await beside(self._turn, call).invoke(tool, call.arguments, key=waiting.id)
        except CallError as error:
            value = str(error)
            is_error = True
        calls.forget_at_commit(self._turn, waiting)
        text = value if isinstance(value, str) else dump_json(value).decode()
        return ToolResult(call.id, await pager.page(self._turn, value, text) if pager else text, is_error)


def may_use(agent: Agent, tool: ClientTool) -> bool:
    return agent.client_tools is None or any(fnmatchcase(tool.name, pattern) for pattern in agent.client_tools)


def _offered(turn: Turn, agent: Agent, listed: Collection[str]) -> list[ClientTool]:
    """A server's tool keeps its name, even where this agent is not offered it."""
    has_no_client = ORIGIN in turn.context or FORK_OPTION in turn.options  # a child inherits the context
    if has_no_client or CLIENT_TOOLS not in turn.context:
        return []
    taken = set(map(plain_name, listed))
    for mounted in turn.mounts.tools.values():
        if mounted.kind == "tool" and mounted.meta.get("scope") in (None, turn.scope):
            taken.add(plain_name(mounted.name))
            taken.add(plain_name(mounted.meta.get("name", mounted.name)))
    return [
        tool
        for tool in read_client_tools(turn.context[CLIENT_TOOLS])
        if may_use(agent, tool) and plain_name(tool.name) not in taken and not tool.name.startswith("transfer_to_")
    ]
