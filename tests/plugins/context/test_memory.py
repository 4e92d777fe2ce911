import json

import pytest

from quiesce import Failed, Permanent, Turn, handler
from tests.plugins.context.rig import Replies, call, calling, found, results, searching_kernel
from tests.support import scripted, until

ON = {"plugin": {"memory": {"enabled": True}}}


async def test_memory_is_off_until_enabled():
    async with searching_kernel() as kernel:
        assert not {"remember", "recall", "forget"} & kernel.mounts.tools.keys()


async def test_a_fact_is_recalled_in_another_session_with_its_origin_and_can_be_replaced():
    model = Replies(calling("remember", text="Ana drinks tea"), "ok", calling("recall", query="Ana drinks"), "ok")
    async with searching_kernel(config=ON | scripted(model)) as kernel:
        await kernel.run("agent:default", "note it", session="first")
        await kernel.run("agent:default", "what was it?", session="second")
        (memory,) = json.loads(results(model.requests[-1])[0].content)
        assert "Ana drinks tea (session first, turn 1," in memory
        await call(kernel, "remember", text="Ana drinks coffee", replaces=memory.partition(":")[0])
        await call(kernel, "remember", text="ana drinks  coffee.")
        (memory,) = await call(kernel, "recall", query="Ana drinks")
        assert "coffee" in memory
        await call(kernel, "forget", id=memory.partition(":")[0])
        assert await call(kernel, "recall", query="Ana drinks") == []
        assert "there is no memory" in await call(kernel, "forget", id="m1")


async def test_a_turn_that_fails_remembers_nothing():
    @handler(name="fails")
    async def fails(turn: Turn) -> None:
        await turn.call("remember", {"text": "Ana drinks tea"})
        raise Permanent("no")

    async with searching_kernel(fails, config=ON) as kernel:
        assert isinstance(await kernel.run("fails"), Failed)
        assert await found(kernel, "tea") == []


@pytest.mark.parametrize(("per", "shared"), [("agent", False), ("scope", True)])
async def test_memories_are_held_per_agent_or_per_scope(per, shared):
    async with searching_kernel(config={"plugin": {"memory": {"enabled": True, "per": per}}}) as kernel:
        await call(kernel, "remember", "acme", text="Ana drinks tea")
        assert await found(kernel, "tea", "acme", agent="default")
        assert bool(await found(kernel, "tea", "acme", agent="other")) == shared
        assert not await found(kernel, "tea", "acme", tools=["contextual_search"])


async def test_two_scopes_never_see_each_others_memories_programs_or_hits():
    program = 'async def brew() -> str:\n    """Brews tea."""\n    return "x"'
    async with searching_kernel(config=ON) as kernel:
        id = (await call(kernel, "remember", "a", text="Ana drinks tea")).split()[-1]
        await call(kernel, "save_program", "a", code=program)
        await until(lambda: "saved:brew@a" in kernel.mounts.tools)
        assert set(await found(kernel, "tea", "a")) == {id, "brew"}
        for other in (None, "b", "a/memories", "A"):
            assert await found(kernel, "tea", other) == []
            assert "there is no memory" in await call(kernel, "forget", other, id=id)
        own = (await call(kernel, "remember", "b", text="Bo drinks tea")).split()[-1]
        assert await found(kernel, "tea", "b") == [own]
        assert set(await found(kernel, "tea", "a")) == {id, "brew"}


async def test_consolidation_merges_what_the_model_groups_and_ignores_what_it_makes_up():
    def model(request):
        ids = {each["text"]: each["id"] for each in json.loads(request.messages[0].text)}
        assert [*ids] == ["Ana lives in Oslo", "Bo has a cat", "Ana moved to Rome"]
        moved = {"ids": [ids["Ana lives in Oslo"], ids["Ana moved to Rome"]], "text": "Ana lives in Rome"}
        made_up = {"ids": [ids["Bo has a cat"], "m0"], "text": "Bo has a dog"}
        return json.dumps({"merges": [moved, made_up, moved | {"text": "twice"}]})

    async with searching_kernel(config=ON | scripted(model)) as kernel:
        for text in ("Ana lives in Oslo", "Bo has a cat", "Ana moved to Rome"):
            await call(kernel, "remember", "a", text=text)
        assert (await kernel.run("memory.consolidate", scope="a")).result == {"before": 3, "after": 2}
        held = {each["text"]: len(each["origins"]) for each in (await kernel.scan("scopes/a/memory")).values()}
    assert held == {"Ana lives in Rome": 2, "Bo has a cat": 1}
