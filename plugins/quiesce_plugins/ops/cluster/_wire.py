"""What providers and callers send each other. docs/reference/wire-format.md describes it for other languages."""

import hashlib
from typing import Annotated, Any, Literal

import msgspec

from quiesce.contracts.network import EXPIRY

FORMAT = 1
HEARTBEAT = EXPIRY / 3

Token = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]{1,128}\Z")]


class Offer(msgspec.Struct, frozen=True, omit_defaults=True):
    """One tool of a provider."""

    name: str
    description: str = ""
    effect: Literal["none", "idempotent", "once"] = "once"
    kind: str = "tool"
    input_schema: dict[str, Any] = msgspec.field(default_factory=lambda: {"type": "object", "properties": {}})
    output_schema: dict[str, Any] = {}
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
    retries: Annotated[int, msgspec.Meta(ge=0)] | None = None
    meta: dict[str, Any] = {}
    since: float = 0.0

    def contract(self) -> str:
        """Providers share load only if this is the same."""
        terms = self.kind, self.effect, self.input_schema, self.output_schema
        return hashlib.blake2b(msgspec.json.encode(terms, order="sorted"), digest_size=10).hexdigest()


class Advertisement(msgspec.Struct):
    format: int
    provider: Token
    tools: list[msgspec.Raw]  # each is read alone, so that one bad offer does not hide the rest
    worker: str = ""


class Context(msgspec.Struct):
    """What a remote tool can see of its caller's turn."""

    id: str
    session: str
    scope: str | None
    number: int
    handler: str
    context: dict[str, Any]
    options: dict[str, Any]
    event: msgspec.Raw


# To a provider


class Call(msgspec.Struct, tag="call"):
    id: Token
    tool: str
    contract: str
    args: dict[str, Any]
    idempotency_key: str
    timeout: float | None
    turn: Context
    hooked: list[str] = []


class Cancel(msgspec.Struct, tag="cancel"):
    id: str


class Problem(msgspec.Struct, tag="error"):
    message: str
    code: str = "error"
    retry: bool = True


class Answer(msgspec.Struct, tag="answer"):
    id: str
    number: int
    value: Any = None
    error: Problem | None = None


# To a caller


class Alive(msgspec.Struct, tag="alive"):
    pass


class Output(msgspec.Struct, tag="output"):
    kind: str
    data: Any = None


class Usage(msgspec.Struct, tag="usage"):
    amounts: dict[str, int | float]


class Ask(msgspec.Struct, tag="ask"):
    """A read or a call, which the caller makes in its own turn."""

    number: int
    verb: Literal["get", "scan", "call"]
    name: str
    args: dict[str, Any] = {}
    key: str | None = None


class Result(msgspec.Struct, tag="result"):
    value: Any = None


class Unavailable(msgspec.Struct, tag="unavailable"):
    """The tool was not started."""


ToCaller = Alive | Output | Usage | Ask | Result | Problem | Unavailable
decode_for_caller = msgspec.json.Decoder(ToCaller).decode
decode_for_provider = msgspec.json.Decoder(Call | Cancel | Answer).decode


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json", by_alias=True) if hasattr(value, "model_dump") else value.__fspath__()


def encode(frame: Any) -> bytes:
    try:
        return msgspec.json.encode(frame, enc_hook=_plain)
    except AttributeError:
        raise TypeError("a value that has no JSON form cannot go to another process") from None


def provider_address(provider: str) -> str:
    return f"provider.{provider}"


def call_address(call: str) -> str:
    return f"call.{call}"
