"""Files of conversations from elsewhere."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from quiesce import InvalidInput, convert
from quiesce.contracts.messages import Message
from quiesce.contracts.transcripts import Transcript
from quiesce.contracts.usage import COST, INPUT_TOKENS

from ..records import read_records, refuse_lines
from ._forms import add_message, has_calls, instructions_in, is_message

_FORMS = "a list of messages in OpenAI's, Anthropic's or the AI SDK's form, or an object with one under \"messages\""
BYTES_A_TOKEN = 4  # where tokens are estimated


def read_transcripts(path: Path) -> list[Transcript]:
    """Conversations in the form of OpenAI, Anthropic or the AI SDK, or the results of tau2-bench."""
    records, problems = read_records(path)
    if records and all(is_message(value) for _, value in records):  # one conversation, a message on each line
        records = [(records[0][0], [value for _, value in records])]
    found = []
    for number, value in records:
        if isinstance(value, dict) and "simulations" in value:
            value = _simulations(convert(value, _Results))
        several = isinstance(value, list) and value and not is_message(value[0])
        for item, record in enumerate(value if several else [value], 1):
            try:
                found.append(_transcript(f"{path.name}:{number}" + (f".{item}" if several else ""), record))
            except InvalidInput as error:
                problems.setdefault(number, f"item {item}: {error}" if several else str(error))
    refuse_lines(path, problems)
    return found


class _Environment(msgspec.Struct):
    policy: str = ""


class _Info(msgspec.Struct):
    environment_info: _Environment = msgspec.field(default_factory=_Environment)


class _Task(msgspec.Struct):
    id: str
    ticket: str | None = None


class _Simulation(msgspec.Struct):
    messages: list[dict[str, Any]]
    task_id: str = ""


class _Results(msgspec.Struct):
    """As tau2-bench writes them."""

    simulations: list[_Simulation]
    tasks: list[_Task] = []
    info: _Info = msgspec.field(default_factory=_Info)


def _simulations(results: _Results) -> list[dict[str, Any]]:
    """The customer's own calls are left out. An agent that works alone is given its ticket."""
    tickets = {task.id: task.ticket for task in results.tasks}
    records = []
    for simulation in results.simulations:
        messages = [each for each in simulation.messages if each.get("requestor") != "user"]
        messages = [each | {"tool_calls": None} if each.get("role") == "user" else each for each in messages]
        messages = [{key: value for key, value in each.items() if key != "raw_data"} for each in messages]
        if not any(each.get("role") == "user" for each in messages):
            messages.insert(0, {"role": "user", "content": tickets.get(simulation.task_id)})
        records.append({"system": results.info.environment_info.policy, "messages": messages})
    return records


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Billed(msgspec.Struct):
    usage: _Usage
    cost: float | None = None


def _bill_of(raw: Any) -> dict[str, float]:
    """What a reply says that it used, in OpenAI's form."""
    try:
        billed = convert(raw, _Billed)
    except InvalidInput:
        return {}
    if raw.get("role") != "assistant" or not billed.usage.prompt_tokens:
        return {}
    amounts: dict[str, float] = {
        INPUT_TOKENS: billed.usage.prompt_tokens,
        "output_tokens": billed.usage.completion_tokens,
    }
    if billed.cost is not None:
        amounts[COST] = billed.cost
    return amounts


def _messages_in(value: Any) -> Iterator[Any]:
    if is_message(value):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _messages_in(inner)


def _refuse_a_reply_in(fields: dict[str, Any]) -> None:
    """A log of requests keeps each reply beside the messages, and so its calls would be passed over."""
    for key, value in fields.items():
        if has_calls([*_messages_in(value)]):
            raise InvalidInput(f'it has a call under "{key:.60}", outside its messages: add that reply to them')


def _transcript(name: str, record: Any) -> Transcript:
    fields = dict(record) if isinstance(record, dict) else {"messages": record}
    lists = [key for key, value in fields.items() if isinstance(value, list) and value and is_message(value[0])]
    if not lists:
        raise InvalidInput(f"it is no conversation: give {_FORMS}")
    items = fields.pop("messages" if "messages" in lists else lists[0])
    for request, response in (("input", "output"), ("prompt", "completion")):
        if request in lists and response in lists and "messages" not in lists:
            items = fields.pop(request, items) + fields.pop(response, items)
    opening = [{"role": "system", "content": fields.pop(key)} for key in ("system", "instructions") if key in fields]
    messages = list[Message]()
    instructions = list[str]()
    bills = list[dict[str, float]]()
    unrecorded = 0
    for number, raw in enumerate([*opening, *items], 1 - len(opening)):
        try:
            text = instructions_in(raw)
            if text is not None:
                instructions.append(text)
                continue
            bill = _bill_of(raw)
            if bill and not bills:  # the first shows how large the tools' descriptions were
                so_far = Transcript(name, messages, "\n\n".join(instructions), fields)
                unrecorded = int(bill[INPUT_TOKENS]) * BYTES_A_TOKEN - so_far.preamble - sum(so_far.sizes())
            bills += [bill] if bill else []
            add_message(messages, raw)
        except InvalidInput as error:
            raise InvalidInput(f"message {number}: {error}" if number > 0 else f"its instructions: {error}") from None
    if not messages or messages[-1].role == "user":
        _refuse_a_reply_in(fields)
    return Transcript(name, messages, "\n\n".join(instructions), fields, unrecorded=max(unrecorded, 0), bills=bills)
