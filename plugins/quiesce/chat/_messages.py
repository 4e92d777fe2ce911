"""A conversation as a person sees it: what the user said, and all that the agent did in answer as one message."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from quiesce import InvalidInput, LogEntry, convert
from quiesce.contracts import outputs
from quiesce.contracts.client_tools import ClientCall
from quiesce.contracts.control import Question, Verdict
from quiesce.contracts.messages import UNFINISHED, Aside, Image, Message, Text, Thinking, ToolCall, ToolResult
from quiesce.contracts.model import Stop
from quiesce.shared.conversation import logged_message

Asked = list[tuple[Question, Verdict | None]]


class UserMessage(msgspec.Struct, frozen=True, tag_field="role", tag="user"):
    id: str
    content: list[Text | Image]

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.content if isinstance(block, Text))


class ToolUse(msgspec.Struct, frozen=True, omit_defaults=True):
    """A call, and the `question` that it waits on or last waited on. That may be about a call further down.

    It has `in_client` while it waits for the result of a tool that runs in the client.
    """

    call: ToolCall
    result: ToolResult | None = None
    question: Question | None = None
    verdict: Verdict | None = None
    in_client: ClientCall | None = None

    @property
    def open_question(self) -> Question | None:
        return None if self.verdict else self.question


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """One reply of a model. `joined` is what the user said to the running turn just before it."""

    agent: str
    joined: tuple[str, ...] = ()
    thinking: str = ""
    text: str = ""
    tools: tuple[ToolUse, ...] = ()


class AgentMessage(msgspec.Struct, frozen=True, tag_field="role", tag="assistant"):
    """A turn's answer, so far or whole. `agent` is the one in charge at its end, and `output` its typed output."""

    id: str
    status: Literal["queued", "running", "waiting", "committed", "failed", "cancelled"]
    agent: str
    steps: tuple[Step, ...] = ()
    error: str | None = None
    output: Any = None
    imported: bool = False  # it came with a history or an edit, so it is no turn's answer
    stop: Stop = "end"  # "max_tokens" if it was cut short, and "refusal" if the model refused

    @property
    def text(self) -> str:
        return "\n\n".join(step.text for step in self.steps if step.text)

    @property
    def ended(self) -> bool:
        return self.status in ("committed", "failed", "cancelled")

    @property
    def questions(self) -> list[Question]:
        """Those that a person must answer before it goes on."""
        return [use.open_question for step in self.steps for use in step.tools if use.open_question]

    @property
    def client_calls(self) -> list[ClientCall]:
        """Those that the client must give a result before it goes on."""
        return [use.in_client for step in self.steps for use in step.tools if use.in_client]

    @property
    def needs_input(self) -> bool:
        """Whether it is parked until a person or the client answers."""
        return self.status == "waiting" and bool(self.questions or self.client_calls)


class Draft:
    """Builds a message's steps from live output or from a log, so that the two agree."""

    def __init__(self, agent: str) -> None:
        self.agent = agent
        self._done: tuple[Step, ...] = ()
        self._step = Step(agent)

    @property
    def steps(self) -> tuple[Step, ...]:
        step = self._step
        return (*self._done, step) if step.text or step.thinking or step.tools or step.joined else self._done

    def add(self, kind: str, data: Any) -> None:
        """Any tool may show output, so what does not have the loop's shape is passed over."""
        match kind, data:
            case outputs.TEXT, str():
                self._begin(after=bool(self._step.tools))
                self._step = replace(self._step, text=self._step.text + data)
            case outputs.THINKING, str():
                self._begin(after=bool(self._step.tools))
                self._step = replace(self._step, thinking=self._step.thinking + data)
            case outputs.TOOL_CALL, _ if call := _read(data, ToolCall):
                self._begin(after=any(use.result for use in self._step.tools))
                self._step = replace(self._step, tools=(*self._step.tools, ToolUse(call)))
            case outputs.TOOL_RESULT, _ if result := _read(data, ToolResult):
                self._answer(result)
            case outputs.RETRACT, _ if not self._step.tools:
                self._step = Step(self.agent, self._step.joined)
            case outputs.HANDOFF, str():
                self.agent = data
                self._begin()
            case outputs.JOINED, str():
                self._begin()
                self._step = replace(self._step, joined=(*self._step.joined, data))
            case outputs.STEP, _:
                self._begin()

    def show(self, kind: str, data: Any) -> None:
        """As `add`, but text that a tool shows while it runs is no part of the conversation."""
        in_call = self._step.tools and not all(use.result for use in self._step.tools)
        if not in_call or kind in (outputs.TOOL_CALL, outputs.TOOL_RESULT):
            self.add(kind, data)

    def say(self, message: Message, *, ended: bool = True) -> None:
        if message.role == "assistant":
            self._begin()
            self.add(outputs.THINKING, "".join(block.text for block in message.content if isinstance(block, Thinking)))
            self.add(outputs.TEXT, message.text)
            self._step = replace(self._step, tools=tuple(map(ToolUse, message.calls)))
        for block in message.content:
            if isinstance(block, ToolResult) and (ended or block.content != UNFINISHED):
                self._answer(block)

    def read(self, log: Iterable[LogEntry], *, skipped: int, ended: bool) -> None:
        """The first replies are `skipped` if they came with the prompt."""
        for entry in log:
            message = logged_message(entry)
            if entry.kind == outputs.HANDOFF:
                self.add(entry.kind, entry.data)
            elif isinstance(message, Aside):
                self.add(outputs.JOINED if message.aside == "joined" else outputs.RETRACT, message.text)
            elif message and message.role == "assistant" and skipped:
                skipped -= 1
            elif message:
                self.say(message, ended=ended)

    def _begin(self, *, after: bool = True) -> None:
        step = self._step
        if after and (step.text or step.thinking or step.tools):
            self._done, self._step = (*self._done, step), Step(self.agent)
        elif after:
            self._step = Step(self.agent, step.joined)

    def _answer(self, result: ToolResult) -> None:
        tools = [*self._step.tools]
        for at, use in enumerate(tools):
            if use.call.id == result.call_id and not use.result:
                tools[at] = ToolUse(use.call, result)
                self._step = replace(self._step, tools=tuple(tools))
                return


