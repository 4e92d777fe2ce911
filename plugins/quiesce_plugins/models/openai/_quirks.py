"""What only a server's refusal can tell of it, since a proxy may stand for any provider."""

import re

import msgspec

from quiesce.contracts.messages import Message, Opaque
from quiesce.contracts.model import Request

from ._wire import Json

_REASONING_MISSING = re.compile(
    r"reasoning_content\W.*(is missing|must be passed back)|missing \Wreasoning_content", re.I
)
_REASONING_REFUSED = re.compile(r"status (400|404|422): .*(reasoning|encrypted|signature|Item with id)", re.I)


class Quirks:
    def __init__(self) -> None:
        self._renames_max_tokens = False
        self._requires_reasoning = False

    def learn(self, request: Request, complaint: str) -> Request:
        """Returns the request to try next."""
        self._renames_max_tokens |= "max_completion_tokens" in complaint
        if _REASONING_MISSING.search(complaint):
            self._requires_reasoning = True
        elif _REASONING_REFUSED.search(complaint):
            plain = [Message(m.role, [b for b in m.content if not isinstance(b, Opaque)]) for m in request.messages]
            return msgspec.structs.replace(request, messages=plain)
        return request

    def applied_to(self, body: Json) -> Json:
        if self._renames_max_tokens and "max_tokens" in body:
            body["max_completion_tokens"] = body.pop("max_tokens")
        if self._requires_reasoning and "messages" in body:  # even of another model's calls, after a failover
            blank = {"reasoning_content": " "}
            body["messages"] = [blank | each if each["role"] == "assistant" else each for each in body["messages"]]
        return body
