"""A typed tool for each operation of an OpenAPI document."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from quiesce import InvalidInput, Plugin, PluginError, Tool, lifespan, settings, suggest
from quiesce.contracts.tools import Schemas
from quiesce.lowlevel import read_variable

from ._document import Document, Listed
from ._settings import Api

if TYPE_CHECKING:
    from ._service import Service

_NAMED = 20
logger = logging.getLogger("quiesce")


@settings
class Settings(msgspec.Struct):
    apis: dict[str, Api] = {}


@lifespan
async def start(plugin: Plugin, own: Settings, schemas: Schemas) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        for name, api in own.apis.items():
            from ._service import Service

            token = read_variable(api.token_env) if api.token_env else ""
            if not token and api.token_env:
                raise InvalidInput(f"set {api.token_env} to the token of {name}")
            _mount(plugin, schemas, name, api, await stack.enter_async_context(aclosing(Service(api, token))))
        yield


def _mount(plugin: Plugin, schemas: Schemas, name: str, api: Api, service: "Service") -> None:
    from ._operations import Operations

    document = Document(api.document)
    operations = Operations(document, api.idempotency_header)

    def tool(listed: Listed) -> Tool:
        each = operations.build(listed)
        fields = {"description": each.description, "effect": each.effect, "output_schema": each.output_schema}
        run = partial(service.call, each)
        meta = {"external": True}
        made = schemas.tool(f"{name}_{listed.name}", run, each.input_schema, meta=meta, **fields)
        return replace(made, validate=lambda args: made.validate(operations.without_read_only(each, args)))

    for listed in _chosen(name, api, [*document.operations()]):
        try:
            plugin.mount(tool(listed))
        except (InvalidInput, PluginError) as error:
            document.problems.append(f'left out "{listed.name}": {error}')
        except (AttributeError, LookupError, TypeError, RecursionError) as error:  # some part has another shape
            document.problems.append(f'left out "{listed.name}": it is not written as OpenAPI 3 says ({error!r})')
    for problem in document.problems[:_NAMED]:
        logger.warning('API "%s": %s', name, problem)
    more = document.problems[_NAMED:]
    if more:
        logger.warning('API "%s": and %s', name, "; ".join(problem.partition(":")[0] for problem in more))


def _chosen(name: str, api: Api, listed: list[Listed]) -> Iterator[Listed]:
    names = [each.name for each in listed]
    for pattern in api.operations:
        if not any(fnmatchcase(each, pattern) for each in names):
            logger.warning('API "%s" has no operation "%s".%s', name, pattern, suggest(pattern, names))
    return (each for each in listed if any(fnmatchcase(each.name, pattern) for pattern in api.operations))
