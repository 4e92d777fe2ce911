"""How results that were read ahead reach a model: as more parts of the last result that it asked for.

So the conversation gains no message and no call that the model did not write. It stays valid for providers that sign
their thinking or their calls, and what the tools returned is never put in the user's mouth.
"""

import re
from collections.abc import Sequence

import msgspec

from quiesce.contracts.messages import Block, Image, Message, Text, ToolResult
from quiesce.contracts.prefetch import Read

__all__ = ["split_reads", "was_read_ahead", "with_reads"]

_OPENING = "\n\n[Also run just now: "
_PART = re.compile(re.escape(_OPENING) + r"([\w-]+)\((\{.*\})\)\]\n")


def with_reads(results: Message, reads: Sequence[Read]) -> Message:
    places = [at for at, block in enumerate(results.content) if isinstance(block, ToolResult)]
    if not places:
        return results
    content = [*results.content]
    last = content[places[-1]]
    assert isinstance(last, ToolResult)
    own = [part for part in last.parts if part != Text("")]  # providers refuse an empty part
    content[places[-1]] = ToolResult(last.call_id, [*own, *map(_as_part, reads)], last.is_error)
    return Message(results.role, content)


def _as_part(read: Read) -> Text:
    return Text(f"{_OPENING}{read.name}({msgspec.json.encode(read.arguments).decode()})]\n{read.text}")


def split_reads(result: ToolResult) -> tuple[list[Text | Image], list[Read]]:
    """The result's own parts, and the reads that were added to it."""
    if isinstance(result.content, str):
        return result.parts, []
    own = []
    reads = []
    for part in result.content:
        read = _as_read(part.text) if isinstance(part, Text) else None
        if read:
            reads.append(read)
        else:
            own.append(part)
    return own, reads


def was_read_ahead(part: Block) -> bool:
    return isinstance(part, Text) and _as_read(part.text) is not None


def _as_read(text: str) -> Read | None:
    found = _PART.match(text)
    if found is None:
        return None
    try:
        return Read(found[1], msgspec.json.decode(found[2]), text[found.end() :])
    except (ValueError, RecursionError):
        return None
