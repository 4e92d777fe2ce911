"""The suite that all adapters share, and what only Pydantic AI has. The models are scripted."""

import logging
from contextlib import closing
from sqlite3 import Connection

import anyio
import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    ModelHTTPError,
    ModelRetry,
    RunContext,
    Tool,
    ToolDefinition,
    ToolReturn,
)
from pydantic_ai.capabilities import Hooks, ModelFallback, ProcessHistory
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import CombinedToolset, ExternalToolset, FunctionToolset
from pydantic_ai.usage import UsageLimits
from quiesce_pydantic_ai import Durability, durable

from quiesce import InvalidInput, Kernel, Output, PluginError, admin
from quiesce.contracts.messages import Image
from quiesce.contracts.search import Embedder
from tests.plugins.adapters import on_pydantic_ai as rig
from tests.plugins.adapters.suite import ASK, AdapterSuite, Shop, results_in
from tests.plugins.context.rig import WordEmbedder


class TestSuite(AdapterSuite):
    rig = rig


@pytest.fixture
def shop():
    return Shop(rig)


async def through_a_wait(shop, agent, first, config=None, **options):
    """The answer, when `first` has been called and the turn has then run again from its journal."""
    async with shop.running(agent, config=ASK | (config or {}), **options):
        await shop.say(f'{first} ; refund {{"euros": 5}}')
        return (await shop.answer(True)).result["text"]


async def test_toolsets_need_no_id_and_may_be_renamed_or_come_later(shop):
    async def ship() -> str:
        shop.done.append("ship")
        return "shipped"

    agent = shop.agent(toolsets=[FunctionToolset([ship]).prefixed("post")])

    @agent.toolset
    def for_this_run(ctx):
        return FunctionToolset([Tool(ship, name="fly"), Tool(ship, name="sail")])

    config = {"permissions": {"ask": ["refund"], "deny": ["sail"]}}
    text = await through_a_wait(shop, agent, "post_ship {} ; fly {} ; sail {}", config)
    assert text == 'Done: shipped | shipped | "sail" is denied by [permissions] | paid 5'
    assert shop.done == ["ship", "ship", 5]


async def test_a_retry_bad_arguments_and_a_rich_result_come_back_from_the_journal(shop):
    async def picture(tries: int) -> ToolReturn:
        shop.done.append(f"try {tries}")
        if tries == 1:
            raise ModelRetry("once more")
        return ToolReturn("here", content=[BinaryContent(b"\x89PNG", media_type="image/png")], metadata={"n": 1})

    agent = shop.agent(picture, retries=3)
    text = await through_a_wait(shop, agent, 'picture {"tries": "x"} ; picture {"tries": 1} ; picture {"tries": 2}')
    assert "once more" in text and text.endswith("here | paid 5") and shop.done == ["try 1", "try 2", 5]
    assert Image("image/png", "iVBORw==") in [block for message in shop.requests[-1][0] for block in message.content]


async def test_a_tool_s_exception_fails_the_turn_as_it_would_fail_the_run_and_is_not_retried(shop):
    async def explode() -> str:
        shop.done.append("explode")
        raise KeyError("boom")

    async with shop.running(shop.agent(explode)):
        assert (await shop.say("explode {}")).error.startswith('"explode" failed with KeyError')
    assert shop.done == ["explode"]


class Declined(Exception):
    def __init__(self, *, code):
        super().__init__("the card was declined")
        self.code = code


@pytest.mark.parametrize("hide", [True, False])
async def test_an_exception_that_a_hook_caught_is_caught_again_with_its_attributes(shop, hide):
    async def charge() -> str:
        shop.done.append("charge")
        raise Declined(code=51)

    async def explain(ctx, *, call, tool_def, args, error):
        assert isinstance(error, Declined)
        return f"{error} ({error.code})"

    agent = shop.agent(charge, capabilities=[Hooks(tool_execute_error=explain)])
    config = ASK | {"plugin": {"errors": {"hide": hide}}}
    text = await through_a_wait(shop, agent, "charge {}", config)
    assert text.endswith(" (51) | paid 5") and ("the card was declined" in text) != hide
    assert shop.done == ["charge", 5]


