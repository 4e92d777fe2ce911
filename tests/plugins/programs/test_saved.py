import pytest

from quiesce import Kernel, Turn, handler, tool
from quiesce_plugins.programs.compose import _sandbox
from tests.plugins.programs.test_programs import call, search
from tests.support import kernel_with, plugin, scripted, until

TITLES = '''
async def titles(queries: list[str], limit: int = 5) -> list[str]:
    """The first title for each query."""
    return [(await search(query=query))[0]["title"] for query in queries[:limit]]
'''


async def save(kernel, code=TITLES, scope=None):
    said = await call(kernel, "save_program", scope, code=code)
    await kernel.idle()
    return said


@pytest.fixture
def checks(monkeypatch):
    seen, check = [], _sandbox.Sandbox.check
    monkeypatch.setattr(_sandbox.Sandbox, "check", lambda self, *args: seen.append(args) or check(self, *args))
    return seen


async def test_a_saved_program_reaches_other_workers_and_later_ones_and_is_not_checked_again(tmp_path, checks):
    def kernel(role):
        return Kernel({"url": f"sqlite:///{tmp_path}/state.db"}, plugins=[plugin(search)], role=role)

    async with kernel("worker") as first, kernel("inspector") as other:
        await save(first)
        await until(lambda: "saved:titles" in other.mounts.tools)
    async with kernel("worker") as later:
        assert await call(later, "titles", queries=["a", "b"]) == ["A", "B"] and len(checks) == 1
        assert "invalid arguments" in await call(later, "titles", queries="a")
        assert await call(later, "compose", code='(await titles(queries=["a"]))[0].lower()') == "a"
        assert "not run" in await call(later, "compose", code='(await titles(queries=["a"])) + 1')


async def test_it_is_checked_again_when_a_tool_that_it_uses_changes():
    @tool(effect="none", name="search")
    async def changed(query: str) -> int:
        pytest.fail("the program ran against a tool that it no longer fits")

    async with kernel_with(search) as kernel:
        await save(kernel)
        await kernel.load(plugin(changed))
        assert "not run:\nline 4" in await call(kernel, "titles", queries=["a"])
        await kernel.load(plugin(search))
        assert await call(kernel, "titles", queries=["a"]) == ["A"]


async def test_it_mounts_only_if_its_turn_commits():
    @handler(retries=0)
    async def doomed(turn: Turn):
        await turn.call("save_program", {"code": TITLES})
        raise RuntimeError

    async with kernel_with(search, doomed) as kernel:
        await kernel.run("test.doomed")
        await kernel.idle()
        assert "saved:titles" not in kernel.mounts.tools


async def test_it_belongs_to_the_scope_that_made_it():
    offered = []
    model = scripted(lambda request: offered.append([spec.name for spec in request.tools]) or "ok")
    async with kernel_with(search, config=model) as kernel:
        await save(kernel, scope="ann")
        await save(kernel, "async def titles() -> str: return 'mine'", scope="bob")
        assert await call(kernel, "titles", "ann", queries=["a"]) == ["A"]
        assert await call(kernel, "titles", "bob") == "mine"
        assert "no tool" in await call(kernel, "titles", "eve")
        assert "another scope" in await call(kernel, "saved:titles@bob", "eve")
        for scope in ("ann", "eve", None):
            await kernel.run("agent:default", "hi", scope=scope)
    assert [[name for name in names if "titles" in name] for names in offered] == [["titles"], [], []]


async def test_a_plugin_can_still_take_a_saved_programs_name():
    @tool
    async def titles() -> str:
        return "the plugin's"

    async with kernel_with(search) as kernel:
        await save(kernel)
        await kernel.load(plugin(titles, name="late"))
        assert await call(kernel, "compose", code="await titles()") == "the plugin's"


async def test_what_cannot_be_a_tool_is_refused():
    mistakes = {
        "1 + 1": "must end with",
        "async def f(x) -> int: return 1": '"x" needs a type',
        "async def f(x: int): return 1": "the result needs a type",
        "async def f(x: int) -> str: return x": "not run:\nline 1",
        "async def search() -> int: return 1": "already a tool",
    }
    async with kernel_with(search) as kernel:
        for code, message in mistakes.items():
            assert message in await save(kernel, code)
