"""A typed tool for each operation of an OpenAPI document."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec

from quiesce import CallError, InvalidInput, Plugin, Turn, lifespan, settings
from quiesce.contracts.tools import Schemas

from ._document import Document, Operation

if TYPE_CHECKING:
    from httpx2 import AsyncClient

QUIESCE_API = 1
_EFFECTS = {"get": "none", "head": "none", "put": "idempotent", "delete": "idempotent"}


class Api(msgspec.Struct):
    document: Path
    base_url: str
    token_env: str | None = None
    operations: list[str] = msgspec.field(default_factory=lambda: ["*"])
    timeout: float = 30.0


@settings
class Settings(msgspec.Struct):
    apis: dict[str, Api] = {}


@lifespan
async def start(plugin: Plugin, own: Settings, schemas: Schemas) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        for name, api in own.apis.items():
            import httpx2

            if not (token := os.environ.get(api.token_env or "", "").strip()) and api.token_env:
                raise InvalidInput(f"set {api.token_env} to the token of {name}")
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            client = await stack.enter_async_context(
                httpx2.AsyncClient(base_url=api.base_url, headers=headers, timeout=api.timeout)
            )
            for each in Document(api.document).operations():
                if any(fnmatchcase(each.name, pattern) for pattern in api.operations):
                    fields = {
                        "description": each.description,
                        "output_schema": each.output_schema,
                        "meta": {"external": True},
                    }
                    run, effect = partial(_request, client, token, each), _EFFECTS.get(each.method, "once")
                    plugin.mount(schemas.tool(f"{name}_{each.name}", run, each.input_schema, effect=effect, **fields))
        yield


async def _request(client: "AsyncClient", token: str, operation: Operation, turn: Turn, args: dict[str, Any]) -> Any:
    import httpx2

    path, sent = operation.path, {place: dict[str, Any]() for place in ("query", "header", "body")}
    for key, value in args.items():
        place, name = operation.places[key]
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        if place != "path":
            sent[place][name] = text if place == "header" else value
        elif text in ("", ".", ".."):
            raise InvalidInput(f'"{text}" cannot be a part of a path')
        else:
            path = path.replace(f"{{{name}}}", quote(text, safe=""))
    try:
        response = await client.request(
            operation.method, path, params=sent["query"], headers=sent["header"], json=sent["body"].get("body")
        )
    except httpx2.HTTPError as error:
        raise CallError(f"the request failed: {type(error).__name__}") from None
    text = response.text.replace(token, "[secret]") if token else response.text
    if not response.is_success:
        raise CallError(
            f"HTTP {response.status_code}: {text[:1000]}", retry=response.status_code in (429, 502, 503, 504)
        )
    return msgspec.json.decode(text) if text and "json" in response.headers.get("content-type", "") else text or None
