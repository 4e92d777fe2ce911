import asyncio

import anyio
import pytest

from quiesce import (
    CallError,
    Committed,
    Denied,
    handler,
    hookimpl,
    tool,
)
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, resume, run_until_crash, running, saving


async def in_task_group(*calls):
    results = [None] * len(calls)

    async def run(at):
        results[at] = await calls[at]

    async with anyio.create_task_group() as tasks:
        for at in range(len(calls)):
            tasks.start_soon(run, at)
    return results


@pytest.fixture(params=[in_task_group, asyncio.gather])
def together(request):
    return request.param


async def outcome(call):
    try:
        return await call
    except CallError as error:
        return error.code


@pytest.mark.parametrize(("effect", "text", "second"), [("none", "pink teal", "ok"), ("once", "pink blue", "conflict")])
async def test_two_edits_are_never_two_successes_and_one_change(together, effect, text, second):
    @tool(effect=effect)
    async def edit(turn, old: str, new: str, takes: float):
        text = await turn.state.get("file")
        await anyio.sleep(takes)
        turn.state.put("file", text.replace(old, new))
        return "ok"

    @handler
    async def work(turn):
        edits = [{"old": "red", "new": "pink", "takes": 1}, {"old": "blue", "new": "teal", "takes": 2}]
        return await together(*(outcome(turn.call("edit", args)) for args in edits))

    async with running(edit, work) as kernel:
        await kernel.put("file", "red blue")
        assert ((await resume(kernel)).result, await kernel.get("file")) == (["ok", second], text)


async def test_two_effects_cannot_both_insert_a_key_that_they_found_absent(together):
    @tool
    async def book(turn, takes: int):
        seat = len(await turn.state.scan("seats"))
        await anyio.sleep(takes)
        turn.state.put(f"seats/{seat}", takes)

    @handler
    async def work(turn):
        return await together(*(outcome(turn.call("book", {"takes": takes})) for takes in (1, 2)))

    async with running(book, work) as kernel:
        assert ((await resume(kernel)).result, await kernel.scan()) == ([None, "conflict"], {"seats/0": 1})


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("edit_is", ["binding", "tentative", "in flight"])
async def test_a_rerun_merges_parallel_calls_in_their_first_order(together, nested, edit_is):
    waited = set()

    async def first_time_only(seconds):
        if seconds not in waited:
            waited.add(seconds)
            await anyio.sleep(seconds)

    @tool(effect="none")
    async def edit(turn):
        await first_time_only(2 if edit_is == "in flight" else 0.2)
        turn.state.put("k", await turn.state.get("k", 0) + 1)

    @tool
    async def report(turn):
        await anyio.sleep(0.1)
        return await turn.state.get("k", 0)

    @tool(effect="none")
    async def outer(turn):
        seen = await turn.call("report")
        await first_time_only(0.05)
        return seen

    @tool
    async def slow():
        await anyio.sleep(0.3)

    @handler
    async def work(turn):
        calls = [turn.call("edit"), turn.call("outer" if nested else "report"), turn.call("slow")]
        _, seen, _ = await together(*calls)
        if edit_is == "binding":
            await turn.call("slow")
        await anyio.sleep(2)
        return seen

    store, members = new_store(), (edit, report, outer, slow, work)
    await run_until_crash(*members, store=store)
    async with running(*members, store=store) as kernel:
        ending = await resume(kernel)
        assert isinstance(ending, Committed), ending
        assert (ending.result, await kernel.get("k")) == (0, 1)


async def test_equal_parallel_effects_each_happen_once_across_a_crash(together):
    sent = []

    @tool
    async def mail():
        sent.append(len(sent))
        return sent[-1]

    @handler
    async def work(turn):
        results = await together(*(turn.call("mail") for _ in range(5)))
        await anyio.sleep(2)
        return results

    store = new_store()
    await run_until_crash(mail, work, store=store)
    async with running(mail, work, store=store) as kernel:
        assert (await resume(kernel)).result == sent == [0, 1, 2, 3, 4]


async def test_a_conflict_lets_an_effect_in_flight_finish(together):
    sent = []

    @tool
    async def mail(takes: int):
        await anyio.sleep(takes)
        sent.append(takes)

    @handler
    async def work(turn):
        async def second():
            await anyio.sleep(1)
            takes = await turn.state.get("takes", 1)
            await anyio.sleep(2)
            await turn.call("mail", {"takes": takes})

        await together(turn.call("mail", {"takes": 10}), second())

    async with running(mail, work) as kernel:
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(2)
        await kernel.put("takes", 2)
        assert isinstance(await resume(kernel), Committed)
    assert sent == [10, 2]


