"""The routes that are shaped for the page. They change with it, and are no part of the HTTP API."""

from typing import Any

import msgspec

from quiesce import InvalidInput, Kernel, admin
from quiesce.contracts.context import ORIGIN

from ._recordings import HOW_TO_RECORD, read_traces
from ._routes import PAGE, Nothing, route
from ._timeline import context, frames


class _Turn(msgspec.Struct):
    session: str
    number: int


class _Keys(msgspec.Struct):
    collection: str = ""
    after: str = ""


class Views:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    @route("GET", "/page/turn", _Turn)
    async def turn(self, query: _Turn) -> Any:
        name, number = query.session, query.number
        status = await admin.session_status(self._kernel, name)
        record = next((turn for turn in await self._kernel.history(name) if turn.number == number), None)
        if record:
            id, event = record.id, record.event
        elif status.turn and status.event and number == status.turns + 1:
            id, event = status.turn, status.event
        else:
            raise InvalidInput(f'session "{name}" has no turn {number}')
        traces = await read_traces(self._kernel, name, status.scope, id, number)
        committed = traces and record and record.status == "committed"
        return {
            "id": id,
            "record": record,
            "causes": [*await admin.causes(self._kernel, event), event],
            "origin": traces[-1].context.get(ORIGIN) if traces else None,
            "attempts": [{"start": trace.start, "end": trace.end} for trace in traces],
            "frames": frames(traces),
            "context": context(traces, record.calls if record else []),
            "edge": {"writes": traces[-1].writes, "events": traces[-1].events} if committed else None,
            "hint": HOW_TO_RECORD if record and not traces else None,
        }

    @route("GET", "/page/system", Nothing)
    async def system(self, _: Nothing) -> Any:
        kernel = self._kernel
        mounts = [
            {"name": mount.name, "contract": mount.contract.rpartition(".")[2], "plugin": mount.plugin}
            for mount in kernel.mounts.all
        ]
        return {"mounts": mounts, "plugins": kernel.plugins, "workers": await admin.workers(kernel)}

    @route("GET", "/page/state", _Keys)
    async def state(self, query: _Keys) -> Any:
        collection = query.collection.strip("/")
        prefix, found = collection and f"{collection}/", await self._kernel.scan(collection, type=msgspec.Raw)
        rows: dict[str, dict[str, Any]] = {}
        for key, value in found.items():
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash:
                rows.setdefault(f"{prefix}{name}/", {"keys": 0})["keys"] += 1
            else:
                rows[key] = {"value": value}
        keys = sorted(key for key in rows if key > query.after)
        following = keys[PAGE - 1] if len(keys) > PAGE else None
        return {"rows": [{"key": key, **rows[key]} for key in keys[:PAGE]], "next": following}