async def test_a_fallback_to_another_model_is_replayed_and_a_refused_key_is_not_retried(shop):
    tries = []

    def refuse(*_):
        tries.append(1)
        raise ModelHTTPError(401 if len(tries) > 3 else 503, "first")

    spare = rig.model(shop.reply)
    agent = Agent(rig.model(refuse), toolsets=shop.agent().toolsets, capabilities=[ModelFallback(spare)])
    assert await through_a_wait(shop, agent, "find {}", models={"spare": spare}) == "Done: found | paid 5"
    assert (len(tries), len(shop.requests)) == (3, 3)
    async with shop.running(rig.agent(refuse, [])):
        assert "401" in (await shop.say("hello")).error and len(tries) == 4


async def test_a_rule_reads_the_fields_of_a_tool_s_one_model(shop):
    class Order(BaseModel):
        rush: bool

    async def place(order: Order) -> str:
        return "placed"

    config = {"permissions": {"deny": [{"tool": "place", "when": "args.rush == true"}]}}
    async with shop.running(shop.agent(place), config=config):
        text = await shop.text('place {"rush": "on"} & place {"rush": false}')
    assert text == 'Done: "place" is denied by [permissions] | placed'


@pytest.mark.parametrize(("stream", "kinds"), [(True, ["text"]), ("always", ["text", "retract", "text"])])
async def test_a_reply_that_a_validator_rejects_is_held_back_or_else_retracted(shop, stream, kinds):
    replies = iter(["rude", "kind"])
    agent = rig.agent(lambda *_: next(replies), [])

    @agent.output_validator
    def polite(text: str) -> str:
        if text == "rude":
            raise ModelRetry("be polite")
        return text

    async with shop.running(agent, stream=stream) as kernel, kernel.stream("shop", "hi") as updates:
        assert [update.kind async for update in updates if isinstance(update, Output)] == kinds


async def test_what_a_history_processor_drops_stays_dropped_and_is_not_stored_again(shop):
    seen = []

    def last_three(messages):
        seen.append(len(messages))
        return messages[-3:]

    async with shop.running(shop.agent(capabilities=[ProcessHistory(last_three)])) as kernel:
        for word in "abcdef":
            await shop.text(word)
        sizes = [len(record.log) for record in await kernel.history("s")]
    assert shop.heard() == ["e", "You said e", "f"] and seen == [1, 3, 5, 5, 5, 5] and sizes[-1] == sizes[2]


