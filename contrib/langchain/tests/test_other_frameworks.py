"""A model of one framework that an agent of another asks. All pairs are here, so that one process imports all three."""

import importlib
import sys
from itertools import permutations

import pytest

from quiesce import InvalidInput, hookimpl
from quiesce.adapters import _wrapping, wrap
from tests.plugins.adapters.differential import Case, Run, finish, hosting, tokens_in
from tests.plugins.adapters.differential import world as world
from tests.support import ROOT

sys.path += [str(ROOT / "contrib" / name / "src") for name in ("pydantic-ai", "openai-agents")]
NAMES = "langchain", "pydantic_ai", "openai_agents"
RIGS = {name: importlib.import_module(f"tests.plugins.adapters.on_{name}") for name in NAMES}


@pytest.mark.parametrize(("hosted", "helping"), permutations(NAMES, 2))
async def test_it_is_journalled_and_counted(world, hosted, helping):
    async def ask() -> str:
        """Ask."""
        return await RIGS[helping].run_plainly(RIGS[helping].on_chat(world.url, "helper"), "why")

    @hookimpl
    async def after_call(turn, call):
        if call.parent and call.tool.kind == "model":
            inner.append(call.id)

    inner = []
    found = Run()
    case = Case(RIGS[hosted].on_chat(world.url, tools=[ask]))
    async with hosting(RIGS[hosted], case, after_call) as kernel:
        await kernel.send("shop", "ask {}", session="s")
        record = await finish(kernel, found)
    assert "Helped." in found.result and len(inner) == 1
    assert tokens_in(record) == world.billed == 45


def test_a_framework_whose_adapter_is_not_installed_is_named(monkeypatch, caplog):
    monkeypatch.setattr(_wrapping, "_ADAPTERS", {"langchain_core": "quiesce_absent"})
    _wrapping.count_imported_frameworks()
    assert "langchain_core" in caplog.text and "install quiesce-absent" in caplog.text


def test_a_method_that_a_framework_has_lost_is_named_and_nothing_is_wrapped():
    class Model:
        def ask(self):
            return "its own"

    with pytest.raises(InvalidInput, match=r"has no Model\._ask, which quiesce needs"):
        wrap(Model, dict.fromkeys(["ask", "_ask"], lambda method: lambda self: "wrapped"))
    assert Model().ask() == "its own"
