"""A model call that sees no conversation and adds nothing to one."""

from typing import Any

from quiesce import InvalidInput, Permanent, Turn, tool
from quiesce.contracts.context import MODEL
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Reply, Request
from quiesce.contracts.names import SINGLE_TURN, model_call
from quiesce.contracts.tools import Lenience, Schemas

from ._output import Output


@tool(name=SINGLE_TURN, effect="none", meta={"local": True, "pinned": True})
async def single_turn(
    turn: Turn,
    schemas: Schemas,
    lenience: Lenience | None,
    prompt: str,
    instructions: str = "",
    schema: dict[str, Any] | None = None,
    model: str | None = None,
) -> Any:
    """For compose programs: summarise or classify a text. Returns text, or data that fits a JSON `schema`."""
    if not prompt.strip():
        raise InvalidInput("the prompt is empty")
    name = model_call(model or turn.context.get(MODEL, "default"))
    output = Output(schema, schemas, lenience)
    messages = [Message("user", [Text(prompt)])]
    while True:
        request = Request(messages, instructions, output_schema=output.schema, isolated=True)
        reply = await turn.call(name, {"request": request}, key="ask", type=Reply)
        if reply.stop in ("max_tokens", "refusal"):
            raise Permanent(f"the model gave no whole answer: it stopped with {reply.stop}")
        correction = output.check(reply)
        if not correction:
            return reply.message.text if schema is None else output.value
        messages = [*messages, *([reply.message] if reply.message.content else []), correction]