async def test_the_system_prompt_is_given_after_an_imported_history(shop):
    def first_part(messages, info):
        return ModelResponse([TextPart(messages[0].parts[0].content)])

    async with shop.running(Agent(FunctionModel(first_part), system_prompt="You are a shop.")):
        await shop.text([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
        assert [await shop.text("c"), await shop.text("d")] == ["You are a shop."] * 2


async def test_an_agent_inside_a_tool_is_journalled_and_not_shown(shop):
    inner = Shop(rig)
    expert = inner.agent(capabilities=[Durability()])

    async def ask_expert() -> str:
        return (await expert.run('find {} ; refund {"euros": 9}')).output

    async with shop.running(shop.agent(ask_expert), config=ASK, effects={"ask_expert": "none"}) as kernel:
        await shop.say("ask_expert {}")
        assert (await shop.answer(True)).result["text"] == "Done: Done: found | paid 9"
        [record] = await kernel.history("s")
    assert (inner.done, len(inner.requests), len(record.usage)) == (["find", 9], 3, 5)
    assert "refund" not in str(record.log)


async def test_deps_may_be_a_function_or_a_value_and_a_type_with_no_json_form_needs_one(shop):
    async def version(ctx: RunContext[Connection]) -> str:
        return str(ctx.deps.execute("SELECT 7").fetchone()[0])

    agent = shop.agent(version, dependencies=Connection)
    with pytest.raises(InvalidInput, match="give deps= a value"):
        durable(agent, name="shop")
    with closing(Connection(":memory:")) as db:
        for deps in (db, lambda turn: db):
            async with shop.running(agent, deps=deps):
                assert await shop.text("version {}") == "Done: 7"


async def test_a_usage_limit_fails_the_turn_for_good(shop):
    async with shop.running(run_options={"usage_limits": UsageLimits(request_limit=1)}) as kernel:
        assert "request_limit" in (await shop.say("find {}")).error
        assert len(await admin.dead_letters(kernel)) == len(shop.requests) == 1


async def test_what_cannot_be_durable_is_refused_or_named_at_loading(shop, caplog):
    class Adding(Hooks):
        def get_wrapper_toolset(self, toolset):
            return CombinedToolset([toolset, FunctionToolset([Tool(lambda: 1, name="one")])])

    async def peek() -> str:
        return "peeked"

    external = shop.agent(toolsets=[ExternalToolset([ToolDefinition(name="far")])])
    for agent, problem in [(external, "ExternalToolset"), (Agent(), "needs to have a `model`")]:
        with pytest.raises(PluginError, match=problem):
            async with shop.running(agent):
                pass
    caplog.clear()
    agent = shop.agent(Tool(peek, durable=False), capabilities=[Adding()])
    with caplog.at_level(logging.WARNING):
        async with shop.running(agent, config={"permissions": {"deny": ["peek"]}}):
            await shop.text("peek {}")
    assert "denied" in results_in(shop.requests[-1][0][-1])[0].content
    assert ["durable=False" in caplog.messages[0], "Adding adds" in caplog.messages[1]] == [True, True]


async def test_it_mounts_where_it_is_assigned_and_may_be_the_default_agent(tmp_path):
    (tmp_path / "made.py").write_text(
        "from pydantic_ai import Agent\nfrom quiesce_pydantic_ai import durable\n\n"
        'first, second = durable(Agent("test"), name="default"), durable(Agent("test", name="other"))\n'
    )
    async with Kernel({"url": "memory://"}, plugins=[tmp_path / "made.py"]) as kernel:
        for handler in ("agent:default", "other"):
            assert "success" in (await kernel.run(handler, "hi")).result["text"]
        await kernel.reload("made")
        assert "success" in (await kernel.run("default", "hi")).result["text"]


async def test_arguments_that_are_no_json_are_left_to_the_framework(shop):
    def broken_then_done(messages, info):
        return ModelResponse([ToolCallPart("refund", '{"euros": ') if len(messages) == 1 else TextPart("sorry")])

    async with shop.running(Agent(FunctionModel(broken_then_done), toolsets=shop.agent().toolsets)) as kernel:
        assert (await shop.text("go"), shop.done) == ("sorry", [])
        assert "Invalid JSON" in str((await kernel.history("s"))[0].log)


async def test_it_finds_a_skill_by_contextual_search(shop, tmp_path):
    (tmp_path / "returns").mkdir()
    (tmp_path / "returns/SKILL.md").write_text("---\nname: returns\ndescription: Taking a parcel back\n---\nBe kind.")
    config = {"skills": {"paths": [str(tmp_path)]}, "plugin": {"search": {"folder": str(tmp_path / "index")}}}
    async with shop.running(config=config, services={Embedder: WordEmbedder()}, tools=["contextual_search"]):
        assert "Be kind." in await shop.text('contextual_search {"query": "taking a parcel back"}')


async def test_a_tool_may_ask_for_approval_itself_and_one_that_defers_fails_the_turn(shop):
    async def wire(ctx: RunContext, euros: int) -> str:
        if euros > 100 and not ctx.tool_call_approved:
            raise ApprovalRequired
        if euros < 0:
            raise CallDeferred
        shop.done.append(euros)
        return "wired"

    async with shop.running(shop.agent(wire, output=[str, DeferredToolRequests])):
        await shop.say('wire {"euros": 1} ; wire {"euros": 500}')
        assert (await shop.answer(True)).result["text"] == "Done: wired | wired"
        assert "wire raised CallDeferred" in (await shop.say('wire {"euros": -1}')).error
    assert shop.done == [1, 500]


async def test_a_timeout_leaves_the_outcome_unknown(shop):
    async def hang() -> str:
        await anyio.sleep_forever()

    async with shop.running(shop.agent(Tool(hang, timeout=0.02))):
        assert "Timed out after 0.02 seconds, outcome unknown" in await shop.text("hang {}")


async def test_an_output_of_none_is_not_taken_for_text(shop):
    def give_up() -> None:
        """Say that there is no answer."""

    model = FunctionModel(lambda _, info: ModelResponse([ToolCallPart(info.output_tools[0].name, {})]))
    async with shop.running(Agent(model, output_type=give_up), stream=False):
        assert (await shop.say("hi")).result == {"text": "null", "output": None}
