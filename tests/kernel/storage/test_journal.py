import anyio
import pytest

from quiesce import (
    CallError,
    Committed,
    Failed,
    OutcomeUnknown,
    Tool,
    admin,
    handler,
    hookimpl,
    tool,
)
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import logged, new_store, resume, run_until_crash, running, saving


@pytest.fixture
def ran():
    return []


@pytest.fixture
def mail(ran):
    @tool
    async def mail(to: str = "ann"):
        ran.append(to)
        return f"sent {len(ran)}"

    return mail


async def change_during(kernel, key, value):
    """Run the turn, and change a key one second into it."""
    await kernel.send("test.work", session="s", id="m")
    await anyio.sleep(1)
    await kernel.put(key, value)
    return await resume(kernel)


@pytest.mark.parametrize(
    ("effect", "runs", "result"), [("none", 2, "done"), ("idempotent", 2, "done"), ("once", 1, "outcome_unknown")]
)
async def test_a_crash_in_mid_call(effect, runs, result, ran):
    @tool(effect=effect)
    async def slow(turn):
        ran.append(turn.idempotency_key)
        await anyio.sleep(2)
        return "done"

    @handler
    async def work(turn):
        try:
            return await turn.call("slow")
        except OutcomeUnknown as error:
            assert "may still happen" in str(error)
            return error.code

    store = new_store()
    await run_until_crash(slow, work, store=store)
    async with running(slow, work, store=store) as kernel:
        assert (await resume(kernel)).result == result
    assert ran == ran[:1] * runs


@pytest.mark.parametrize(("effect", "flushes"), [("none", 0), ("idempotent", 1), ("once", 2)])
async def test_the_disk_is_waited_for_only_as_the_effect_needs(effect, flushes):
    @tool(effect=effect)
    async def act(): ...

    @handler
    async def work(turn):
        await turn.call("act")

    seen = []
    async with running(act, work) as kernel:
        kernel.link.arm("error before", lambda batch: seen.append(saving('"progress"')(batch)))
        await resume(kernel)
    assert sum(seen) == flushes


async def test_a_call_that_is_entered_again_gets_its_children_from_the_journal(mail, ran):
    @tool(effect="none")
    async def compose(turn):
        results = [await turn.call("mail"), await turn.call("mail")]
        await anyio.sleep(2)
        return results

    @handler
    async def work(turn):
        return [await turn.call("mail"), *await turn.call("compose"), await turn.call("mail")]

    store = new_store()
    await run_until_crash(mail, compose, work, store=store)
    async with running(mail, compose, work, store=store) as kernel:
        assert (await resume(kernel)).result == ["sent 1", "sent 2", "sent 3", "sent 4"]


async def test_what_a_journalled_call_staged_is_staged_again_with_its_time_and_ids(ran):
    @tool
    async def act(turn):
        turn.state.add("n")
        turn.log("note", "acted")
        turn.emit("acted")
        turn.record_usage(cost=1)

    @handler
    async def work(turn):
        ran.append((turn.now(), turn.new_id(), turn.new_id()))
        await turn.call("act")
        await anyio.sleep(2)

    store = new_store()
    await run_until_crash(act, work, store=store)
    async with running(act, work, store=store) as kernel:
        await resume(kernel)
        (record,) = await kernel.history("s")
        assert (await kernel.get("n"), logged(record), len(record.emitted), len(record.usage)) == (1, ["acted"], 1, 1)
    assert ran[0] == ran[1] and ran[0][1] != ran[0][2]


@pytest.mark.parametrize("fault", ["error before", "error after"])
async def test_a_result_that_fails_to_save_is_saved_before_the_turn_goes_on(fault, mail, ran):
    @handler
    async def work(turn):
        await turn.call("mail")
        return b"sent 1" in (await store.ledger.last("session/s")).value

    store = new_store()
    async with running(mail, work, store=store) as kernel:
        kernel.link.arm(fault, saving("sent 1"))
        assert ((await resume(kernel)).result, ran) == (True, ["ann"])


