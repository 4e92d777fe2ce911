"""A session for each key. Each step is flushed before it runs, and the last one's result is stored at the edge."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import job

from quiesce import Event, Kernel, Turn, TurnRecord, hookimpl, on, tool


@tool(effect="idempotent")
async def step(value: int) -> int:
    return job.step(value)


@on("jobs.*", session="{tokens.1}")
async def work(turn: Turn, event: Event) -> int:
    value = event.data
    for _ in range(job.STEPS):
        value = await turn.call("step", {"value": value})
    turn.state.put(turn.session, count := await turn.state.get(turn.session, 0) + 1)
    return count


@hookimpl
def after_edge(session: str, record: TurnRecord) -> None:
    job.finish(session, record.event.data, record.result)


@asynccontextmanager
async def open_engine(url):
    plugin = SimpleNamespace(__name__="race", step=step, work=work, after_edge=after_edge)
    async with Kernel({"url": url}, plugins=[plugin]) as kernel:
        yield lambda key, number: kernel.emit(f"jobs.{key}", number)


if __name__ == "__main__":
    job.run(open_engine)
