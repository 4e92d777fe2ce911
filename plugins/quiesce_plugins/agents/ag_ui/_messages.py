"""Messages as AG-UI's clients hold them, and the events that build them."""

from typing import Any

import msgspec

from quiesce.chat import AgentMessage, ToolUse, UserMessage
from quiesce.chat.protocols import Change, Event
from quiesce.contracts.messages import Image, Text, ToolCall, ToolResult

Json = dict[str, Any]

# A client keeps its reasoning messages through a snapshot that has none. This one makes it let go of them.
_NO_REASONING = {"id": "no-reasoning", "role": "reasoning", "content": ""}


def ag_ui_messages(message: UserMessage | AgentMessage) -> list[Json]:
    if isinstance(message, UserMessage):
        return [{"id": message.id, "role": "user", "content": _content(message.content)}]
    found: list[Json] = []
    for at, step in enumerate(message.steps):
        id = f"{message.id}-step{at}"
        found += [{"id": f"{id}-joined{n}", "role": "user", "content": text} for n, text in enumerate(step.joined)]
        if step.thinking:
            found.append({"id": f"{id}-reasoning", "role": "reasoning", "content": step.thinking})
        calls = [_call(call_id(message, at, n), use.call) for n, use in enumerate(step.tools)]
        said: Json = {"name": step.agent, "content": step.text} if step.text else {}
        said |= {"toolCalls": calls} if calls else {}
        found += [{"id": id, "role": "assistant", **said}] if said else []
        for n, use in enumerate(step.tools):
            if use.result:
                found.append(_result(f"{id}-result{n}", call_id(message, at, n), use.result))
    return found


def call_id(message: AgentMessage, step: int, place: int) -> str:
    """A client finds a call by its id alone, in the whole thread, and some models give every call the same."""
    return f"{message.id}-step{step}-call{place}"


def uses_by_id(message: AgentMessage) -> dict[str, ToolUse]:
    return {call_id(message, at, n): use for at, step in enumerate(message.steps) for n, use in enumerate(step.tools)}


def call_events(id: str, parent: str, call: ToolCall) -> list[Event]:
    return [
        {"type": "TOOL_CALL_START", "toolCallId": id, "toolCallName": call.name, "parentMessageId": parent},
        {"type": "TOOL_CALL_ARGS", "toolCallId": id, "delta": msgspec.json.encode(call.arguments).decode()},
        {"type": "TOOL_CALL_END", "toolCallId": id},
    ]


def run_error(text: str) -> Event:
    return {"type": "RUN_ERROR", "message": text}


def _content(blocks: list[Text | Image]) -> str | list[Json]:
    return blocks[0].text if len(blocks) == 1 and isinstance(blocks[0], Text) else [*map(_part, blocks)]


def _part(block: Text | Image) -> Json:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text}
    source = {"type": "url" if block.url else "data", "value": block.url or block.data, "mimeType": block.media_type}
    named = {"metadata": {"filename": block.name}} if block.name else {}
    return {"type": "document" if block.is_document else "image", "source": source, **named}


def _call(id: str, call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": msgspec.json.encode(call.arguments).decode()}
    return {"id": id, "type": "function", "function": function}


def _result(id: str, call: str, result: ToolResult) -> Json:
    content = _content(result.parts)
    failure = {"error": content} if result.is_error and isinstance(content, str) else {}
    return {"id": id, "role": "tool", "toolCallId": call, "content": content, **failure}


class Thread:
    """Turns changes into events, and knows enough of what the client holds to say when it needs a snapshot."""

    def __init__(self, held: list[Json]) -> None:
        self._roles = {str(message.get("id")): message.get("role") for message in held}  # in the client's order
        self._exact = False  # a client with the right ids has the right messages
        self._held: list[Json] | None = held
        self._open: dict[str, str] = {}  # the id of each kind of message that is streaming

    def agree_on(self, messages: list[Json], *, retracting: bool = False) -> list[Event]:
        """A snapshot adds what is new at the end. So where the order differs, the client first drops the rest."""
        events = self.close()
        ids = [message["id"] for message in messages]
        held = self._held
        self._held = None
        order = [id for id in self._roles if id != _NO_REASONING["id"]]
        if not retracting and order == ids and (self._exact or held == messages):
            self._exact = True
            return events
        wanted = set(ids)
        kept = [id for id in order if id in wanted]
        if kept != ids[: len(kept)]:
            events.append(self._snapshot(messages[: next(at for at, id in enumerate(kept) if id != ids[at])]))
        self._exact = True
        return [*events, self._snapshot(messages)]

    def of(self, message: AgentMessage, change: Change) -> list[Event]:
        id = f"{message.id}-step{change.step}"
        use = change.value
        if change.kind == "text":
            opening = self._start("TEXT", id, "assistant", name=message.steps[change.step].agent)
            return [*opening, {"type": "TEXT_MESSAGE_CONTENT", "messageId": id, "delta": change.value}]
        if change.kind == "thinking":
            opening = self._start("REASONING", id := f"{id}-reasoning", "reasoning")
            return [*opening, {"type": "REASONING_MESSAGE_CONTENT", "messageId": id, "delta": change.value}]
        events = self.close()
        if change.kind == "joined":
            events += self._start("TEXT", id := f"{id}-joined{change.place}", "user")
            events += [{"type": "TEXT_MESSAGE_CONTENT", "messageId": id, "delta": change.value}, *self.close()]
        elif change.kind == "call":
            self._roles[id] = "assistant"
            events += call_events(call_id(message, change.step, change.place), id, use.call)
        elif change.kind == "result":
            id = f"{id}-result{change.place}"
            result = _result(id, call_id(message, change.step, change.place), use.result)
            self._roles[id] = "tool"
            self._exact &= "error" not in result  # which only a snapshot can carry
            shown = {key: result[key] for key in ("toolCallId", "content", "role")}
            events.append({"type": "TOOL_CALL_RESULT", "messageId": id, **shown})
        return events

    def close(self) -> list[Event]:
        events: list[Event] = []
        for kind, id in self._open.items():
            events.append({"type": f"{kind}_MESSAGE_END", "messageId": id})
            events += [{"type": "REASONING_END", "messageId": id}] if kind == "REASONING" else []
        self._open = {}
        return events

    def _start(self, kind: str, id: str, role: str, **more: str) -> list[Event]:
        if self._open.get(kind) == id:
            return []
        events = self.close()
        self._open[kind] = id
        self._roles[id] = role
        events += [{"type": "REASONING_START", "messageId": id}] if kind == "REASONING" else []
        return [*events, {"type": f"{kind}_MESSAGE_START", "messageId": id, "role": role, **more}]

    def _snapshot(self, messages: list[Json]) -> Event:
        if "reasoning" in self._roles.values() and all(message["role"] != "reasoning" for message in messages):
            messages = [*messages, _NO_REASONING]
        self._roles = {message["id"]: message["role"] for message in messages}
        return {"type": "MESSAGES_SNAPSHOT", "messages": messages}
