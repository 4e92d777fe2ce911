"""The pytest plugin. Override the fixtures whose names start with `quiesce_` to say what `kernel` runs."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import pytest

from quiesce import Kernel

from ._scripted import ScriptedModel
from ._virtual_time import VirtualTimeLoop

pytest.register_assert_rewrite(f"{__package__}._contract", f"{__package__}._model_contract")

virtual_time = pytest.mark.parametrize(
    "anyio_backend", [("asyncio", {"loop_factory": VirtualTimeLoop})], ids=["virtual"]
)


@pytest.fixture
def quiesce_plugins() -> list[Any]:
    """Plugins to load beside the installed ones."""
    return []


@pytest.fixture
def quiesce_services() -> dict[type, Any]:
    """Services to inject, in place of any that a plugin provides."""
    return {}


@pytest.fixture
def quiesce_config() -> dict[str, Any]:
    return {}


@pytest.fixture
def scripted_model() -> ScriptedModel:
    """The `default` model of `kernel`."""
    return ScriptedModel()


@pytest.fixture
async def kernel(
    anyio_backend: Any,
    quiesce_plugins: list[Any],
    quiesce_services: dict[type, Any],
    quiesce_config: dict[str, Any],
    scripted_model: ScriptedModel,
) -> AsyncIterator[Kernel]:
    """A worker in memory, which retries at once."""
    loop = asyncio.get_running_loop()
    usual = {"url": "memory://", "worker": {"backoff": 0, "drain": 1}}
    config = usual | {"models": {"default": {"backend": "scripted", "function": scripted_model}}} | quiesce_config
    clock = loop.time if isinstance(loop, VirtualTimeLoop) else time.time
    async with Kernel(config, plugins=quiesce_plugins, services=quiesce_services, clock=clock) as running:
        yield running
