"""A conversation that has happened, as a case that expects the same calls and gives them the same results."""

from collections.abc import Iterator, Sequence
from typing import Any

from quiesce import InvalidInput, TurnRecord, convert
from quiesce.contracts.messages import Image, Message, Text
from quiesce.contracts.names import (
    CALL_TOOL,
    COMPOSE,
    CONTEXTUAL_SEARCH,
    READ_RESULT,
    SINGLE_TURN,
    agent_of,
    is_program,
)
from quiesce.contracts.prefetch import READ_AHEAD, Read

from .calling import meant
from .conversation import logged_message
from .transcripts import Performed, Transcript, exchanges, messages_of, performed

__all__ = ["MEANS", "from_session", "from_transcript"]

# How an agent reaches its tools and their results is its own business, unless a case names one of these.
MEANS = CALL_TOOL, COMPOSE, CONTEXTUAL_SEARCH, READ_RESULT, SINGLE_TURN


def from_transcript(transcript: Transcript) -> dict[str, Any]:
    turns = [turn for turn in exchanges(transcript.messages) if turn[0].role == "user"]
    if len(turns) > 1 and all(message.role == "user" for message in turns[-1]):  # last words, which nobody answered
        turns.pop()
    return _case({"name": transcript.name}, [(turn, []) for turn in turns])


def from_session(name: str, history: Sequence[TurnRecord], offered: Sequence[str]) -> dict[str, Any]:
    turns = [turn for turn in history if agent_of(turn.handler) and turn.status == "committed"]
    if not turns:
        raise InvalidInput(f'there is no file "{name}", and no session of that name in which an agent has answered')
    agent = agent_of(turns[-1].handler)  # left out if it is the default, so that --agent can try another
    head = {"name": name, "agent": None if agent == "default" else agent, "scope": turns[-1].scope}

    def in_programs(turn: TurnRecord) -> list[str]:
        called = [tally.name for tally in turn.calls if is_program(tally.caller) for _ in range(tally.count)]
        return [name for name in called if name in offered and name not in MEANS]

    case = _case(head, [(messages_of(turn), in_programs(turn)) for turn in turns])
    results = [_result(call) for turn in turns for call in _with_reads(turn) if call.is_answered]
    return (case | {"results": results}) if results else case


def _with_reads(turn: TurnRecord) -> list[Performed]:
    """A case reads nothing ahead, so its model may ask for what this one was given unasked."""
    messages: list[Message] = []
    reads: list[Performed] = []
    for entry in turn.log:
        message = logged_message(entry)
        if message:
            messages.append(message)
        elif entry.kind == READ_AHEAD:
            given = convert(entry.data, list[Read])
            reads += [Performed(len(messages) - 1, each.name, each.arguments, each.text, False) for each in given]
    return sorted([*_own_calls(messages), *reads], key=lambda call: call.at)


def _result(call: Performed) -> dict[str, Any]:
    outcome = {"error": call.text} if call.failed else {"result": call.value}
    return {"name": call.name, "arguments": call.arguments} | outcome


def _case(head: dict[str, Any], turns: list[tuple[list[Message], list[str]]]) -> dict[str, Any]:
    """The calls are expected of the whole conversation, since another prompt may make one a turn sooner or later."""
    inputs = [prompt for messages, _ in turns if (prompt := _prompt(messages))]
    if not inputs:
        raise InvalidInput(f"{head['name']}: the user says nothing in this conversation")
    calls = [call for messages, _ in turns for call in _own_calls(messages)]
    made = [call for call in calls if not (call.failed and call.is_answered)]
    expected: list[Any] = [{"name": call.name, "arguments": call.arguments} for call in made]
    expected += [name for _, names in turns for name in names]
    results = [_result(call) for call in calls if call.is_answered]
    turns_or_input = [each if isinstance(each, str) else {"input": each} for each in inputs]
    case = head | ({"input": inputs[0]} if len(inputs) == 1 else {"turns": turns_or_input})
    case |= {"calls": expected, "extra": "reads", "results": results or None}
    return {key: value for key, value in case.items() if value is not None}


def _prompt(messages: list[Message]) -> str | list[Any]:
    opening = next((messages[:at] for at, each in enumerate(messages) if each.role == "assistant"), messages)
    blocks = [block for message in opening for block in message.content]
    if any(isinstance(block, Image) and (block.data or block.url) for block in blocks):
        return [block for block in blocks if isinstance(block, Text | Image)]
    return "\n\n".join(message.text for message in opening if message.text.strip())


def _ends_the_record(call: Performed, messages: list[Message]) -> bool:
    """Files for fine-tuning stop at the call."""
    return call.at == len(messages) - 1 and not any(each.error for each in messages[-1].calls)


def _own_calls(messages: list[Message]) -> Iterator[Performed]:
    for call in performed(messages):
        name, arguments = meant(call.name, call.arguments)
        call = call._replace(name=name, arguments=arguments)
        if call.name not in MEANS and (call.text or not call.failed or _ends_the_record(call, messages)):
            yield call