def _read(data: Any, kind: type) -> Any:
    try:
        return convert(data, kind)
    except InvalidInput:
        return None


def with_questions(message: AgentMessage, asked: Asked) -> AgentMessage:
    """Put each question beside the call that led to it. An open one that no call led to gets a step of its own."""
    by_call: dict[str, Asked] = {}
    loose = []
    for question, verdict in asked:
        if question.kind == "unknown" or (message.ended and not verdict):  # for an operator; never to be answered
            continue
        if question.call and question.call[0] == message.id:
            by_call.setdefault(question.call[1], []).append((question, verdict))
        elif not question.call and question.turn == message.id and not verdict:
            loose.append(ToolUse(ToolCall(question.id, question.tool, question.args), question=question))
    if not by_call and not loose:
        return message

    def marked(use: ToolUse) -> ToolUse:
        own = [pair for pair in by_call.pop(use.call.id, ()) if pair[1] or not use.result]
        still_open = [pair for pair in own if not pair[1]]
        shown = still_open[0] if still_open else max(own, key=lambda pair: pair[0].expires, default=(None, None))
        return ToolUse(use.call, use.result, *shown)

    # From the end, since some servers give the calls of every reply the same ids.
    steps = [replace(step, tools=tuple(map(marked, step.tools))) for step in reversed(message.steps)][::-1]
    return replace(message, steps=(*steps, *([Step(message.agent, tools=tuple(loose))] if loose else ())))


def with_client_calls(message: AgentMessage, open_calls: list[ClientCall]) -> AgentMessage:
    own = [each for each in open_calls if each.turn == message.id]
    if message.ended or not own:
        return message

    def marked(use: ToolUse) -> ToolUse:
        waiting = next((each for each in own if each.call == use.call), None)
        return use if use.result else replace(use, in_client=waiting)

    steps = tuple(replace(step, tools=tuple(map(marked, step.tools))) for step in message.steps)
    return replace(message, steps=steps)


class Change(NamedTuple):
    kind: Literal["step", "joined", "thinking", "text", "call", "question", "result"]
    step: int
    value: Any  # the step, the new text, or the `ToolUse`
    place: int = 0  # of that use in its step


def growth(old: tuple[Step, ...], new: tuple[Step, ...]) -> list[Change] | None:
    """What to add to the old steps to have the new. None if something must be taken back."""
    if len(new) < len(old):
        return None
    if old and len(old) == len(new) and old[:-1] == new[:-1] and (more := _more_text(old[-1], new[-1])):
        return [Change("text", len(new) - 1, more)]  # as with nearly every token
    changes: list[Change] = []
    for at, step in enumerate(new):
        was = old[at] if at < len(old) else Step(step.agent)
        if was is step:
            continue
        said = _said_since(was, step, at)
        if said is None or (said and at < len(old) - 1):
            return None
        changes += [Change("step", at, step), *said] if at >= len(old) else said
        for place, use in enumerate(step.tools):
            before = was.tools[place] if place < len(was.tools) else ToolUse(use.call)
            if use.open_question and use.question != before.question:
                changes.append(Change("question", at, use, place))
            if use.result and use.result != before.result:
                changes.append(Change("result", at, use, place))
    return changes


def _more_text(was: Step, now: Step) -> str:
    is_rest_same = not (was.tools or now.tools) and was.thinking == now.thinking and was.joined == now.joined
    return now.text[len(was.text) :] if is_rest_same and now.text.startswith(was.text) else ""


def _said_since(was: Step, now: Step, at: int) -> list[Change] | None:
    if not (now.text.startswith(was.text) and now.thinking.startswith(was.thinking)):
        return None
    if was.joined != now.joined[: len(was.joined)] or len(was.tools) > len(now.tools):
        return None
    if any(before.call != use.call for before, use in zip(was.tools, now.tools, strict=False)):
        return None
    said = [Change("joined", at, now.joined[place], place) for place in range(len(was.joined), len(now.joined))]
    more = now.thinking[len(was.thinking) :]
    if more:
        said.append(Change("thinking", at, more))
    more = now.text[len(was.text) :]
    if more:
        said.append(Change("text", at, more))
    return said + [Change("call", at, now.tools[place], place) for place in range(len(was.tools), len(now.tools))]
