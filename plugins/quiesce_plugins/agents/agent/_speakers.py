"""The agent that answers in a turn, with all that is its own. A hand-off puts another in its place."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from quiesce import InvalidInput, LogEntry, Turn
from quiesce.contracts import outputs
from quiesce.contracts.agent import Agent, Briefing
from quiesce.contracts.context import AGENT, HANDED, LINEAGE, MODEL, ORIGIN, PAST_EFFECTS, TOOLS
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.names import agent_handler
from quiesce.contracts.tools import Offer
from quiesce.contracts.usage import SPENDER
from quiesce.shared.past_effects import PastEffects
from quiesce.shared.spenders import last_spender

from ._briefing import briefing_for, is_briefed
from ._client_tools import ClientTools
from ._output import Output
from ._services import Services
from ._standing import STANDING, Standing, last_standing, read_standing
from ._tools import Toolbox
from ._unparsed import UnparsedCalls


class Speaker(NamedTuple):
    agent: Agent
    turn: Turn  # in its context
    model: str
    instructions: str
    tools: Toolbox
    output: Output
    unparsed: UnparsedCalls
    news: Message | None  # what has changed in its briefing since the model was last told


class Speakers:
    def __init__(self, asked: Agent, services: Services, turn: Turn, messages: list[Message]) -> None:
        self._asked = asked
        self._services = services
        self._turn = turn
        self._messages = messages
        self._standing: Standing | None = None
        self._past = PastEffects(turn, services.lenience) if PAST_EFFECTS in turn.context else None

    async def first(self, before: int | None, told: Sequence[LogEntry]) -> Speaker:
        """The agent that was asked, unless it had passed the conversation on: `before` that position, or in what a fork
        has `told` of this turn."""
        agent = self._asked
        if agent.handoffs or is_briefed(agent):
            self._standing = last_standing(told) or await read_standing(self._turn, before)
            if self._standing.agent != agent.name and self._standing.agent in self._reachable():
                successor = self._services.agents[self._standing.agent]
                if told:  # which has the hand-off
                    return await self._speaker(successor)
                return await self.hand_to(successor)
        return await self._speaker(agent)

    async def hand_to(self, agent: Agent) -> Speaker:
        assert self._standing
        self._standing.agent = agent.name
        self._turn.output(outputs.HANDOFF, agent.name)
        self._turn.log(outputs.HANDOFF, agent.name)
        return await self._speaker(agent)

    def _reachable(self) -> list[str]:
        names = [self._asked.name]
        agents = self._services.agents
        for name in names:  # grows while it is read
            names += [other for other in agents[name].handoffs if other in agents and other not in names]
        return names

    async def _speaker(self, agent: Agent) -> Speaker:
        services = self._services
        turn = self._in_context(agent)
        now = pinned = Briefing("", agent.tools)
        if self._standing is not None:
            self._note_who_spends(agent)
            if is_briefed(agent):
                now = await briefing_for(agent, turn)
                pinned = self._standing.pinned[agent.name] = _pin(self._standing.pinned.get(agent.name, now), now)
                turn = turn.with_context(**{TOOLS: now.tools, MODEL: self._chosen() or now.model or agent.model})
            turn.log(STANDING, self._standing)
        offers, shown = await self._offers(turn)
        listed = shown if pinned.tools == now.tools else (await self._offers(turn, pinned))[1]
        others = [services.agents[name] for name in agent.handoffs if name in services.agents]
        model = turn.context[MODEL]
        in_client = ClientTools(services.kernel, turn, agent, [*offers, *shown, *listed])
        return Speaker(
            agent,
            turn,
            model,
            "\n\n".join(filter(None, [agent.instructions, pinned.instructions])),
            Toolbox(turn, offers, shown, listed, in_client, others, services, self._past, agent.max_repeats),
            Output(agent.output, services.schemas, services.lenience),
            UnparsedCalls(turn, model),
            None if pinned is now else self._news(agent, pinned.instructions, now.instructions),
        )

    def _note_who_spends(self, agent: Agent) -> None:
        """Usage outlasts an attempt, and each begins with the agent that was asked. So a change back is noted too."""
        handler = agent_handler(agent.name)
        if handler != last_spender(agent_handler(self._asked.name), self._turn.usage):
            self._turn.record_usage(**{SPENDER + handler: 0})

    def _in_context(self, agent: Agent) -> Turn:
        """The agents above this turn still bind it. One that has handed it on no longer does."""
        turn = self._turn
        lineage = list(dict.fromkeys([*turn.context.get(LINEAGE, ()), agent.name]))
        own = {AGENT: agent.name, MODEL: self._chosen() or agent.model, TOOLS: agent.tools, LINEAGE: lineage}
        return turn.with_context(**own) if agent is self._asked else turn.with_context(**own, **{HANDED: turn.id})

    def _chosen(self) -> str | None:
        """The model that the sender asked for. One that came down from another agent or turn is only that one's."""
        context = self._turn.context
        model: Any = None if AGENT in context or ORIGIN in context else context.get(MODEL)
        if not isinstance(model, str | None):
            raise InvalidInput(f'"{MODEL}" in the context must be a name from [models]: {model!r:.80}')
        return model

    async def _offers(self, turn: Turn, of: Briefing | None = None) -> tuple[Mapping[str, Offer], Mapping[str, Offer]]:
        """Those that may be called, and those that go in the prompt."""
        turn = turn.with_context(**{TOOLS: of.tools}) if of else turn
        curator = self._services.curator
        offers = self._services.catalogue.offers(turn)
        return offers, await curator.curate(turn, offers) if curator else offers

    def _news(self, agent: Agent, first: str, now: str) -> Message | None:
        """A change goes at the end of the conversation, since one in the instructions would void the cached prefix."""
        opening = f'[What agent "{agent.name}" was told about this user has changed. It is now: '
        said = (message.text for message in reversed(self._messages) if message.role == "user")
        told = next((text[len(opening) : -1] for text in said if text.startswith(opening)), first)
        return None if told == now else Message("user", [Text(f"{opening}{now}]")])


def _pin(first: Briefing, now: Briefing) -> Briefing:
    """A tool that is granted later must join the prompt. One that is withdrawn stays in it, and is refused."""
    tools = None if first.tools is None or now.tools is None else list(dict.fromkeys([*first.tools, *now.tools]))
    return Briefing(first.instructions, tools)
