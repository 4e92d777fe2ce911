"""`[[limits]]`: how many calls or turns may run at once, and how fast, over all workers."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec

from quiesce import Call, Config, Kernel, Plugin, Turn, hookimpl, provide, settings, suggest
from quiesce.contracts.agent import Hosted
from quiesce.contracts.keys import Cleanup
from quiesce.contracts.limits import Limits, ModelLimits, Spending
from quiesce.shared.sections import model_sections

from ._limit import Limit
from ._permits import Permits, open_permits
from ._queues import bucket_name, keys_of


@settings(top_level=True)
class Settings(msgspec.Struct):
    limits: list[Limit] = []


class _OnModel:
    def __init__(self, permits: Permits, limits: list[Limit], name: str) -> None:
        self.counts_money = any(limit.money_per_minute for limit in limits)
        self._permits = permits
        self._limits = limits
        self._name = name

    def permit(self, turn: Turn, expected: Callable[[], Spending]) -> AbstractAsyncContextManager[Spending]:
        weighed = any(limit.tokens_per_minute or limit.money_per_minute for limit in self._limits)
        ticket = f"{turn.idempotency_key}-{self._name}"
        return self._permits.permit(turn, self._limits, ticket, expected=expected() if weighed else Spending())


class _Limits:
    def __init__(self, permits: Permits | None, limits: list[Limit]) -> None:
        self._permits = permits
        self._limits = limits

    def on_model(self, names: Collection[str]) -> ModelLimits | None:
        limits = [limit for limit in self._limits if limit.covers("model", *names)]
        return _OnModel(self._permits, limits, min(names)) if self._permits and limits else None


@provide
async def limits(plugin: Plugin, kernel: Kernel, config: Config, own: Settings) -> AsyncIterator[Limits]:
    if not own.limits or kernel.role == "client":  # a client loads this only for an erasure
        yield _Limits(None, [])
        return
    named = _named(own.limits, config)
    plugin.spawn(_warn_of_near_misses, kernel, config, own.limits)
    async with open_permits(kernel, named) as permits:
        _mount_hooks(plugin, permits, named)
        yield _Limits(permits, named)


@hookimpl
async def erase_scope(scope: str, cleanup: Cleanup, kernel: Kernel, config: Config, own: Settings) -> None:
    """A bucket is named after its key, and that of a long rate would outlast the scope."""
    for limit in _named(own.limits, config):
        keys = []
        if limit.key == "scope":
            keys = [scope]
        elif limit.key == "session":
            keys = await kernel.sessions(scope=scope)
        for key in keys:
            await cleanup.delete(*await keys_of(kernel, bucket_name(limit, key)))


def _named(limits: list[Limit], config: Config) -> list[Limit]:
    """In the order in which a call takes them: those with a key first, so that a held call keeps no shared place."""
    seen = Counter[str]()
    named = []
    for index, limit in enumerate(limits):
        seen[name := limit.name or limit.default_name] += 1
        if seen[name] > 1 and limit.name:
            raise config.error(f"limits[{index}]", f'has the name "{name}", which an earlier limit has too')
        named.append(msgspec.structs.replace(limit, name=name if seen[name] == 1 else f"{name} #{seen[name]}"))
    return sorted(named, key=lambda limit: (not limit.key, limit.name))


def _mount_hooks(plugin: Plugin, permits: Permits, limits: list[Limit]) -> None:
    @hookimpl(trylast=True)
    def around_call(turn: Turn, call: Call) -> AbstractAsyncContextManager[Any] | None:
        names = call.name, call.tool.meta.get("name", call.name)
        if call.tool.kind != "tool" or not (found := [limit for limit in limits if limit.covers("tool", *names)]):
            return None
        described = call.tool.input_schema.get("properties", {}).items()
        defaults = {name: each["default"] for name, each in described if isinstance(each, dict) and "default" in each}
        return permits.permit(turn, found, call.id, args=defaults | call.args)

    @hookimpl(trylast=True)
    def around_turn(turn: Turn, resumed: bool) -> AbstractAsyncContextManager[Any] | None:
        found = [limit for limit in limits if limit.covers("handler", turn.handler)]
        found = [limit for limit in found if limit.concurrency or not resumed]
        return permits.permit(turn, found, turn.id, counts=not resumed) if found else None

    if any(limit.tool for limit in limits):
        plugin.mount(around_call)
    if any(limit.handler for limit in limits):
        plugin.mount(around_turn)


async def _warn_of_near_misses(kernel: Kernel, config: Config, limits: list[Limit]) -> None:
    """It is no error, since another worker may have what a limit names."""
    tools = [tool for tool in kernel.mounts.tools.values() if tool.kind == "tool"]
    known = {
        "tool": {name for tool in tools for name in (tool.name, tool.meta.get("name", tool.name))},
        "handler": set(kernel.mounts.handlers),
        "model": {"default", *model_sections(config)},
    }
    for agent in kernel.mounts.services(Hosted).values():
        known["tool"] |= agent.tools
        known["model"] |= {agent.name, *agent.models}
    for index, limit in enumerate(limits):
        kind, pattern = limit.target
        problem = None
        if not limit.covers(kind, *known[kind]):
            problem = f'names "{pattern}", which is no {kind} here.{suggest(pattern, known[kind])}'
        elif limit.key.startswith("args."):
            schemas = [tool.input_schema for tool in tools if limit.covers("tool", tool.name)]
            names = {key for schema in schemas for key in schema.get("properties", ())}
            name = limit.key.split(".")[1]
            if names and name not in names:
                problem = f'has the key "{limit.key}", and the tool has no such argument.{suggest(name, names)}'
        if problem:
            logging.getLogger("quiesce").warning("%s", config.error(f"limits[{index}]", problem))
