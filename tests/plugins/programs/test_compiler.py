import json

import pytest

from quiesce import Committed, Kernel, Turn, Waiting, tool
from quiesce.contracts.compiler import Compiler
from quiesce.contracts.messages import ToolCall, ToolResult
from quiesce.contracts.search import Source
from quiesce.contracts.tools import View
from tests.kernel.rig import new_store
from tests.plugins.agents.test_agent import calling
from tests.plugins.programs.test_programs import call
from tests.plugins.rig import desk
from tests.support import plugin, scripted, until

RIGHT = """async def bill(name: str) -> str:
    account = await look_up(name=name)
    await note(account=account)
    await charge(account=account)
    await mail(account=account)
    return account
"""


class Shop:
    def __init__(self, folder):
        (folder / "bill").mkdir()
        (folder / "bill/SKILL.md").write_text("---\nname: bill\ndescription: Bill someone.\n---\nCharge, then mail.")
        self.folder, self.program, self.procedure = folder, RIGHT, True
        self.done, self.prompts, self.store = [], [], new_store()

    def model(self, request):
        prompt = request.messages[0].text
        if request.instructions.startswith("Decide"):
            examples = [json.dumps({"name": name}) for name in ("anna", "bert", "held-out")]
            tools = ["look_up", "note", "charge", "mail"]
            return json.dumps(
                {"procedure": self.procedure, "reason": "only advice", "tools": tools, "examples": examples}
            )
        if request.instructions.startswith("Write"):
            self.prompts.append(prompt)
            return self.program
        results = [b.content for message in request.messages for b in message.content if isinstance(b, ToolResult)]
        if not results:
            return [ToolCall("", "look_up", {"name": json.loads(prompt.removeprefix("Inputs: "))["name"]})]
        return (
            [calling(["note", "charge", "mail"][len(results) - 1], account=results[0])]
            if len(results) < 4
            else results[0]
        )

    def kernel(self, *more, **config):
        @tool(effect="none")
        async def look_up(name: str) -> str:
            return f"account of {name}"

        @tool(effect="none")
        async def note(account: str, turn: Turn) -> None:
            turn.state.add("notes")

        @tool
        async def charge(account: str) -> None:
            self.done.append("charge")

        @tool
        async def mail(account: str) -> None:
            assert "nowhere" not in account, "no address"
            self.done.append("mail")

        config = (
            scripted(self.model)
            | {
                "skills": {"paths": [str(self.folder)]},
                "plugin": {"compiler": {"max_attempts": 2, "compile_skill": True}},
            }
            | config
        )
        return Kernel(config, plugins=[plugin(look_up, note, charge, mail, *more)], driver=self.store)


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


async def compile_(kernel, **order):
    return await kernel.run("compiler.compile", order or {"skill": "bill"}, through_waits=True)


async def test_it_compiles_with_no_effect_and_reaches_every_worker(shop):
    async with shop.kernel() as kernel, shop.kernel() as other:
        assert isinstance(await compile_(kernel), Committed)
        assert not shop.done and await kernel.get("notes") is None and "held-out" not in shop.prompts[0]
        await until(lambda: "compiled:bill" in other.mounts.tools and "compiled:bill" in kernel.mounts.tools)
        assert await call(other, "bill", name="carl") == "account of carl" and shop.done == ["charge", "mail"]
        failure = await call(other, "bill", name="nowhere")
        assert "AssertionError" in failure and "charge({'account'" in failure and "Charge, then mail." in failure


CHARGE, MAIL = "    await charge(account=account)\n", "    await mail(account=account)\n"


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        (MAIL, "", "never calls mail"),
        ("    await note(account=account)\n", "", "before note"),
        (MAIL, MAIL * 2, "the demonstration did not"),
        (MAIL, MAIL + f"    try:\n    {CHARGE}    except Exception:\n        pass\n", "the demonstration did not"),
        (CHARGE + MAIL, MAIL + CHARGE, "before charge"),
        (CHARGE + MAIL, "    await asyncio.gather(charge(account=account), mail(account=account))\n", "before charge"),
        ("name=name", "name='anna'", 'passed {"name":"bert"}'),
        ("name=name", "name='anna' if name == 'anna' else 'bert'", "that you were not shown"),
        ("return account", "return 'done'", 'it returns "done"'),
        ("return account", "return await single_turn(prompt=account)", "not defined"),
    ],
    ids=[
        "skip",
        "skip a write",
        "add",
        "add quietly",
        "reorder",
        "overlap",
        "hard-code",
        "hard-code all",
        "result",
        "new tool",
    ],
)
async def test_a_program_that_differs_is_rejected(shop, old, new, why):
    shop.program = RIGHT.replace(old, new)
    async with shop.kernel() as kernel:
        error = (await compile_(kernel)).error
        assert "no program passed in 2 attempts" in error and why in error
        assert not await kernel.scan("compiler") and "held-out" not in "".join(shop.prompts)


async def test_it_says_why_a_skill_is_not_a_procedure(shop):
    shop.procedure = False
    async with shop.kernel() as kernel:
        assert "not a procedure: only advice" in (await compile_(kernel)).error


async def test_effects_run_only_once_approved_and_an_agent_must_ask_to_compile(shop):
    async with shop.kernel() as kernel:
        assert isinstance(await kernel.run("call", {"tool": "compile_skill", "args": {"name": "bill"}}), Waiting)
        await desk(kernel).answer((await desk(kernel).pending())[0].id, True, by="ann")
        await until(lambda: "compiled:bill" in kernel.mounts.tools)
        await kernel.send(
            "compiler.compile", {"skill": "bill", "approve": True, "examples": [{"name": "anna"}, {"name": "bert"}]}
        )
        await kernel.idle()
        first, _ = await desk(kernel).pending()
        assert not shop.done
        await desk(kernel).answer(first.id, True, by="ann")
        await kernel.idle()
        assert shop.done == ["charge"]


async def test_search_prefers_it_until_a_tool_changes(shop):
    @tool(name="mail")
    async def changed(account: str, subject: str = "") -> None: ...

    async def searchable(kernel):
        source = kernel.mounts.services(Source)["skill_source"]
        return [entry.name for shelf in await source.shelves(View(kernel.mounts)) for entry in shelf.entries]

    async with shop.kernel() as kernel:
        await compile_(kernel)
        await until(lambda: "compiled:bill" in kernel.mounts.tools)
        assert await searchable(kernel) == []
        await kernel.load(plugin(changed))
        await until(lambda: "compiled:bill" not in kernel.mounts.tools)
        assert await searchable(kernel) == ["bill"]


async def test_a_sequence_that_recurs_three_times_is_found_and_compiled(shop):
    async with shop.kernel() as kernel:
        found, turns = [], []
        for name in ("anna", "bert", "carl"):
            assert not found
            await kernel.run("agent:default", json.dumps({"name": name}), session=name)
            turns += await kernel.history(name)
            found = kernel.mounts.services(Compiler)["compiler"].recurring(turns, kernel.mounts)
        [sequence] = found
        assert sequence.tools == ["look_up", "note", "charge", "mail"] and "look_up -> mail.account" in sequence.flow
        shop.program = (
            RIGHT.replace("bill", f"sequence_{sequence.id}").replace("-> str", "-> None").replace("return account", "")
        )
        ending = await compile_(kernel, recurrence=sequence.id)
        assert [case["inputs"] for case in ending.result["compiled"]["cases"]] == [
            {"name": n} for n in ("anna", "bert", "carl")
        ]
        assert len(shop.done) == 6
