"""Requests that a tool answers: those that led agents to it, and those that a model wrote for it.

A search leaves a note, which commits with its turn. The next search of that scope reads what the turn went on to call.
So learning needs no hook, costs a turn that does not search nothing, and outlasts a crash.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import Any

import msgspec

from quiesce import Kernel, Turn, TurnRecord
from quiesce.contracts.keys import Cleanup, scope_prefix, segment
from quiesce.contracts.names import CONTEXTUAL_SEARCH
from quiesce.contracts.search import Entry, Hit, Shelf
from quiesce.contracts.tools import Catalogue, View, Viewer
from quiesce.shared.mirror import Mirror

_FORMAT = 1
_NOTES = "search/notes"
_USED = "search/used"
WRITTEN = "search/written"
_A_TOOL = 10  # examples, in each scope
_LONGEST = 300
_SCOPES = 64
_SESSIONS = 1024


class Example(msgspec.Struct, array_like=True):
    text: str
    session: str | None = None


class Examples(msgspec.Struct):
    tool: str
    examples: list[Example]
    digest: str = ""  # of what the model was told of the tool, if it wrote them
    format: int = _FORMAT


class _Note(msgspec.Struct):
    session: str
    turn: str
    number: int
    query: str
    tools: list[str]  # among the hits, the best first
    for_a_tool: bool  # and not for a skill or a document
    format: int = _FORMAT


def changed(collection: str) -> str:
    return f"{collection}-changed"


class _Followed:
    """One collection of examples, as a shelf."""

    def __init__(self, kernel: Kernel, name: str, scope: str | None) -> None:
        self.collection = scope_prefix(scope) + name
        self.shelf = Shelf(name, [], scope)
        self.learning = False
        self._mirror = Mirror(kernel, self.collection, changed(self.collection))

    async def refresh(self) -> Shelf:
        await self._mirror.refresh(self._adopt)
        return self.shelf

    def _adopt(self, stored: dict[str, Any]) -> None:
        tools = _readable(stored, Examples).values()
        entries = [Entry(each.tool, example.text) for each in tools for example in each.examples]
        self.shelf = Shelf(self.shelf.name, entries, self.shelf.scope)


def _readable(stored: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {key: msgspec.convert(value, kind) for key, value in stored.items() if value.get("format") == _FORMAT}


class Teacher:
    def __init__(self, kernel: Kernel, catalogue: Catalogue, *, learns: bool) -> None:
        self._kernel = kernel
        self._catalogue = catalogue
        self._learns = learns
        self._written = _Followed(kernel, WRITTEN, None)
        self._shared = _Followed(kernel, _USED, None)
        self._recent = lru_cache(_SCOPES)(partial(_Followed, kernel, _USED))
        self._read: OrderedDict[str, TurnRecord] = OrderedDict()  # the last turn of a session that was learnt from

    def note(self, turn: Turn, query: str, hits: Sequence[Hit]) -> None:
        if self._learns:
            tools = [hit.name for hit in hits if hit.kind == "tool"]
            text = " ".join(query.split())[:_LONGEST]
            note = _Note(turn.session, turn.id, turn.number, text, tools, not hits or hits[0].kind == "tool")
            turn.state.put(f"{scope_prefix(turn.scope)}{_NOTES}/{turn.idempotency_key}", note)

    async def shelves(self, viewer: Viewer) -> list[Shelf]:
        """What turns without a scope have taught serves everyone. What a scope's have serves that scope alone."""
        if not self._learns:
            return [await self._written.refresh()]
        own = self._shared if viewer.scope is None else self._recent(viewer.scope)
        if not own.learning:
            own.learning = True
            try:
                await self._learn(viewer, own.collection)
            finally:
                own.learning = False
        return [await each.refresh() for each in dict.fromkeys([self._written, self._shared, own])]

    async def _learn(self, viewer: Viewer, collection: str) -> None:
        notes: dict[str, _Note] = _readable(await self._kernel.scan(scope_prefix(viewer.scope) + _NOTES), _Note)
        if not notes:
            return
        offers = self._catalogue.offers(View(viewer.mounts, viewer.scope))
        findable = {offer.tool.name: name for name, offer in offers.items() if not offer.tool.meta.get("pinned")}
        turns = await self._turns(notes.values())
        learnt = False
        for note in sorted(notes.values(), key=lambda note: note.number):
            if note.turn in turns and (tool := _answer(note, turns[note.turn], findable)):
                learnt |= await self._keep(f"{collection}/{segment(tool)}", tool, note)
        if learnt:
            await self._kernel.put(changed(collection), next(iter(notes)) + str(self._kernel.clock()))
        for key in notes:
            await self._kernel.delete(key)

    async def _turns(self, notes: Collection[_Note]) -> dict[str, TurnRecord]:
        """A long session is read from where it was last."""
        found: dict[str, TurnRecord] = {}
        for session in {note.session for note in notes}:
            own = [note for note in notes if note.session == session]
            last = self._read.pop(session, None)
            after = last.position if last and all(note.number > last.number for note in own) else 0
            turns = await self._kernel.history(session, after=after)
            found |= {turn.id: turn for turn in turns if turn.status == "committed"}
            noted = [found[note.turn] for note in own if note.turn in found]
            if noted:
                self._read[session] = msgspec.structs.replace(max(noted, key=lambda turn: turn.number), log=[])
        while len(self._read) > _SESSIONS:
            self._read.popitem(last=False)
        return found

    async def _keep(self, key: str, tool: str, note: _Note) -> bool:
        kept = await self._kernel.get(key, Examples(tool, []), type=Examples)
        is_known = any(each.text.casefold() == note.query.casefold() for each in kept.examples)
        if is_known or (len(kept.examples) >= _A_TOOL and note.tools[:1] == [tool]):  # there is nothing to gain
            return False
        await self._kernel.put(key, Examples(tool, [*kept.examples, Example(note.query, note.session)][-_A_TOOL:]))
        return True


def _answer(note: _Note, turn: TurnRecord, findable: dict[str, str]) -> str | None:
    """The best hit that the turn went on to use. If it used no hit, the one tool that it did use: the search missed."""
    names = [tally.name for tally in turn.calls]  # in the order of their first calls
    later = turn.calls[names.index(CONTEXTUAL_SEARCH) :] if CONTEXTUAL_SEARCH in names else []
    # A call that fails has no result, and one that a found tool makes is that tool's own affair.
    used = {
        findable[each.name]
        for each in later
        if each.name in findable and each.result_bytes and each.caller not in findable
    }
    hits = [tool for tool in note.tools if tool in used]
    if hits:
        return hits[0]
    return used.pop() if len(used) == 1 and note.for_a_tool else None


async def forget_session(kernel: Kernel, session: str, scope: str | None, cleanup: Cleanup) -> None:
    prefix = scope_prefix(scope)
    notes = _readable(await kernel.scan(prefix + _NOTES), _Note)
    await cleanup.delete(*(key for key, note in notes.items() if note.session == session))
    for key, kept in _readable(await kernel.scan(prefix + _USED), Examples).items():
        others = [each for each in kept.examples if each.session != session]
        if others != kept.examples:
            await (cleanup.put(key, Examples(kept.tool, others)) if others else cleanup.delete(key))
            await cleanup.put(changed(prefix + _USED), f"{key}{kernel.clock()}")
