"""What providers and callers send each other. docs/reference/wire-format.md describes it for other languages."""

from typing import Annotated, Any, Literal

import msgspec

from quiesce.contracts.network import EXPIRY
from quiesce.lowlevel import dump_json

FORMAT = 1
HEARTBEAT = EXPIRY / 3

Token = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]{1,128}\Z")]


class Advertisement(msgspec.Struct):
    format: int
    provider: Token
    tools: list[msgspec.Raw]  # each is read alone, so that one bad offer does not hide the rest
    worker: str = ""


# To a provider


class Call(msgspec.Struct, tag="call"):
    id: Token
    tool: str
    contract: str
    args: dict[str, Any]
    idempotency_key: str
    timeout: float | None
    turn: msgspec.Raw  # what a `FarEnd` opens with
    hooked: list[str] = []
    traceparent: str = ""  # of the span of this call


class Cancel(msgspec.Struct, tag="cancel"):
    id: str


class Problem(msgspec.Struct, tag="error"):
    message: str
    code: str = "error"
    retry: bool = True
    asides: int = 0


class Aside(msgspec.Struct, tag="aside"):
    """Between a turn's near and far ends, in either direction. They are counted, so that a lost one is missed."""

    id: str
    number: int
    message: msgspec.Raw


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
    """A read or a call, which the caller makes in its own turn for a provider that has no `FarEnd`."""

    number: int
    verb: Literal["get", "scan", "call"]
    name: str
    args: dict[str, Any] = {}
    key: str | None = None


class Result(msgspec.Struct, tag="result"):
    value: Any = None
    asides: int = 0  # that came before it


class Unavailable(msgspec.Struct, tag="unavailable"):
    """The tool was not started."""


ToCaller = Alive | Output | Usage | Ask | Aside | Result | Problem | Unavailable
decode_for_caller = msgspec.json.Decoder(ToCaller).decode
encode = dump_json
decode_for_provider = msgspec.json.Decoder(Call | Cancel | Aside).decode


def provider_address(provider: str) -> str:
    return f"provider.{provider}"


def call_address(call: str) -> str:
    return f"call.{call}"
