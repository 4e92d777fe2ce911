"""A conversation, in no provider's format. Messages are stored in session logs, so fields are only ever added."""

from typing import Any, Literal

import msgspec

__all__ = ["MESSAGE", "Aside", "Block", "Image", "Message", "Opaque", "Text", "Thinking", "ToolCall", "ToolResult"]

MESSAGE = "message"  # the kind of log entry that holds a Message
# The result of a call that had none when its turn stopped. In the log of a turn that waits, the call is still open.
UNFINISHED = "cancelled: the turn ended before this call did, so its outcome is unknown"


class Text(msgspec.Struct, frozen=True, tag="text"):
    text: str


class Image(msgspec.Struct, frozen=True, omit_defaults=True, tag="image"):
    """An image or a document, such as a PDF: base64 `data` or a `url`. Its `media_type` says which it is."""

    media_type: str = ""
    data: str = ""
    url: str = ""
    name: str = ""  # a document's file name

    @property
    def is_document(self) -> bool:
        return bool(self.media_type) and not self.media_type.lower().startswith("image/")


class Thinking(msgspec.Struct, frozen=True, omit_defaults=True, tag="thinking"):
    """A model's reasoning. It goes back, unchanged, only to the provider that signed it."""

    text: str
    signature: str = ""
    provider: str = ""


class Opaque(msgspec.Struct, frozen=True, tag="opaque"):
    """A block that only its provider understands, kept whole."""

    provider: str
    block: dict[str, Any]


class ToolCall(msgspec.Struct, frozen=True, omit_defaults=True, gc=False, tag="tool_call"):
    """`error` says why the arguments could not be read; such a call is answered and never run."""

    id: str
    name: str
    arguments: dict[str, Any] = {}
    error: str | None = None


class ToolResult(msgspec.Struct, frozen=True, omit_defaults=True, tag="tool_result"):
    call_id: str
    content: str | list[Text | Image]
    is_error: bool = False

    @property
    def parts(self) -> list[Text | Image]:
        return [Text(self.content)] if isinstance(self.content, str) else self.content


Block = Text | Image | Thinking | Opaque | ToolCall | ToolResult


class Message(msgspec.Struct, frozen=True, gc=False):
    """The results of an assistant message's calls are all in the user message that follows it.

    Histories are cached and share their messages, so never edit one in place: make another.
    """

    role: Literal["user", "assistant"]
    content: list[Block]

    @property
    def text(self) -> str:
        return "".join([block.text for block in self.content if isinstance(block, Text)])

    @property
    def calls(self) -> list[ToolCall]:
        return [block for block in self.content if isinstance(block, ToolCall)]


class Aside(Message, frozen=True):
    """A message within a turn that changes what a person is shown. Any other such message is for the model alone.

    One that has "joined" is the user's own. One that says "retract" voids the reply before it.
    """

    aside: Literal["joined", "retract"]
