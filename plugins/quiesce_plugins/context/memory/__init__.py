"""Memory across sessions. It is off until `[plugin.memory]` enables it."""

from typing import Annotated, Literal

import msgspec

from quiesce import CallError, Event, InvalidInput, Kernel, Plugin, Turn, handler, lifespan, provide, settings, tool
from quiesce.contracts.context import AGENT
from quiesce.contracts.names import model_call
from quiesce.contracts.search import Search, Source
from quiesce.contracts.tools import Catalogue

from ._consolidation import CONSOLIDATE, consolidate
from ._memories import Memories, Memory, Origin, id_of

_META = {"local": True, "pinned": True}


@settings
class Settings(msgspec.Struct):
    enabled: bool = False
    per: Literal["agent", "scope"] = "agent"
    model: str | None = None  # that consolidates


class _Whose(msgspec.Struct):
    agent: str = "default"


@provide
def memories(kernel: Kernel, own: Settings, catalogue: Catalogue) -> Source:
    return Memories(kernel, catalogue, enabled=own.enabled, shared=own.per == "scope")


@lifespan
def mount_tools(plugin: Plugin, kernel: Kernel, own: Settings, catalogue: Catalogue) -> None:
    held = Memories(kernel, catalogue, enabled=own.enabled, shared=own.per == "scope")

    @tool(effect="none", meta=_META)
    async def remember(turn: Turn, text: Annotated[str, msgspec.Meta(max_length=2000)], replaces: str = "") -> str:
        """Keep one fact for later sessions, as a sentence that stands alone. It `replaces` an outdated one, by id."""
        text = text.strip()
        if not text:
            raise InvalidInput("there is nothing to remember: the text is empty")
        if replaces:
            await forget(turn, replaces)
        origin = Origin(turn.session, turn.number, turn.context.get(AGENT), turn.now())
        turn.state.put(held.key(turn, id_of(text)), Memory(text, [origin]))
        return f"remembered as {id_of(text)}"

    @tool(effect="none", meta=_META)
    async def recall(turn: Turn, query: str, limit: Annotated[int, msgspec.Meta(ge=1, le=50)] = 5) -> list[str]:
        """Search what earlier turns have remembered. Each memory comes with its id and where it came from."""
        # From the mounts, since the search plugin needs this one's source and so starts after it.
        search = turn.mounts.services(Search).get("search")
        if not search:
            raise InvalidInput('recall needs the plugin "search", which is not active')
        return [f"{hit.name}: {hit.text}" for hit in await search.search(turn, query, limit, ["memory"])]

    @tool(effect="none", meta=_META)
    async def forget(turn: Turn, id: str) -> str:
        """Remove a memory, by its id."""
        if await turn.state.get(key := held.key(turn, id)) is None:
            raise CallError(f'there is no memory "{id}": find its id with recall', code="not_found", retry=False)
        turn.state.delete(key)
        return f"forgot {id}"

    @handler(name=CONSOLIDATE)
    async def consolidate_memories(turn: Turn, event: Event) -> dict[str, int]:
        named = event.subject == "message" and event.data is not None
        turn = turn.with_context(**{AGENT: event.data_as(_Whose).agent if named else "default"})
        return await consolidate(
            turn, held, own.model or ("cheap" if model_call("cheap") in turn.mounts.tools else "default")
        )

    for function in (remember, recall, forget, consolidate_memories) if own.enabled else ():
        plugin.mount(function)
