from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from quiesce_langchain import Durability

from quiesce import Failed
from tests.plugins.adapters import on_langchain as rig
from tests.plugins.adapters.counting import UnreportedSuite
from tests.plugins.adapters.differential import Case, Receipt, hosting, tokens_in
from tests.plugins.adapters.differential import world as world


class TestUnreported(UnreportedSuite):
    rig = rig

    async def test_a_helping_model_s_stream_that_breaks_off_is_estimated(self, world):
        async def ask(url):
            await rig.chat_model(url, "broken", streaming=True).ainvoke("why")

        assert 250 < await self.tokens_of_a_helper(world, ask) < 290


async def test_a_whole_reply_that_is_no_valid_output_counts_once(world):
    agent = create_agent(
        rig.chat_model(world.url, "helper"),
        response_format=ProviderStrategy(Receipt.model_json_schema()),
        middleware=[Durability()],
    )
    async with hosting(rig, Case(agent, options={"retries": 0})) as kernel:
        ending = await kernel.run("shop", "hi")
    assert isinstance(ending, Failed) and tokens_in(ending) == world.billed > 0
