"""The agent loop."""

import logging
from typing import Any, NamedTuple

import msgspec

from quiesce import Event, InvalidInput, Permanent, Turn
from quiesce.contracts.agent import PROMPT_OPTION, TRUSTED_OPTION, Agent, Answer, Interjector
from quiesce.contracts.compaction import Compactor
from quiesce.contracts.context import AGENT, LINEAGE, MODEL, TOOLS
from quiesce.contracts.marking import NOTICE, mark, unmark
from quiesce.contracts.messages import MESSAGE, Block, Message, Text, ToolCall
from quiesce.contracts.model import Request
from quiesce.contracts.tools import Catalogue, Curator, Lenience, Pager, Schemas

from ._blocks import read_blocks
from ._fitting import ask
from ._history import Histories
from ._output import Output
from ._replies import spoken
from ._tools import Toolbox
from ._unparsed import UnparsedCalls

logger = logging.getLogger("quiesce")


class Services(NamedTuple):
    catalogue: Catalogue
    schemas: Schemas
    lenience: Lenience | None
    pager: Pager | None
    histories: Histories
    interjectors: list[Interjector]
    curator: Curator | None
    compactor: Compactor | None


async def run_agent(agent: Agent, services: Services, turn: Turn, event: Event) -> Answer:
    lineage = list(dict.fromkeys([*turn.context.get(LINEAGE, ()), agent.name]))
    turn = turn.with_context(**{AGENT: agent.name, MODEL: agent.model, TOOLS: agent.tools, LINEAGE: lineage})
    offers = services.catalogue.offers(turn)
    shown = await services.curator.curate(turn, offers) if services.curator else offers
    tools = Toolbox(turn, offers, shown, services.pager, services.lenience, agent.max_repeats)
    output = Output(agent.output, services.schemas, services.lenience)
    unparsed = UnparsedCalls(turn, agent.model)
    messages = await services.histories.load(turn)

    def say(message: Message) -> None:
        if message.content:  # providers refuse an empty message
            turn.log(MESSAGE, message)
            messages.append(message)

    async def interjected(step: int, answered: bool) -> bool:
        before = len(messages)
        for interjector in services.interjectors:
            for message in await interjector.interject(turn, messages, step, answered):
                say(message)
        return len(messages) > before

    say(Message("user", _prompt(turn, event)))
    for step in range(agent.max_steps):
        await interjected(step, False)
        request = Request([*messages], agent.instructions, tools.specs, output.schema)
        reply = await ask(turn, services.compactor, request, messages, step)
        if reply.stop == "tool_calls" and reply.message.calls:
            say(reply.message)
            await tools.run(reply.message.calls, say)
            continue
        say(Message("assistant", [block for block in reply.message.content if not isinstance(block, ToolCall)]))
        if reply.stop == "max_tokens" and reply.message.calls:
            raise Permanent(
                f"the model ran out of tokens inside a tool call: raise max_tokens in [models.{agent.model}]"
            )
        if reply.stop == "pause" or await interjected(step, True):
            continue
        if correction := unparsed.check(request, reply.message.text, step) or output.check(reply):
            say(correction)
            continue
        if reply.stop == "max_tokens":
            logger.warning(
                'the answer of agent "%s" is cut short: raise max_tokens in [models.%s]', agent.name, agent.model
            )
        elif step == 0 and not spoken(reply.message.text) and output.schema is None:
            logger.warning('agent "%s" made no call, and its answer is empty', agent.name)
        return Answer(reply.message.text, output.value, reply.stop)
    raise Permanent(f'agent "{agent.name}" did not finish within max_steps ({agent.max_steps})')


def _prompt(turn: Turn, event: Event) -> list[Block]:
    data: Any = event.data
    marked: list[str] = []

    def as_data(text: str) -> str:
        if turn.options.get(TRUSTED_OPTION):
            return text
        marked.append(text)
        return mark(text)

    if template := turn.options.get(PROMPT_OPTION):
        data = event.render(template, as_data)
    elif event.subject != "message":
        data = as_data(data) if isinstance(data, str) else event.render("Event {subject}: {data}", as_data)
    elif isinstance(data, list) and data and all(isinstance(item, dict) and "type" in item for item in data):
        return read_blocks(data)
    elif data is not None and not isinstance(data, str):
        data = msgspec.json.encode(data).decode()
    if not data or not unmark(data).strip():
        raise InvalidInput("the prompt is empty")
    return [Text(data), Text(NOTICE)] if marked else [Text(data)]
