"""What people see of a turn: the same live output and the same log as our own agents give."""

from quiesce import Turn
from quiesce.contracts import outputs
from quiesce.contracts.messages import MESSAGE, UNFINISHED, Aside, Message, Text, Thinking, ToolCall, ToolResult


class Transcript:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._calls: list[ToolCall] = []  # of the last reply, until their results are logged
        self._results: list[ToolResult | None] = []
        self._successor: str | None = None
        self.last_words: str | None = None  # the last reply's, if it made no call
        self.since_prompt = 1  # the messages that stand, from the prompt's last one on

    def say(self, message: Message) -> None:
        if message.content:
            self._turn.log(MESSAGE, message)

    def _add(self, message: Message) -> None:
        self.say(message)
        self.since_prompt += bool(message.content)

    def reply(self, message: Message, *, streamed: bool) -> None:
        if not streamed:
            if thinking := "".join(block.text for block in message.content if isinstance(block, Thinking)):
                self._turn.output(outputs.THINKING, thinking)
            if message.text:
                self._turn.output(outputs.TEXT, message.text)
        self._add(message)
        self._calls, self._results = message.calls, [None for _ in message.calls]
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

    def close(self) -> None:
        """Each call gets exactly one result, however the turn ends."""
        pairs = zip(self._calls, self._results, strict=True)
        self._add(Message("user", [result or ToolResult(call.id, UNFINISHED, is_error=True) for call, result in pairs]))
        self._calls, self._results = [], []
