import time

from quiesce import Turn, handler, tool
from tests.support import kernel_with


async def test_the_log_names_the_tool_that_blocks_the_event_loop(caplog):
    @tool(effect="none")
    async def crunch():
        deadline = time.monotonic() + 10
        while "crunch" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)

    @handler
    async def work(turn: Turn):
        await turn.call("crunch")

    async with kernel_with(work, crunch, config={"plugin": {"watchdog": {"after": 0.1}}}) as kernel:
        await kernel.run("test.work")
    assert "the event loop has been blocked for 0.1 s, in work() at test_watchdog.py:16 > crunch() at" in caplog.text
