"""Prices, and money budgets over models."""

import pytest

from quiesce import Committed, QuiesceError, Turn, tool
from quiesce.contracts.messages import Text
from tests.plugins.models.anthropic_server import reply, tool_use
from tests.plugins.models.dialects import DIALECTS, sse
from tests.support import kernel_with

UNPRICED = {"backend": "openai", "model": "home-made", "base_url": "http://127.0.0.1:9/v1"}
SCRIPTED = {"backend": "scripted", "price": {"input": 0, "output": 0}}


async def test_the_default_model_uses_tools_under_a_money_budget_and_stops_when_that_is_spent():
    @tool(effect="none")
    async def now() -> str:
        return "noon"

    def respond(body):
        answered = body["messages"][-1]["content"][0]["type"] == "tool_result"
        return sse(reply("noon" if answered else tool_use("now"), input_tokens=1000, output_tokens=20), named=True)

    with DIALECTS["anthropic"].serve(respond) as section:
        config = {"models": {"default": section}, "budgets": {"session": {"money": 0.01}}}
        async with kernel_with(now, config=config) as kernel:
            endings = [await kernel.run("agent:default", "time?", session="s") for _ in range(4)]
    assert isinstance(endings[0], Committed) and "budget of 0.01 money is spent" in endings[-1].error


@pytest.mark.parametrize(("cache", "dollars"), [("5m", 2.5), ("1h", 4)])
async def test_a_cache_write_costs_by_how_long_it_is_kept(cache, dollars):
    answer = sse(reply("ok", input_tokens=0, output_tokens=0, cache_creation_input_tokens=1000), named=True)
    with DIALECTS["anthropic"].serve(lambda body: answer, model="claude-sonnet-5-5", cache=cache) as section:
        async with kernel_with(config={"models": {"default": section}}) as kernel:
            [usage] = (await kernel.run("agent:default", "hi")).usage
    assert usage.amounts["cost"] == pytest.approx(dollars / 1000, rel=0.01)


async def test_a_model_of_another_provider_has_its_listed_price():
    gemini = DIALECTS["gemini"]
    with gemini.serve(lambda body: gemini.answer([Text("ok")])) as section:
        async with kernel_with(config={"models": {"default": section}, "budgets": {"turn": {"money": 1}}}) as kernel:
            assert sum(each.amounts.get("cost", 0) for each in (await kernel.run("agent:default", "hi")).usage) > 0


@pytest.mark.parametrize("budgets", [{"turn": {"money": 1}}, {"agents": {"default": {"money": 1}}}])
@pytest.mark.parametrize("default", ["local", SCRIPTED | {"fallback": ["local"]}])
async def test_a_money_budget_refuses_a_model_with_no_price_at_start_up(budgets, default):
    with pytest.raises(QuiesceError, match=r"\[models.local\] has no known price, and \[budgets.*price = "):
        async with kernel_with(config={"models": {"default": default, "local": UNPRICED}, "budgets": budgets}):
            pass


async def test_a_model_with_no_price_that_an_agent_reaches_by_another_way_is_denied_before_it_is_asked():
    @tool(effect="none")
    async def consult(turn: Turn) -> None:
        await turn.call("model:local", {"request": {"messages": []}})

    models = {"default": SCRIPTED | {"steps": [{"calls": [{"name": "consult"}]}]}, "local": UNPRICED}
    async with kernel_with(
        consult, config={"models": models, "budgets": {"agents": {"default": {"money": 1}}}}
    ) as kernel:
        assert "has no known price" in (await kernel.run("agent:default", "hi")).result["text"]
