"""Mounts each `[models.NAME]`, through the backend that it names."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from typing import Any

import msgspec

from quiesce import Config, Plugin, Tool, Turn, convert, lifespan, settings
from quiesce.contracts.model import Backend, Model, Reply, Request


@settings(top_level=True)
class Settings(msgspec.Struct):
    models: dict[str, dict[str, Any]] = {}


@lifespan
async def mount_models(plugin: Plugin, config: Config, own: Settings, backends: list[Backend]) -> AsyncIterator[None]:
    known = {backend.name: backend for backend in backends}
    implied: dict[str, dict[str, Any]] = {"default": {"backend": "anthropic"}} if "anthropic" in known else {}
    async with AsyncExitStack() as stack:
        for name, section in (own.models or implied).items():
            options = dict(section)
            backend = known.get(str(options.pop("backend", "")))
            if backend is None:
                found = f'has the backend "{section["backend"]}"' if "backend" in section else 'has no key "backend"'
                raise config.error(f"models.{name}", f"{found}. Use one of: {', '.join(known)}.")
            model = await stack.enter_async_context(
                backend.open(config.parse(options, backend.settings, f"models.{name}"))
            )
            for call in _calls(name, model):
                plugin.mount(call)
        yield


def _calls(name: str, model: Model) -> Iterator[Tool]:
    async def reply(turn: Turn, request: Request) -> Reply:
        return await model.reply(request, turn)

    async def count(turn: Turn, request: Request) -> int:
        return await model.count_tokens(request)

    yield Tool(f"model:{name}", reply, "Asks the model for a reply.", "none", validate=_request, kind="model")
    yield Tool(f"tokens:{name}", count, "Counts the tokens of a request.", "none", validate=_request, kind="tokens")


def _request(args: dict[str, Any]) -> Any:
    return convert(args.get("request"), Request)
