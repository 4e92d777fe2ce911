import json
import re

import pytest

from quiesce import CallError, Failed, admin, tool
from quiesce.contracts.messages import ToolCall
from tests.plugins.agents.test_agent import Replies, agent_kernel, calling
from tests.plugins.programs.test_programs import call

ROWS = [{"id": number, "note": "needle" if number == 4321 else "hay"} for number in range(5000)]


@tool(effect="none")
async def rows() -> list[dict]:
    return ROWS


async def test_a_long_result_becomes_a_handle_that_loses_nothing_and_keeps_to_its_scope():
    model = Replies([calling("rows")], CallError("down", retry=False))
    async with agent_kernel(model, rows) as kernel:
        assert isinstance(
            await kernel.run("agent:default", "go", scope="ann"), Failed
        )  # its log still holds the handle
        shown = model.results[0].content
        assert len(shown) < 800 and "list[5000] of {id: int, note: str}" in shown and '[{"id":0,' in shown
        handle = re.search(r"result_\w+", shown)[0]

        text = ""
        while piece := (await call(kernel, "read_result", "ann", handle=handle, start=len(text), length=10**6)).split(
            "\n"
        )[1]:
            assert len(piece) < 16_000
            text += piece
        assert json.loads(text) == ROWS
        found = await call(kernel, "read_result", "ann", handle=handle, search="NEEDLE")
        assert found.startswith(f"[{text.index('needle')}]") and "4321" in found
        assert await call(kernel, "compose", "ann", code=f"sum(row['id'] for row in {handle})") == sum(range(5000))

        for scope in ("bob", None):
            assert "no stored result" in await call(kernel, "read_result", scope, handle=handle)
            assert "no stored result" in await call(kernel, "compose", scope, code=handle)


async def test_an_agent_that_could_not_read_a_handle_gets_the_whole_result():
    async with agent_kernel(model := Replies([ToolCall("", "rows")], "ok"), rows, tools=["rows"]) as kernel:
        await kernel.run("agent:default", "go")
    assert json.loads(model.results[0].content) == ROWS


@pytest.mark.parametrize("scope", [None, "ann"])
async def test_a_handle_goes_with_the_last_session_that_holds_it(scope):
    model = Replies([calling("rows")], "ok", [calling("rows")], "ok")
    async with agent_kernel(model, rows) as kernel:
        handles = []
        for session in ("s", "other"):
            await kernel.run("agent:default", "go", session=session, scope=scope)
            handles.append(re.search(r"result_\w+", model.results[0].content)[0])
        own, others = handles
        await admin.fork_session(kernel, "s", "fork")
        await admin.delete_session(kernel, "s")
        assert any(own in key for key in await kernel.scan())
        await admin.delete_session(kernel, "fork")
        keys = " ".join(await kernel.scan())
        assert own not in keys and others in keys
