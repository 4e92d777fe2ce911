"""Messages as the AI SDK's clients hold them, and the chunks that build one."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from quiesce.chat import AgentMessage, Step, ToolUse, UserMessage
from quiesce.chat.protocols import Change, Event, url_of
from quiesce.contracts.control import Question, Verdict
from quiesce.contracts.messages import Image, Text, ToolResult

_OURS = {"providerExecuted": True}  # or the client would take the call for one of its own
_PART_OF = {"thinking": "reasoning", "text": "text"}


def ui_message(message: UserMessage | AgentMessage) -> dict[str, Any]:
    if isinstance(message, UserMessage):
        parts = [{"type": "text", "text": b.text} if isinstance(b, Text) else _attachment(b) for b in message.content]
        return {"id": message.id, "role": "user", "parts": parts}
    steps = with_distinct_ids(message).steps
    parts = [part for at, step in enumerate(steps) for part in _parts(at, step)]
    return {"id": message.id, "role": "assistant", "metadata": metadata(message), "parts": parts}


def with_distinct_ids(message: AgentMessage) -> AgentMessage:
    """A client finds a call of a message by its id, and some models use an id again in each reply."""
    ids = [use.call.id for step in message.steps for use in step.tools]
    if len(set(ids)) == len(ids):
        return message
    seen = set[str]()
    steps = []
    for at, step in enumerate(message.steps):
        uses = []
        for place, use in enumerate(step.tools):
            id = f"{use.call.id}-{at}-{place}" if use.call.id in seen else use.call.id
            seen.add(id)
            uses.append(replace(use, call=replace(use.call, id=id)))
        steps.append(replace(step, tools=tuple(uses)))
    return replace(message, steps=tuple(steps))


def client_call_chunks(message: AgentMessage) -> list[Event]:
    """A client runs a call once it is told that the call is its own. By then the turn's wait is stored."""
    calls = [use.call for step in message.steps for use in step.tools if use.in_client]
    theirs = {"type": "tool-input-available", "providerExecuted": False}
    return [{**theirs, "toolCallId": call.id, "toolName": call.name, "input": call.arguments} for call in calls]


def metadata(message: AgentMessage) -> dict[str, Any]:
    known = {"status": message.status, "agent": message.agent, "error": message.error, "output": message.output}
    return {key: value for key, value in known.items() if value is not None}


def _parts(at: int, step: Step) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = [{"type": "step-start"}, *map(_joined, step.joined)]
    if step.thinking:
        parts.append({"type": "reasoning", "id": f"reasoning-{at}", "text": step.thinking, "state": "done"})
    if step.text:
        parts.append({"type": "text", "text": step.text, "state": "done"})
    return [*parts, *map(_tool_part, step.tools), *(file for use in step.tools for file in _files(use))]


def _tool_part(use: ToolUse) -> dict[str, Any]:
    part = {"type": f"tool-{use.call.name}", "toolCallId": use.call.id, "input": use.call.arguments, **_OURS}
    if use.in_client:
        return part | {"state": "input-available", "providerExecuted": False}
    if use.question:
        part["approval"] = {"id": use.question.id, "descriptor": _descriptor(use.question), **_response(use.verdict)}
    if not use.result:
        state = "approval-responded" if use.verdict else "approval-requested" if use.question else "input-available"
        return part | {"state": state}
    if _was_denied(use):
        return part | {"state": "output-denied"}
    if use.verdict and use.verdict.outcome != "approved":  # further down, and the call went on without it
        del part["approval"]
    return part | _outcome(use.result)


def _response(verdict: Verdict | None) -> dict[str, Any]:
    if verdict is None:
        return {}
    reason = {} if verdict.answer is None else {"reason": str(verdict.answer)}
    return {"approved": verdict.outcome == "approved", **reason}


def _outcome(result: ToolResult) -> dict[str, Any]:
    text = "\n".join(block.text for block in result.parts if isinstance(block, Text))
    if result.is_error:
        return {"state": "output-error", "errorText": text}
    with suppress(ValueError, RecursionError):
        if text.startswith(("{", "[")):
            return {"state": "output-available", "output": msgspec.json.decode(text)}
    return {"state": "output-available", "output": text}


def _was_denied(use: ToolUse) -> bool:
    return bool(use.verdict and use.verdict.outcome != "approved" and use.result and use.result.is_error)


def _descriptor(question: Question) -> dict[str, Any]:
    return {"kind": question.kind, "tool": question.tool, "args": question.args}


def _joined(text: str) -> dict[str, Any]:
    return {"type": "data-joined", "data": {"text": text}}


def _file(file: Image) -> dict[str, Any]:
    return {"type": "file", "mediaType": file.media_type, "url": url_of(file)}


def _attachment(file: Image) -> dict[str, Any]:
    return _file(file) | ({"filename": file.name} if file.name else {})


def _files(use: ToolUse) -> list[dict[str, Any]]:
    return [_file(block) for block in (use.result.parts if use.result else ()) if isinstance(block, Image)]


class Chunks:
    """Turns changes into chunks, and opens and closes the parts and steps around them."""

    def __init__(self) -> None:
        self._open: dict[str, str] = {}  # the id of each kind of part that is streaming
        self._in_step = False

    def of(self, change: Change) -> list[Event]:
        if change.kind in _PART_OF:
            kind = _PART_OF[change.kind]
            opening = []
            if kind not in self._open:
                self._open[kind] = f"{kind}-{change.step}"
                opening = [{"type": f"{kind}-start", "id": self._open[kind]}]
            return [*opening, {"type": f"{kind}-delta", "id": self._open[kind], "delta": change.value}]
        if change.kind == "step":
            closing = self.close()
            self._in_step = True
            return [*closing, {"type": "start-step"}]
        if change.kind == "joined":
            return [_joined(change.value)]
        return [*self._close_parts(), *_tool_chunks(change.kind, change.value)]

    def close(self) -> list[Event]:
        was_in_step = self._in_step
        self._in_step = False
        return [*self._close_parts(), *([{"type": "finish-step"}] if was_in_step else [])]

    def _close_parts(self) -> list[Event]:
        parts = self._open
        self._open = {}
        return [{"type": f"{kind}-end", "id": id} for kind, id in parts.items()]


def _tool_chunks(kind: str, use: ToolUse) -> list[Event]:
    call = {"toolCallId": use.call.id}
    if kind == "call":
        named = {**call, "toolName": use.call.name, **_OURS}
        whole = {"type": "tool-input-available", **named, "input": use.call.arguments}
        # A client draws a denial only on a call that it has seen ask.
        return [{"type": "tool-input-start", **named}, whole, *(_request(use) if _was_denied(use) else [])]
    if not use.result or kind == "question":
        return _request(use)
    if _was_denied(use):
        return [{"type": "tool-output-denied", **call}]
    outcome = _outcome(use.result)
    return [{"type": f"tool-{outcome.pop('state')}", **call, **outcome, **_OURS}, *_files(use)]


def _request(use: ToolUse) -> list[Event]:
    assert use.question
    about = {"toolCallId": use.call.id, "approvalDescriptor": _descriptor(use.question)}
    return [{"type": "tool-approval-request", "approvalId": use.question.id, **about}]
