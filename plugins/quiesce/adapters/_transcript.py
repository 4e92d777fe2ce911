"""What people see of a turn: the same live output and the same log as our own agents give."""

from quiesce import Turn
from quiesce.contracts import outputs
from quiesce.contracts.messages import MESSAGE, UNFINISHED, Aside, Block, Message, Text, Thinking, ToolCall, ToolResult

_WITHHELD = "[withheld: the agent's checks did not pass this on]"


class Transcript:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._calls: list[ToolCall] = []  # of the last reply, until their results are logged
        self._results: list[ToolResult | None] = []
        self._successor: str | None = None
        self.last_words: str | None = None  # the last reply's, if it made no call
        self.since_prompt = 1  # the messages that stand, from the prompt's last one on

    def open(self, prompt: list[Message]) -> None:
        for message in prompt:
            self.say(message)

    def begin(self, call: ToolCall) -> None:
        """The framework has started one of the last reply's calls."""

    def say(self, message: Message) -> None:
        if message.content:
            self._turn.log(MESSAGE, message)

    def _add(self, message: Message) -> None:
        self.say(message)
        self.since_prompt += bool(message.content)

    def reply(self, message: Message, *, streamed: bool) -> None:
        if not streamed:
            thinking = "".join(block.text for block in message.content if isinstance(block, Thinking))
            if thinking:
                self._turn.output(outputs.THINKING, thinking)
            if message.text:
                self._turn.output(outputs.TEXT, message.text)
        self._add(message)
        self._calls = message.calls
        self._results = [None for _ in message.calls]
        self.last_words = None if self._calls else message.text
        for call in self._calls:
            self._turn.output(outputs.TOOL_CALL, call)

    def result(self, result: ToolResult) -> None:
        for at, call in enumerate(self._calls):
            if call.id == result.call_id and not self._results[at]:
                self._results[at] = result
                self._turn.output(outputs.TOOL_RESULT, result)
                return

    def hand_off(self, agent: str) -> None:
        self._successor = agent

    def retract(self, reason: str) -> None:
        if self.last_words:
            self._turn.output(outputs.RETRACT, reason)
            self.say(Aside("user", [Text(reason)], "retract"))
            self.since_prompt -= 1
        self.last_words = None

    def end_step(self, conversation: list[Message]) -> None:
        """The framework answers some calls itself, such as those with bad arguments. They show in its conversation."""
        if self.last_words is not None:
            self._turn.output(outputs.STEP, None)
            self.last_words = None
        if not all(self._results):
            answering = next((message for message in reversed(conversation) if message.role == "user"), None)
            for block in answering.content if answering else ():
                if isinstance(block, ToolResult):
                    self.result(block)
        self.close()
        if self._successor:
            self._turn.output(outputs.HANDOFF, self._successor)
            self._turn.log(outputs.HANDOFF, self._successor)
            self._successor = None

    def conclude(self, text: str) -> None:
        """The framework's answer may not be the last reply: a tool, a validator or a middleware may have given it."""
        if text != self.last_words:
            self.retract("the agent gave another answer")
            self.end_step([])
            Transcript.reply(self, Message("assistant", [Text(text)] if text else []), streamed=False)

    def close(self) -> None:
        """Each call gets exactly one result, however the turn ends."""
        pairs = zip(self._calls, self._results, strict=True)
        self._add(Message("user", [result or ToolResult(call.id, UNFINISHED, is_error=True) for call, result in pairs]))
        self._calls = []
        self._results = []


class HeldTranscript(Transcript):
    """For an agent whose guardrails may block or redact what its model and its tools say. It shows only what the
    framework has passed on: the prompt and each result as the model is sent them, a call as its tool is given it, and
    the answer. The model's other text is never shown."""

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._prompt: Message | None = None  # until the model is sent it
        self._proposed: set[str] = set()  # the ids of the last reply's calls that have not begun
        self._begun: list[ToolCall] = []
        self._ended: set[str] = set()

    def open(self, prompt: list[Message]) -> None:
        if prompt[-1].role == "user" and not any(isinstance(block, ToolResult) for block in prompt[-1].content):
            *prompt, self._prompt = prompt
        super().open(prompt)

    def reply(self, message: Message, *, streamed: bool) -> None:
        self._proposed = {call.id for call in message.calls}

    def begin(self, call: ToolCall) -> None:
        if call.id in self._proposed:
            self._proposed.remove(call.id)
            self._begun.append(call)
            self._turn.output(outputs.TOOL_CALL, call)

    def result(self, result: ToolResult) -> None:
        self._ended.add(result.call_id)

    def end_step(self, conversation: list[Message]) -> None:
        last = next((message.content for message in reversed(conversation) if message.role == "user"), [])
        if self._prompt and last:
            said: list[Block] = [block for block in last if not isinstance(block, ToolResult)]
            self.say(Message("user", said[-len(self._prompt.content) :]))  # earlier ones are of turns that failed
            self._prompt = None
        self._log_calls([block for block in last if isinstance(block, ToolResult)])
        super().end_step([])

    def close(self) -> None:
        if self._prompt:
            self.say(Message("user", [Text(_WITHHELD)]))
            self._prompt = None
        self._log_calls([])

    def _log_calls(self, passed_on: list[ToolResult]) -> None:
        by_call = {result.call_id: result for result in passed_on}
        results: list[Block] = []
        for call in self._begun:
            if call.id in by_call or call.id in self._ended:
                results.append(by_call.get(call.id) or ToolResult(call.id, _WITHHELD))
                self._turn.output(outputs.TOOL_RESULT, results[-1])
            else:
                results.append(ToolResult(call.id, UNFINISHED, is_error=True))
        self._add(Message("assistant", [*self._begun]))
        self._add(Message("user", results))
        self._begun = []
        self._ended = set()
