import json
import threading
from pathlib import Path

import anyio
import pytest

from quiesce import CallError, Config, admin, tool
from quiesce.drivers.memory import connect
from tests.plugins.command import command as command
from tests.plugins.context.rig import WordEmbedder, calling, found, need_the_model, searching_kernel
from tests.plugins.context.test_search import tools
from tests.support import scripted

SHOP = {"refund": "Gives money back.", "weather": "Forecasts rain."}


def follows_its_prompt(request):
    steps = json.loads(request.messages[0].text)[len(request.messages) // 2 :]
    return calling(steps[0][0], **steps[0][1]) if steps else "done"


def shop(*members, config=(), **options):
    return searching_kernel(tools(25, **SHOP), *members, config=scripted(follows_its_prompt) | dict(config), **options)


async def use(kernel, query, *steps, **options):
    await kernel.run("agent:default", json.dumps([("contextual_search", {"query": query}), *steps]), **options)


@pytest.mark.parametrize(
    "step", [("refund", {}), ("call_tool", {"name": "refund"}), ("compose", {"code": "await refund()"})]
)
async def test_a_search_and_then_a_call_teaches_every_worker(step):
    async with connect(Config({"url": "memory://"})) as driver:
        async with shop(driver=driver) as kernel:
            assert await found(kernel, "reimburse") == []
            await use(kernel, "reimburse this buyer", step)
        async with shop(driver=driver) as kernel:
            assert (await found(kernel, "reimburse a buyer"))[0] == "refund"
            assert "refund" not in await found(kernel, "reimburse", tools=["filler_*"])


async def test_a_failed_call_a_guess_among_several_and_a_project_that_opts_out_teach_nothing():
    @tool(effect="none")
    async def broken() -> None:
        raise CallError("no")

    async with shop(broken) as kernel:
        await use(kernel, "zebra", ("broken", {}))
        await use(kernel, "zebra", ("refund", {}), ("weather", {}))
        await use(kernel, "zebra")
        assert await found(kernel, "zebra") == [] and not await kernel.scan("search")
    async with shop(config={"plugin": {"search": {"learn": False}}}) as kernel:
        await use(kernel, "zebra", ("refund", {}))
        assert not await kernel.scan("search") and await found(kernel, "zebra") == []


async def test_a_scopes_words_serve_it_alone_stay_off_the_disk_and_go_with_it(tmp_path):
    async with shop(config={"plugin": {"search": {"folder": str(tmp_path)}}}) as kernel:
        await use(kernel, "drizzle", ("weather", {}))
        assert (await found(kernel, "drizzle"))[0] == "weather"
        on_disk = sorted(tmp_path.rglob("*"))
        await use(kernel, "zebra", ("refund", {}), scope="acme", session="first")
        await use(kernel, "okapi", ("refund", {}), scope="acme", session="second")
        assert (await found(kernel, "zebra", "acme"))[0] == "refund"
        assert await found(kernel, "zebra", "rival") == await found(kernel, "zebra") == []
        assert (await found(kernel, "drizzle", "rival"))[0] == "weather" and sorted(tmp_path.rglob("*")) == on_disk
        await admin.delete_session(kernel, "first")
        assert await found(kernel, "zebra", "acme") == [] and await found(kernel, "okapi", "acme")
        await admin.erase(kernel, "acme")
        assert await found(kernel, "okapi", "acme") == [] and "okapi" not in str(await kernel.scan())


async def test_a_tool_keeps_its_ten_latest_examples():
    async with shop() as kernel:
        for number in range(14):
            await use(kernel, f"word{number} " * 100, ("refund", {}))
        assert (await found(kernel, "word13"))[0] == "refund" and await found(kernel, "word0") == []
        [kept] = (await kernel.scan("search/used")).values()
        assert len(kept["examples"]) == 10 and len(json.dumps(kept)) < 3500 and not await kernel.scan("search/notes")


async def test_searches_do_not_wait_for_each_other(tmp_path):
    together = threading.Barrier(3, timeout=20)

    class Meeting(WordEmbedder):
        def embed(self, texts):
            if texts == ["rain"]:
                together.wait()
            return super().embed(texts)

    async def search():
        assert (await found(kernel, "rain"))[0] == "weather"

    async with shop(embedder=Meeting()) as kernel, anyio.create_task_group() as tasks:
        for _ in range(together.parties):
            tasks.start_soon(search)


TOOLS = """
from quiesce import tool
@tool
def gv_02(order: str): "Does the usual."
@tool
def gv_03(): "Does the other thing."
def model(request):
    reply = "Here are some:\\n1. Reimburse the buyer\\n- Give the money back"
    return reply if "gv_02" in request.messages[0].text else ""
"""


def test_the_users_model_writes_examples_once_for_each_tool(command):
    need_the_model()
    Path("shop.py").write_text(TOOLS)
    Path("quiesce.toml").write_text(
        'plugins = ["shop.py"]\nmodels.default = { backend = "scripted", function = "shop:model" }'
    )
    report = json.loads(command("examples", "--json", status=1).stdout)
    assert (
        report["written"] == {"gv_02": ["Reimburse the buyer", "Give the money back"]} and "gv_03" in report["failed"]
    )
    assert "gv_02" in command("search", "reimburse a customer", "--limit", 1).stdout
    assert "for 0 tools, with 0 tokens; 1 had them" in command("examples", "gv_02").stdout
    command("examples", "--remove")
    assert "nothing matches" in command("search", "reimburse").stdout