async def test_before_any_effect_only_calls_with_stale_reads_run_again(ran):
    @tool(effect="none")
    async def look(turn, key: str):
        ran.append(key)
        return await turn.state.get(key)

    @handler
    async def work(turn):
        seen = [await turn.call("look", {"key": key}) for key in "ab"]
        await anyio.sleep(2)
        return seen

    async with running(look, work) as kernel:
        assert ((await change_during(kernel, "b", 1)).result, ran) == ([None, 1], ["a", "b", "b"])


async def test_before_any_effect_a_keyed_call_runs_again_only_if_its_arguments_changed(ran):
    @tool(effect="none")
    async def ask(prompt: str):
        ran.append(prompt)

    @handler
    async def work(turn):
        await turn.call("ask", {"prompt": "fixed"}, key="1")
        await turn.call("ask", {"prompt": await turn.state.get("k", "old")}, key="2")
        await anyio.sleep(2)

    async with running(ask, work) as kernel:
        await change_during(kernel, "k", "new")
    assert ran == ["fixed", "old", "new"]


async def test_a_keyed_call_whose_arguments_have_no_json_form_runs_again_and_lets_its_turn_fail(ran):
    async def answer(turn, args):
        ran.append(len(ran))

    @handler(retries=1)
    async def work(turn):
        await turn.invoke(Tool("ask", answer, effect="none", kind="model"), {"odd": object()}, key="1")
        raise ValueError("the real cause")

    async with running(work) as kernel:
        with anyio.fail_after(60):
            ending = await kernel.run("test.work", session="s")
    assert isinstance(ending, Failed) and "the real cause" in ending.error
    assert ran == [0, 1]


async def test_no_effect_starts_on_stale_reads(mail, ran):
    @handler
    async def work(turn):
        to = await turn.state.get("to", "ann")
        await anyio.sleep(2)
        await turn.call("mail", {"to": to})

    async with running(mail, work) as kernel:
        assert isinstance(await change_during(kernel, "to", "bob"), Committed)
    assert ran == ["bob"]


async def test_after_an_effect_the_journal_binds_and_skips_the_hooks(mail, ran):
    hooked = []

    @hookimpl
    def before_call(call):
        hooked.append(call.name)

    def version(prompt):
        @tool(effect="none")
        async def ask(turn, prompt: str):
            return f"{prompt} {await turn.state.get('k')}"

        @handler
        async def work(turn):
            await turn.call("mail", {"to": await turn.call("ask", {"prompt": prompt}, key="step")})
            await anyio.sleep(2)

        return ask, work, mail, before_call

    store = new_store()
    await run_until_crash(*version("old"), store=store)
    async with running(*version("new"), store=store) as kernel:
        await kernel.put("k", 1)
        assert isinstance(await resume(kernel), Committed)
    assert (ran, hooked) == (["old None"], ["ask", "mail"])


async def test_after_an_effect_a_key_that_was_only_read_may_change(mail):
    @handler
    async def work(turn):
        before = await turn.state.get("k", 0)
        await turn.call("mail")
        await anyio.sleep(2)
        return before

    async with running(mail, work) as kernel:
        assert (await change_during(kernel, "k", 1)).result == 0


@pytest.mark.parametrize("read", ["get", "scan"])
async def test_a_handler_that_reads_and_writes_around_an_effect_loses_no_update(read, mail, ran):
    @handler
    async def work(turn):
        count = await turn.state.get("c/n", 0) if read == "get" else (await turn.state.scan("c")).get("c/n", 0)
        await turn.call("mail")
        await anyio.sleep(2)
        turn.state.put("c/n", count + 1)

    async with running(mail, work) as kernel:
        await change_during(kernel, "c/n", 10)
        assert (await kernel.get("c/n"), ran) == (11, ["ann"])


