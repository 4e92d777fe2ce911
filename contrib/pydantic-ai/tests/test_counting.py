from tests.plugins.adapters import on_pydantic_ai as rig
from tests.plugins.adapters.counting import UnreportedSuite
from tests.plugins.adapters.differential import world as world


class TestUnreported(UnreportedSuite):
    rig = rig

    async def test_a_helping_agent_s_stream_that_breaks_off_is_estimated(self, world):
        async def ask(url):
            async with rig.on_chat(url, "broken").run_stream("why") as result:
                await result.get_output()

        assert 250 < await self.tokens_of_a_helper(world, ask) < 290
