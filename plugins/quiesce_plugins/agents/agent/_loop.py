"""The agent loop."""

import logging
from itertools import count

from msgspec.structs import replace

from quiesce import Event, Permanent, Turn
from quiesce.contracts import outputs
from quiesce.contracts.agent import Agent, Answer
from quiesce.contracts.messages import MESSAGE, Aside, Message, Text, ToolCall, ToolResult
from quiesce.contracts.model import Reply, Request
from quiesce.shared.prompts import delivered, prompt_of

from ._fitting import Asker
from ._forked import fork_of, go_back_to
from ._reading_ahead import learn, read_ahead
from ._replies import spoken
from ._revising import log_rewind, rewind
from ._services import Services
from ._speakers import Speaker, Speakers

logger = logging.getLogger("quiesce")

_GO_ON = Message("user", [Text("Your reply was empty. Go on, or give your answer.")])
_NO_ANSWER = 'agent "{name}" gave an empty answer twice. If it need not answer, set may_stay_silent = true for it.'


async def run_agent(agent: Agent, services: Services, turn: Turn, event: Event) -> Answer:
    fork = fork_of(turn)
    prompt, revision = ([], None) if fork else prompt_of(turn, event)
    messages, before = await rewind(turn, revision) if revision else (await services.histories.load(turn), None)
    if fork:
        turn = await go_back_to(fork, turn, messages)

    def say(message: Message | None) -> None:
        if message and message.content:  # providers refuse an empty message
            turn.log(MESSAGE, message)
            messages.append(Message(message.role, message.content) if isinstance(message, Aside) else message)

    async def interjected(step: int, answered: bool) -> bool:
        length = len(messages)
        for interjector in services.interjectors:
            for message in await interjector.interject(speaker.turn, messages, step, answered):
                say(message)
        return len(messages) > length

    speakers = Speakers(agent, services, turn, messages)
    speaker = await speakers.first(before, fork.log if fork else ())
    if revision:
        log_rewind(turn, messages)
    for message in [speaker.news, *prompt]:
        say(message)
    if fork:
        prompt = [fork.prompt]
    if prompt[-1].role == "assistant":  # a history that asks nothing
        return Answer(prompt[-1].text)
    asker = Asker(turn, services.compactor, messages, prompt[-1])
    was_empty = False
    for step in count(fork.point.step - 1 if fork else 0):
        if step >= speaker.agent.max_steps:
            break
        await interjected(step, False)
        request = Request([*messages], speaker.instructions, speaker.tools.specs, speaker.output.schema)
        if was_empty and isinstance(messages[-1].content[-1], ToolResult):  # asked the same, it would stop the same
            request.messages.append(_GO_ON)
        reply = await asker.ask(speaker.turn, request, step)
        if _is_empty(reply) and speaker.output.schema is None and not speaker.agent.may_stay_silent:
            if was_empty:
                raise Permanent(_NO_ANSWER.format(name=speaker.agent.name))
            was_empty = True
            if reply.message.content:
                turn.output(outputs.RETRACT, "the reply is empty")
            continue
        was_empty = False
        calls = reply.message.calls
        if len({call.id for call in calls}) < len(calls):
            reply = _with_distinct_ids(reply)
            calls = reply.message.calls
        if reply.stop == "tool_calls" and calls:
            say(reply.message)
            successor = await speaker.tools.run(calls, say)
            if successor:
                if speaker.agent.prefetch:
                    await learn(services.prefetcher, speaker, messages, prompt[-1])
                speaker = await speakers.hand_to(successor)
                say(speaker.news)
            elif speaker.agent.prefetch:
                await read_ahead(services.prefetcher, speaker, messages, step)
            continue
        say(Message("assistant", [block for block in reply.message.content if not isinstance(block, ToolCall)]))
        if reply.stop == "refusal":
            asker.note_stop()
            if speaker.output.schema is not None:
                raise Permanent(Answer(reply.message.text, stop="refusal").as_failure())
            return delivered(_answer(agent, speaker, reply, asker.notices), event)
        if reply.stop == "max_tokens" and calls:
            raise Permanent(
                f"the model ran out of tokens inside a tool call: raise max_tokens in [models.{speaker.model}]"
            )
        if reply.stop != "pause" and not await interjected(step, True):
            correction = speaker.unparsed.check(request, reply.message.text, step) or speaker.output.check(reply)
            if not correction:
                if speaker.agent.prefetch:
                    await learn(services.prefetcher, speaker, messages, prompt[-1])
                return delivered(_answer(agent, speaker, reply, asker.notices), event)
            say(correction)
        turn.output(outputs.STEP, None)
    raise Permanent(f'agent "{speaker.agent.name}" did not finish within max_steps ({speaker.agent.max_steps})')


def _is_empty(reply: Reply) -> bool:
    return reply.stop == "end" and not reply.message.calls and not spoken(reply.message.text)


def _with_distinct_ids(reply: Reply) -> Reply:
    """Results and questions find their call by its id."""
    blocks = [
        replace(block, id=f"{block.id}_{at}") if isinstance(block, ToolCall) else block
        for at, block in enumerate(reply.message.content)
    ]
    return replace(reply, message=replace(reply.message, content=blocks))


def _answer(asked: Agent, speaker: Speaker, reply: Reply, left_out: list[str]) -> Answer:
    name = speaker.agent.name
    if reply.stop == "max_tokens":
        logger.warning('the answer of agent "%s" is cut short: raise max_tokens in [models.%s]', name, speaker.model)
    successor = "" if speaker.agent is asked else name
    answer = Answer(reply.message.text, stop=reply.stop, agent=successor, left_out=left_out)
    if speaker.output.schema is None:
        return answer
    return answer.with_output(speaker.output.value)