async def test_when_gather_raises_an_effect_in_flight_finishes_and_other_calls_are_cancelled():
    finished, tries = [], []

    @tool
    async def mail():
        await anyio.sleep(5)
        finished.append("mail")

    @tool(effect="none")
    async def think():
        await anyio.sleep(3)
        finished.append("think")

    @tool(effect="none")
    async def flaky():
        await anyio.sleep(1)
        tries.append(1)
        assert len(tries) > 1

    @handler
    async def work(turn):
        await asyncio.gather(turn.call("mail"), turn.call("think"), turn.call("flaky"))

    async with running(mail, think, flaky, work) as kernel:
        assert isinstance(await resume(kernel), Committed)
    assert finished == ["mail", "think"]


async def test_an_effect_that_is_cancelled_during_its_flush_is_known_not_to_have_begun(together):
    sent, tries = [], []

    @tool
    async def mail():
        await anyio.sleep(1)
        sent.append(1)

    @tool(effect="none")
    async def flaky():
        await anyio.sleep(1)
        tries.append(1)
        assert len(tries) > 1

    @handler
    async def work(turn):
        await together(turn.call("mail"), turn.call("flaky"))

    async with running(mail, flaky, work) as kernel:
        kernel.link.arm("stall after", saving('"mail"'))
        await kernel.send("test.work", session="s", id="m")
        await anyio.sleep(2)
        kernel.link.heal()
        assert (type(await resume(kernel)), sent) == (Committed, [1])


async def test_a_pause_beside_an_effect_does_not_repeat_it(together):
    sent = []

    @tool
    async def send_mail():
        await anyio.sleep(3)
        sent.append(1)
        return "sent"

    @tool(effect="none")
    async def ask_human(turn):
        return await turn.wait("answer")

    @handler
    async def work(turn):
        return await together(turn.call("send_mail"), turn.call("ask_human"))

    store, members = new_store(), (send_mail, ask_human, work)
    async with running(*members, store=store) as kernel:
        assert ((await resume(kernel)).keys, sent) == (["answer"], [1])
    async with running(*members, store=store) as kernel:
        await kernel.put("answer", "yes")
        assert ((await resume(kernel)).result, sent) == (["sent", "yes"], [1])


async def test_each_paused_call_gets_its_own_answer(together):
    ran, keys = [], {}

    @hookimpl
    async def before_call(turn, call):
        keys[call.args["name"]] = key = f"approvals/{call.id}"
        if not await turn.wait(key):
            raise Denied("refused")

    @tool
    async def act(name: str):
        ran.append(name)

    @handler
    async def work(turn):
        return await together(*(outcome(turn.call("act", {"name": name})) for name in "AB"))

    async with running(before_call, act, work) as kernel:
        assert (await resume(kernel)).keys == sorted(keys.values())
        await kernel.put(keys["B"], False)
        assert (await resume(kernel)).keys == [keys["A"]]
        await kernel.put(keys["A"], True)
        assert ((await resume(kernel)).result, ran) == ([None, "denied"], ["A"])


@pytest.mark.parametrize("depth", [0, 2])
async def test_a_stopped_call_gives_up_the_lock_that_a_once_call_beside_it_needs(together, depth):
    lock, ran, seen = asyncio.Lock(), [], []

    @tool
    async def charge():
        await anyio.sleep(1)
        async with lock:
            ran.append("charge")

    @tool(effect="idempotent")
    async def mail():
        ran.append("mail")

    @tool(effect="none")
    async def notify(turn, depth: int):
        if depth:
            return await turn.call("notify", {"depth": depth - 1})
        async with lock:
            await turn.state.get("address")
            await anyio.sleep(2)
            await turn.call("mail")

    @handler
    async def work(turn):
        async def watched():
            try:
                await turn.call("notify", {"depth": depth})
            finally:
                seen.append([*ran])

        await together(turn.call("charge"), watched())

    async with running(charge, mail, notify, work) as kernel:
        await kernel.send("test.work", session="s")
        await anyio.sleep(0.5)
        await kernel.put("address", "new")
        with anyio.fail_after(60):
            await kernel.idle()
        [record] = await kernel.history("s")
    assert (record.status, ran) == ("committed", ["charge", "mail"])
    assert seen[0] == ["charge"]  # the handler heard of the stop only after the charge
