"""Traces as keys of the ledger, one for each attempt.

Each model request repeats the conversation. So a request is stored as the names of parts, each of which the session
stores once: a message is a part that names the part before it.
"""

import hashlib
import uuid
from collections import OrderedDict
from itertools import takewhile
from typing import Any

import msgspec

from quiesce import InvalidInput, Kernel, Trace
from quiesce.contracts.keys import recordings
from quiesce.contracts.names import MODEL_KIND, TOKENS_KIND

FORMAT = 1
HOW_TO_RECORD = "Set `record = true` under [plugin.inspector] in the workers' config to record the turns that follow."
_CACHED_SESSIONS = 256


class _Recording(msgspec.Struct):
    format: int
    trace: msgspec.Raw
    requests: dict[str, tuple[str, str]] = {}  # by call: its last message, and the rest of the request
    parts: dict[str, Any] = {}


class Recorder:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._known: OrderedDict[str, tuple[str, set[str]]] = OrderedDict()  # the oldest key, and the parts

    async def store(self, trace: Trace) -> None:
        collection = recordings(trace.session, trace.scope)
        oldest, known = self._known.pop(collection, ("", set()))
        if not oldest or await self._kernel.get(oldest, type=msgspec.Raw) is None:  # expired or deleted since
            stored = await _read(self._kernel, collection)
            oldest, known = min(stored, default=""), {name for each in stored.values() for name in each.parts}
        parts: dict[str, Any] = {}

        def part(value: Any) -> str:
            name = hashlib.blake2b(msgspec.json.encode(value), digest_size=12).hexdigest()
            if name not in known:
                parts[name] = value
            return name

        calls, requests = [], {}
        for call in trace.calls:
            request = msgspec.json.decode(call.args).get("request") if call.kind in (MODEL_KIND, TOKENS_KIND) else None
            if isinstance(request, dict) and isinstance(request.get("messages"), list):
                newest = ""
                for message in request.pop("messages"):
                    newest = part([newest, message])
                requests[call.id] = newest, part(request)
                call = msgspec.structs.replace(call, args=msgspec.Raw(b"{}"))
            calls.append(call)
        lean = msgspec.Raw(msgspec.json.encode(msgspec.structs.replace(trace, calls=calls)))
        key = f"{collection}/{trace.number:08}-{uuid.uuid4().hex[:12]}"
        await self._kernel.put(key, _Recording(FORMAT, lean, requests, parts))
        known.update(parts)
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

        stored = await _read(self._kernel, collection := recordings(session, scope), limit=1)
        if not any(map(is_old, stored)):
            return 0
        stored = await _read(self._kernel, collection)
        old = list(takewhile(is_old, stored))
        if kept := list(stored)[len(old) :]:  # the first of them takes over the parts that any of them needs
            parts = {name: value for each in stored.values() for name, value in each.parts.items()}
            heir, needed = stored[kept[0]], _parts_of([stored[key] for key in kept], parts)
            heir.parts |= {name: value for key in old for name, value in stored[key].parts.items() if name in needed}
            await self._kernel.put(kept[0], heir)
        for key in old:
            await self._kernel.delete(key)
        return len(old)


def _parts_of(recordings: list[_Recording], parts: dict[str, Any]) -> set[str]:
    needed: set[str] = set()
    for name, rest in (request for each in recordings for request in each.requests.values()):
        needed.add(rest)
        while name in parts and name not in needed:
            needed.add(name)
            name = parts[name][0]
    return needed


async def _read(kernel: Kernel, collection: str, limit: int | None = None) -> dict[str, _Recording]:
    found: dict[str, _Recording] = await kernel.scan(collection, type=_Recording, limit=limit)
    if any(each.format > FORMAT for each in found.values()):
        raise InvalidInput("this session was recorded in a newer format: upgrade quiesce")
    return found


async def read_traces(kernel: Kernel, session: str, scope: str | None, turn: str, number: int) -> list[Trace]:
    """The attempts of one turn, oldest first, with their requests whole."""
    found = (await _read(kernel, recordings(session, scope))).values()
    parts, traces = {name: value for each in found for name, value in each.parts.items()}, []
    for each in found:
        trace = msgspec.json.decode(each.trace, type=Trace)
        if (trace.turn, trace.number) != (turn, number):
            continue
        for call in trace.calls:
            if call.id in each.requests:
                (name, rest), messages = each.requests[call.id], []
                while name in parts:
                    name, message = parts[name]
                    messages.append(message)
                request = {**parts.get(rest, {}), "messages": messages[::-1]}
                call.args = msgspec.Raw(msgspec.json.encode({"request": request}))
        traces.append(trace)
    return sorted(traces, key=lambda trace: trace.start)
