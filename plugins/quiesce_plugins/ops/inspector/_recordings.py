"""Traces as keys of the ledger, one for each attempt.

Each model request repeats the conversation. So a request is stored as the names of parts, each of which the session
stores once: a message is a part that names the part before it.
"""

import hashlib
import uuid
from collections import Counter, OrderedDict
from contextlib import suppress
from itertools import takewhile
from typing import Any

import msgspec

from quiesce import InvalidInput, Kernel, Trace
from quiesce.contracts.client_tools import SUGGESTIONS
from quiesce.contracts.keys import recordings
from quiesce.contracts.names import MODEL_KIND, TOKENS_KIND

FORMAT = 1
HOW_TO_RECORD = "Set `record = true` under [plugin.inspector] in the workers' config to record the turns that follow."
BYTES_A_TOKEN = 4
_ATTACHMENT = 1600  # tokens. Providers scale an image down to about this, whatever its bytes.
_CACHED_SESSIONS = 256
_BLOCKS = {"tool_call": "tool calls", "tool_result": "tool results"}


class Shape(msgspec.Struct, array_like=True):
    """What can be said of a request without reading its parts."""

    messages: int
    tokens: dict[str, int]  # estimated, by kind
    isolated: bool
    home: str = ""  # the key of the recording that holds the rest of the request


def shape_of(request: dict[str, Any], messages: list[Any]) -> Shape:
    sizes = Counter(instructions=len(str(request.get("instructions", "")).encode()))
    sizes["tools"] = sum(len(msgspec.json.encode(tool)) for tool in request.get("tools", ()))
    for message in messages:
        for block in message["content"]:
            parts = block["content"] if isinstance(block.get("content"), list) else [block]
            for part in parts:
                if part["type"] == "image":
                    sizes["attachments"] += _ATTACHMENT * BYTES_A_TOKEN
                else:
                    sizes[_BLOCKS.get(block["type"], message["role"])] += len(msgspec.json.encode(part))
    tokens = {kind: size // BYTES_A_TOKEN for kind, size in sizes.items()}
    return Shape(len(messages), tokens, bool(request.get("isolated")))


class Recording(msgspec.Struct):
    format: int
    trace: msgspec.Raw
    requests: dict[str, tuple[str, str]] = {}  # by call: its last message, and the rest of the request
    parts: dict[str, Any] = {}
    shapes: dict[str, Shape] = {}  # by call. An earlier release stored none.


def turn_key(collection: str, number: int) -> str:
    """What the keys of a turn's recordings begin with."""
    return f"{collection}/{number:08}"


class Recorder:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._known: OrderedDict[str, tuple[str, dict[str, str]]] = OrderedDict()  # the oldest key, and each part's

    async def store(self, trace: Trace) -> None:
        if trace.session.startswith(SUGGESTIONS):  # its request copies a conversation, which may be deleted
            return
        collection = recordings(trace.session, trace.scope)
        oldest, known = self._known.pop(collection, ("", {}))
        if not oldest or await self._kernel.get(oldest, type=msgspec.Raw) is None:  # expired or deleted since
            stored = await read_recordings(self._kernel, collection)
            oldest = min(stored, default="")
            known = {name: key for key, each in stored.items() for name in each.parts}
        parts: dict[str, Any] = {}
        key = f"{turn_key(collection, trace.number)}-{uuid.uuid4().hex[:12]}"

        def part(value: Any) -> str:
            name = hashlib.blake2b(msgspec.json.encode(value), digest_size=12).hexdigest()
            if name not in known:
                parts[name] = value
            return name

        calls = []
        requests = {}
        shapes = {}
        for call in trace.calls:
            request = msgspec.json.decode(call.args).get("request") if call.kind in (MODEL_KIND, TOKENS_KIND) else None
            if isinstance(request, dict) and isinstance(request.get("messages"), list):
                newest = ""
                messages = request.pop("messages")
                for message in messages:
                    newest = part([newest, message])
                requests[call.id] = newest, (rest := part(request))
                with suppress(LookupError, TypeError):  # a request that the model refused as malformed
                    shapes[call.id] = msgspec.structs.replace(shape_of(request, messages), home=known.get(rest, key))
                call = msgspec.structs.replace(call, args=msgspec.Raw(b"{}"))
            calls.append(call)
        lean = msgspec.Raw(msgspec.json.encode(msgspec.structs.replace(trace, calls=calls)))
        await self._kernel.put(key, Recording(FORMAT, lean, requests, parts, shapes))
        known.update(dict.fromkeys(parts, key))
        self._known[collection] = min(oldest or key, key), known
        if len(self._known) > _CACHED_SESSIONS:
            self._known.popitem(last=False)


class _Ended(msgspec.Struct):
    end: float


class RecordingsExpiry:
    kind = "recordings"

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    async def expire(self, session: str, scope: str | None, before: float) -> int:
        def is_old(key: str) -> bool:
            return msgspec.json.decode(stored[key].trace, type=_Ended).end < before

        stored = await read_recordings(self._kernel, collection := recordings(session, scope), limit=1)
        if not any(map(is_old, stored)):
            return 0
        stored = await read_recordings(self._kernel, collection)
        old = list(takewhile(is_old, stored))
        kept = list(stored)[len(old) :]
        if kept:  # the first of them takes over the parts that any of them needs
            parts = {name: value for each in stored.values() for name, value in each.parts.items()}
            heir = stored[kept[0]]
            needed = _parts_of([stored[key] for key in kept], parts)
            heir.parts |= {name: value for key in old for name, value in stored[key].parts.items() if name in needed}
            await self._kernel.put(kept[0], heir)
        for key in old:
            await self._kernel.delete(key)
        return len(old)


def _parts_of(recordings: list[Recording], parts: dict[str, Any]) -> set[str]:
    needed: set[str] = set()
    for name, rest in (request for each in recordings for request in each.requests.values()):
        needed.add(rest)
        while name in parts and name not in needed:
            needed.add(name)
            name = parts[name][0]
    return needed


async def read_recordings(kernel: Kernel, collection: str, **span: Any) -> dict[str, Recording]:
    found: dict[str, Recording] = await kernel.scan(collection, type=Recording, **span)
    if any(each.format > FORMAT for each in found.values()):
        raise InvalidInput("this session was recorded in a newer format: upgrade quiesce")
    return found