@pytest.mark.parametrize("read", ["get", "scan"])
@pytest.mark.parametrize("acknowledges", [False, True])
async def test_a_key_that_a_binding_call_read_and_wrote_has_changed(read, acknowledges, mail, ran):
    @tool(effect="none")
    async def bump(turn):
        count = await turn.state.get("c/n", 0) if read == "get" else (await turn.state.scan("c")).get("c/n", 0)
        turn.state.put("c/n", count + 1)

    @handler
    async def work(turn):
        if acknowledges:
            turn.acknowledge()
        await turn.call("bump")
        await turn.call("mail")
        await anyio.sleep(2)
        await turn.call("mail", {"to": "bob"})

    async with running(bump, mail, work) as kernel:
        ending = await change_during(kernel, "c/n", 10)
        if acknowledges:
            assert (await kernel.get("c/n"), ran) == (11, ["ann", "bob"])
        else:
            assert '"c/n" has changed' in ending.error and "already started: mail" in ending.error
            assert (await kernel.get("c/n"), ran) == (10, ["ann"])


@pytest.mark.parametrize("then", ["another effect", "returns", "acknowledges"])
async def test_code_that_no_longer_makes_a_performed_effect(then, mail, ran):
    @handler(name="test.work")
    async def old(turn):
        await turn.call("mail")
        await anyio.sleep(2)

    @handler(name="test.work")
    async def new(turn):
        if then == "acknowledges" and turn.divergence:
            turn.acknowledge()
        if then != "returns":
            await turn.call("mail", {"to": "bob"})
        return turn.divergence and turn.divergence.effects

    store = new_store()
    await run_until_crash(mail, old, store=store)
    async with running(mail, new, store=store) as kernel:
        ending = await resume(kernel)
        if then == "acknowledges":
            assert (ending.result, ran) == (["mail"], ["ann", "bob"])
        else:
            assert 'earlier call to "mail"' in ending.error
            assert (ran, [letter.effects for letter in await admin.dead_letters(kernel)]) == (["ann"], [["mail"]])


async def test_an_idempotent_call_that_failed_still_counts_as_started(ran):
    @tool(effect="idempotent", retries=0)
    async def upload(name: str):
        ran.append(name)
        raise TimeoutError

    @handler
    async def work(turn):
        name = await turn.state.get("name", "old")
        turn.state.put("name", name + "!")
        with pytest.raises(CallError):
            await turn.call("upload", {"name": name})
        await anyio.sleep(2)

    async with running(upload, work) as kernel:
        assert 'earlier call to "upload"' in (await change_during(kernel, "name", "new")).error
    assert ran == ["old"]


@pytest.mark.parametrize(("effect", "runs"), [("none", 2), ("idempotent", 2), ("once", 1)])
async def test_a_retry_repeats_only_the_call_that_failed_and_never_a_once_call(effect, runs, mail, ran):
    keys = []

    @tool(effect=effect)
    async def flaky(turn):
        keys.append(turn.idempotency_key)
        assert len(keys) > 1

    @handler
    async def work(turn):
        await turn.call("mail")
        await turn.call("flaky")

    async with running(mail, flaky, work) as kernel:
        assert isinstance(await resume(kernel), Failed if effect == "once" else Committed)
    assert (ran, keys) == (["ann"], keys[:1] * runs)


@pytest.mark.parametrize(("effect", "code"), [("none", "timeout"), ("once", "outcome_unknown")])
async def test_a_tool_that_passes_its_timeout(effect, code):
    @tool(effect=effect, timeout=1)
    async def slow():
        await anyio.sleep(2)

    @handler
    async def work(turn):
        with pytest.raises(CallError) as caught:
            await turn.call("slow")
        return caught.value.code

    async with running(slow, work) as kernel:
        assert (await resume(kernel)).result == code


@pytest.mark.parametrize(
    ("name", "args", "cause"),
    [("mial", {}, 'Did you mean "mail"'), ("mail", {"to": 1}, "invalid arguments"), ("mail", [1], "not called"),
     ("forever", {}, "32 calls deep")],
)  # fmt: skip
async def test_a_call_that_cannot_be_made_says_why(name, args, cause, mail, ran):
    @tool(effect="none")
    async def forever(turn):
        await turn.call("forever")

    @handler
    async def work(turn):
        await turn.call(name, args)

    async with running(mail, forever, work) as kernel:
        assert cause in (await resume(kernel)).error
    assert ran == []
