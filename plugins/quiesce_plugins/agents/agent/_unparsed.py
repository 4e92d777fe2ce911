"""Calls that arrive as text, because the model's server did not parse them. They are never run."""

import logging

from quiesce import Permanent, Turn
from quiesce.contracts import outputs
from quiesce.contracts.messages import Aside, Message, Text
from quiesce.contracts.model import Request

from ._replies import has_tagged_call, is_bare_call

_CORRECTION = (
    "You wrote a tool call as text, so nothing was run. Make the call through the tool-calling interface. "
    "If that text was meant as your answer, put a sentence before it and the text in a code block."
)
_ADVICE = (
    "its server does not seem to parse calls. Turn on the server's parser (llama-server: --jinja; vLLM: "
    "--enable-auto-tool-choice and --tool-call-parser), or use a model whose template has tools"
)


class UnparsedCalls:
    def __init__(self, turn: Turn, model: str) -> None:
        self._turn = turn
        self._model = model
        self._corrected_at: int | None = None

    def check(self, request: Request, text: str, step: int) -> Message | None:
        """A correction, if the reply is such a call. A second one straight after it fails the turn."""
        if not request.tools:
            return None
        tools = [tool.name for tool in request.tools]
        # With typed output, bare JSON is the answer, whatever its fields are called.
        if not (has_tagged_call(text, tools) or (request.output_schema is None and is_bare_call(text, tools))):
            return None
        problem = f'the model "{self._model}" wrote a tool call as text'
        self._turn.output(outputs.RETRACT, problem)
        if self._corrected_at == step - 1:
            raise Permanent(f"{problem}, again after a correction, and it was not run: {_ADVICE}")
        logging.getLogger("quiesce").warning("%s, and is asked to call again: %s", problem, _ADVICE)
        self._corrected_at = step
        return Aside("user", [Text(_CORRECTION)], "retract")
