import threading
from contextlib import suppress

from quiesce import CallError, handler, tool
from tests.support import kernel_with, quiesce, until


async def test_threads_that_outlive_their_calls_are_bounded_and_named(caplog):
    ended = threading.Event()

    def overdue():
        return [thread for thread in threading.enumerate() if thread.name == "overdue stuck"]

    @tool(effect="none", timeout=0.02)
    def stuck(number: int) -> None:
        ended.wait()

    @handler(retries=0)
    async def work(turn):
        for number in range(100):
            with suppress(CallError):
                await turn.call(stuck, number)
        await turn.call(stuck, 100)

    async with kernel_with(stuck, work) as kernel:
        try:
            assert "still hold threads" in (await kernel.run(work)).error
            assert len(overdue()) == 16 and '"stuck" was stopped' in caplog.text
        finally:
            ended.set()
        await until(lambda: not overdue())
        assert (await kernel.run(work)).result is None


POOLS = """
import multiprocessing
from quiesce import on, tool

@tool(effect="none")
def crunch(number: int) -> int:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.apply_async(__import__("time").sleep, [60])
        return pool.apply(abs, [-number])

@on("job")
async def job(turn, event):
    turn.state.add("total", await turn.call(crunch, 1))
    if event.data:
        turn.emit("job", event.data - 1)
"""


def test_a_forked_pool_that_is_ended_does_not_stop_the_worker(tmp_path):
    (tmp_path / "pools.py").write_text(POOLS)
    (tmp_path / "quiesce.toml").write_text('plugins = ["pools.py"]')
    quiesce("emit", "job", "5", cwd=tmp_path)
    assert "draining" not in quiesce("serve", "--until-idle", cwd=tmp_path).stderr
    assert quiesce("state", "get", "total", cwd=tmp_path).stdout == "6\n"
