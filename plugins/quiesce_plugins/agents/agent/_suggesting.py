"""One request to an agent's model for a client's own purposes, such as what the user could say next."""

from quiesce import Event, InvalidInput, Turn
from quiesce.contracts.client_tools import Suggesting, suggestions_of
from quiesce.contracts.messages import Message
from quiesce.contracts.model import Reply, Request
from quiesce.contracts.names import model_call
from quiesce.shared.client_calls import spec_of

from ._client_tools import may_use
from ._services import Services
from ._speakers import Speakers


async def suggest(services: Services, turn: Turn, event: Event) -> None:
    """It has the agent's model, instructions and budgets, and none of its tools."""
    keys = suggestions_of(turn.session, turn.scope)
    asked: Suggesting | None = await turn.state.get(f"{keys}/asked", type=Suggesting)
    if asked is None:
        raise InvalidInput("nobody is waiting for these suggestions")
    agent = services.agents.get(asked.agent)
    if agent is None or not may_use(agent, asked.tool):
        raise InvalidInput(f'agent "{asked.agent}" does not take the client\'s tool "{asked.tool.name}"')
    speaker = await Speakers(agent, services, turn, []).first(None, ())
    instructions = f'{speaker.instructions}\n\nAnswer only by calling "{asked.tool.name}".'.strip()
    request = Request(asked.messages, instructions, [spec_of(asked.tool)], isolated=True)
    reply = await speaker.turn.call(model_call(speaker.model), {"request": request}, key="ask", type=Reply)
    calls = reply.message.calls if reply.stop == "tool_calls" else []
    usable = [call for call in calls if call.name == asked.tool.name and not call.error]
    turn.state.put(f"{keys}/reply", Message("assistant", [*usable]))
