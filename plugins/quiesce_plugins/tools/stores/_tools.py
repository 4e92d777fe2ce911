"""The tools through which an agent uses collections. They only stage writes, so none has an effect."""

from collections.abc import Callable
from typing import Annotated, Any, cast

import msgspec

from quiesce import InvalidInput, Turn, convert, json_schema, tool
from quiesce.contracts.stores import Collection, Filter, Stores

from ._defined import Defined, Field
from ._rows import Rows


def enabled(stores: Stores, *, query: bool, define: bool) -> list[Callable[..., Any]]:
    def provided(turn: Turn) -> list[Collection[Any]]:
        # Read from the turn's generation: a plugin that provides a collection needs this one, so it starts later.
        services = (mount.service for mount in turn.mounts.all) if query else ()
        return [service for service in services if isinstance(service, Collection)]

    async def visible(turn: Turn) -> list[tuple[Collection[Any], bool]]:
        own = await Defined(turn).all() if define else []
        found = {each.name: (each, False) for each in provided(turn) if turn.scope is not None or not each.scoped}
        return [item for _, item in sorted((found | {each.name: (each, True) for each in own}).items())]

    async def open_rows(turn: Turn, name: str, *, to_write: bool = False) -> Rows[Any]:
        if define and (own := await Defined(turn).open(name)):
            return own
        for collection in provided(turn):
            if collection.name == name and to_write:
                raise InvalidInput(f'"{name}" belongs to a plugin, so these tools can only read it')
            if collection.name == name:
                return cast(Rows[Any], stores.open(turn, collection))
        known = ", ".join(collection.name for collection, _ in await visible(turn))
        raise InvalidInput(f'there is no collection "{name}". There are: {known or "none"}.')

    @tool(effect="none", meta={"pinned": True})
    async def store_list(turn: Turn) -> list[dict[str, Any]]:
        """List the durable collections, each with the JSON Schema of its rows and whether you can write to it."""
        return [
            {"name": each.name, "description": each.description, "writable": own, "schema": json_schema(each.type)}
            for each, own in await visible(turn)
        ]

    @tool(effect="none", meta={"pinned": True})
    async def store_get(turn: Turn, collection: str, key: str) -> Any:
        """Get one row of a collection by its key, or null if there is none."""
        return await (await open_rows(turn, collection)).get(key)

    @tool(effect="none", meta={"pinned": True})
    async def store_query(
        turn: Turn,
        collection: str,
        where: tuple[Filter, ...] = (),
        order_by: str | None = None,
        descending: bool = False,
        limit: Annotated[int, msgspec.Meta(ge=0, le=500)] = 50,
        offset: Annotated[int, msgspec.Meta(ge=0)] = 0,
    ) -> dict[str, Any]:
        """Find the rows of a collection that meet every filter. `total` counts all matches, whatever the limit."""
        found = await (await open_rows(turn, collection)).query(*where, order_by=order_by, descending=descending)
        page = list(found.items())[offset : offset + limit]
        return {"total": len(found), "rows": [{"key": key, "value": value} for key, value in page]}

    @tool(effect="none", meta={"pinned": True})
    async def store_define(turn: Turn, name: str, fields: list[Field], description: str = "") -> None:
        """Define a durable collection of your own. Define it again to add fields that are not required."""
        if any(collection.name == name for collection in provided(turn)):
            raise InvalidInput(f'"{name}" belongs to a plugin: choose another name')
        await Defined(turn).define(name, fields, description)

    @tool(effect="none", meta={"pinned": True})
    async def store_put(turn: Turn, collection: str, key: str, value: dict[str, Any]) -> None:
        """Add or replace one row of a collection that was made with store_define."""
        rows = await open_rows(turn, collection, to_write=True)
        rows.put(key, convert(value, rows.collection.type))

    @tool(effect="none", meta={"pinned": True})
    async def store_delete(turn: Turn, collection: str, key: str) -> None:
        """Delete one row of a collection that was made with store_define."""
        (await open_rows(turn, collection, to_write=True)).delete(key)

    readers: list[Callable[..., Any]] = [store_list, store_get, store_query]
    return [*readers, store_define, store_put, store_delete] if define else readers
