"""Reading part of a collection, a history or the list of sessions."""

import anyio
import pytest

from quiesce import InvalidInput, Kernel, Turn, handler, tool
from tests.kernel.rig import anyio_backend, running  # noqa: F401

KEYS = [f"c/{letter}" for letter in "abcdefgh"]


async def fill(kernel):
    for key in KEYS:
        await kernel.put(key, 0)


@pytest.mark.parametrize(
    ("options", "outside", "inside"),
    [
        ({"limit": 3}, ["a", "b", "c"], ["c", "cc", "d"]),
        ({"limit": 0}, [], []),
        ({"after": "c/c", "limit": 2}, ["d", "e"], ["cc", "d"]),
        ({"after": "c/a", "before": "c/d"}, ["b", "c"], ["c", "cc"]),
        ({"reverse": True, "limit": 2}, ["h", "g"], ["z", "h"]),
        ({"reverse": True, "before": "c/d", "limit": 3}, ["c", "b", "a"], ["cc", "c"]),
    ],
)
async def test_a_page_is_seen_with_the_turns_own_writes(options, outside, inside):
    @handler
    async def page(turn: Turn):
        turn.state.delete("c/a"), turn.state.delete("c/b"), turn.state.put("c/cc", 1), turn.state.put("c/z", 1)
        return [key[2:] for key in await turn.state.scan("c", **options)]

    async with running(page) as kernel:
        await fill(kernel)
        assert [key[2:] for key in await kernel.scan("c", **options)] == outside
        assert (await kernel.run("test.page")).result == inside


@pytest.mark.parametrize(("written", "runs"), [("c/b", 2), ("c/bb", 2), ("c/cc", 1), ("c/h", 1), ("c/a", 1)])
@pytest.mark.parametrize("in_a_call", [False, True])
async def test_a_page_conflicts_only_with_writes_inside_it(written, runs, in_a_call):
    seen = []

    @tool(effect="none")
    async def look(turn: Turn) -> dict:
        seen.append(await turn.state.scan("c", after="c/a", limit=2))
        return seen[-1]

    @handler
    async def page(turn: Turn):
        found = await (turn.call("look") if in_a_call else look(turn))
        await anyio.sleep(2)
        return found

    async with running(page, look) as kernel:
        await fill(kernel)
        async with kernel.stream("test.page") as stream:
            await anyio.sleep(1)
            await kernel.put(written, 1)
            assert (await stream.ending()).result == await kernel.scan("c", after="c/a", limit=2)
    assert len(seen) == runs


async def test_a_key_that_is_only_waited_for_does_not_fill_a_page():
    @handler
    async def wait(turn: Turn):
        await turn.wait("c/aa")

    async with running(wait) as kernel:
        await fill(kernel)
        await kernel.run("test.wait")
        assert list(await kernel.scan("c", limit=2)) == ["c/a", "c/b"]


async def test_history_and_sessions_in_pages():
    @tool
    async def act() -> None: ...

    @handler
    async def work(turn: Turn):
        await turn.call("act")
        return [record.number for record in await turn.history(reverse=True, limit=2)]

    async with running(work, act) as kernel:
        results = [(await kernel.run("test.work", session="s")).result for _ in range(5)]
        assert results == [[], [1], [2, 1], [3, 2], [4, 3]]
        turns = await kernel.history("s")
        assert await kernel.history("s", after=turns[0].position, limit=2) == turns[1:3]
        assert await kernel.history("s", before=turns[3].position, limit=2, reverse=True) == [turns[2], turns[1]]
        assert await kernel.history("s", after=turns[2].position, limit=9, reverse=True) == [turns[4], turns[3]]
        assert await kernel.history("s", before=turns[1].position) == turns[:1]
        await kernel.send("nobody", session="r")
        await kernel.run("test.work", session="t")
        assert [await kernel.sessions(after=after, limit=2) for after in ("", "s")] == [["r", "s"], ["t"]]


async def test_a_bad_limit_is_named():
    async with running() as kernel:
        with pytest.raises(InvalidInput, match="limit must be 0 or more, not -1"):
            await kernel.scan("c", limit=-1)


async def test_a_limit_that_no_ledger_can_hold_is_refused(tmp_path):
    async with Kernel({"url": f"sqlite:///{tmp_path}/state.db"}, role="client") as kernel:
        await kernel.put("a/b", 1)
        assert await kernel.scan("a", limit=2**63 - 1) == {"a/b": 1}
        for read in (kernel.scan, kernel.sessions, lambda limit: kernel.history("s", limit=limit)):
            with pytest.raises(InvalidInput, match="limit must be at most"):
                await read(limit=2**63)
