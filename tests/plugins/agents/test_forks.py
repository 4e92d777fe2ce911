"""Going on from a step, with default settings and no recording."""

import asyncio
import json
from collections import Counter

import anyio
import msgspec
import pytest

from quiesce import CallError, InvalidInput, Permanent, Turn, admin, tool
from quiesce.adapters import host
from quiesce.contracts.compaction import COMPACTION
from quiesce.contracts.messages import ToolCall
from quiesce.contracts.prefetch import READ_AHEAD
from quiesce.shared.spenders import by_spender
from tests.kernel import rig as bare
from tests.kernel.rig import new_store
from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.plugins.adapters.test_history import Toy
from tests.plugins.agents.test_sessions import ledger  # noqa: F401
from tests.plugins.command import command  # noqa: F401
from tests.plugins.context.rig import calling, check_valid, results
from tests.plugins.rig import desk, running
from tests.support import kernel_with, scripted


class Shop:
    """Its model gives the replies that it is told to, and raises one that is an error."""

    def __init__(self):
        self.done = Counter()
        self.replies = []
        self.requests = []

        @tool(effect="none")
        async def find(order: str, padding: int = 0) -> str:
            self.done["find"] += 1
            return f"{order} is paid" + "." * padding

        @tool
        async def refund(order: str, euros: int = 5) -> str:
            self.done[order] += 1
            if order == "lost":
                raise TimeoutError
            if order == "closed":
                raise CallError("it is closed", retry=False)
            return f"refund {self.done[order]} of {order}"

        @tool(effect="none")
        async def credit(turn: Turn) -> str:
            turn.state.add("credits")
            return "credited"

        @tool
        async def book(turn: Turn) -> str:
            turn.undo("refund", {"order": "booking"})
            return "booked"

        self.tools = find, refund, credit, book

    async def __call__(self, request):
        if request.isolated:
            self.done["summary"] += 1
            return "A summary."
        check_valid(request)
        self.requests.append(request)
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        return await reply() if callable(reply) else reply

    def open(self, *members, **config):
        return running(*self.tools, *members, model=self, **config)

    async def run(self, kernel, *replies, session="s", prompt="Help", agent="default", **options):
        self.replies = [*replies]
        return await kernel.run(f"agent:{agent}", prompt, session=session, **options)

    async def fork(self, kernel, step, *replies, session="s", new="t", **options):
        self.replies = [*replies]
        await admin.fork_session(kernel, session, new, step=step, **options)
        await kernel.idle()
        record = (await kernel.history(new))[-1]
        assert (record.status, record.error, self.replies) == ("committed", None, [])
        return record

    @property
    def told(self):
        return [result.content for result in results(self.requests[-1])]


FIND = calling("find", order="A")
REFUND = calling("refund", order="A")


@pytest.fixture
def shop():
    return Shop()


async def effects(kernel, step, session="s", **options):
    plan = await admin.plan_fork(kernel, session, step=step, **options)
    return [(effect.name, effect.arguments) for effect in plan.effects]


@pytest.mark.parametrize("step", [1, 2, 3, 4])
async def test_from_any_step_the_model_is_asked_what_it_was_and_nothing_is_done_or_paid_twice(shop, step):
    replies = [FIND, [*REFUND, *calling("credit"), *calling("refund", order="B")], calling("credit"), "Done."]
    async with shop.open() as kernel:
        await shop.run(kernel, "Hello.", scope="ann")
        await shop.run(kernel, *replies)
        original = shop.requests[step:]
        await shop.run(kernel, "A later turn.")
        shop.requests.clear()
        record = await shop.fork(kernel, step, *replies[step - 1 :], turn=2)
        assert shop.requests == original
        assert (shop.done["A"], shop.done["B"], await kernel.get("credits")) == (1, 1, 2)
        assert shop.done["find"] == (2 if step == 1 else 1)
        assert (record.number, record.scope, len(record.usage)) == (2, "ann", 5 - step)
        await shop.run(kernel, "Bye.", session="t")
        assert shop.requests[-1].messages[:-2] == original[-1].messages


async def test_it_goes_on_with_todays_instructions_and_a_corrected_result(shop):
    store = new_store()
    async with shop.open(store=store) as kernel:
        await shop.run(kernel, FIND, REFUND, "Wrong.")
    async with shop.open(store=store, agents={"default": {"instructions": "Be right."}}) as kernel:
        record = await shop.fork(kernel, 3, "Right.", results={"find": "A is unpaid"})
        assert (shop.requests[-1].instructions, record.result["text"]) == ("Be right.", "Right.")
        assert shop.told == ["A is unpaid", "refund 1 of A"]
        assert "A is paid" in str((await kernel.history("s"))[0].log)


async def test_a_result_is_corrected_though_each_step_has_used_its_id(shop):
    async with shop.open() as kernel:
        await shop.run(kernel, *([ToolCall("same", "find", {"order": order})] for order in "AB"), "Wrong.")
        with pytest.raises(InvalidInput, match=r"same@1 \(find\), same@2"):
            await effects(kernel, 3, results={"same": "unpaid"})
        await shop.fork(kernel, 3, "Right.", results={"same@2": "B is unpaid"})
        assert shop.told == ["A is paid", "B is unpaid"]


async def test_a_record_answers_once_however_the_call_is_spelt_unless_it_is_to_be_repeated(shop):
    async with shop.open() as kernel:
        await shop.run(kernel, FIND, REFUND, "Done.")
        assert await effects(kernel, 1) == [("refund", {"order": "A"})]
        assert await effects(kernel, 3) == []
        await shop.fork(kernel, 2, calling("refund", euros="5", order="A"), calling("refund", order="B"), REFUND, "Ok")
        assert shop.told[1:] == ["refund 1 of A", "refund 1 of B", "refund 2 of A"]
        await shop.fork(kernel, 2, REFUND, "Ok", new="u", repeat=["refund"])
        assert shop.told[1:] == ["refund 3 of A"]


@pytest.mark.parametrize(("order", "runs"), [("lost", 1), ("closed", 2)])
async def test_an_effect_that_failed_runs_again_only_if_it_surely_did_not_happen(shop, order, runs):
    async with shop.open() as kernel:
        await shop.run(kernel, calling("refund", order=order), "Sorry.")
        await shop.fork(kernel, 1, calling("refund", order=order), "Sorry.")
        assert shop.done[order] == runs


@pytest.mark.parametrize("approved", [True, False])
async def test_what_was_approved_is_not_asked_again_and_what_was_denied_is(shop, approved):
    async with shop.open(permissions={"ask": ["refund"]}) as kernel:
        await shop.run(kernel, REFUND, "Done.")
        [question] = await desk(kernel).pending()
        await desk(kernel).answer(question.id, approved, by="ann")
        await kernel.idle()
        shop.replies = [REFUND, "Done."]
        await admin.fork_session(kernel, "s", "t", step=1)
        await kernel.idle()
        assert [each.session for each in await desk(kernel).pending()] == ([] if approved else ["t"])
        assert shop.done["A"] == approved


async def test_after_a_hand_off_the_successor_goes_on_and_pays(shop):
    agents = {"default": {"handoffs": ["billing"], "instructions": "Greet."}, "billing": {"instructions": "Bill."}}
    async with shop.open(agents=agents) as kernel:
        await shop.run(kernel, calling("transfer_to_billing"), REFUND, "Done.")
        record = await shop.fork(kernel, 2, REFUND, "Again.")
        assert (shop.requests[-1].instructions, record.result["agent"], shop.done["A"]) == ("Bill.", "billing", 1)
        assert [entry.kind for entry in record.log].count("handoff") == 1
        assert [*by_spender(record.handler, record.usage)] == ["agent:billing"]
        await shop.fork(kernel, 1, calling("transfer_to_billing"), REFUND, "Again.", new="u")
        assert (shop.requests[-3].instructions, shop.done["A"]) == ("Greet.", 1)


async def test_a_compaction_is_kept_unless_it_tells_of_a_result_that_is_corrected(shop):
    long = [[ToolCall(f"c{at}", "find", {"order": f"O{at}", "padding": 9000})] for at in range(5)]
    async with shop.open(plugin={"compaction": {"budget": 6000, "keep": 2}}) as kernel:
        await shop.run(kernel, *long, "Done.")
        assert COMPACTION in [entry.kind for entry in (await kernel.history("s"))[0].log]
        last = shop.requests[-1]
        summaries = shop.done["summary"]
        await shop.fork(kernel, 6, "Again.")
        assert (shop.requests[-1], shop.done["summary"]) == (last, summaries)
        plan = await admin.plan_fork(kernel, "s", step=6, results={"c0": "O0 is unpaid"})
        assert "O0 is paid" not in msgspec.json.encode(plan.options).decode()


async def test_a_handle_from_before_the_step_outlives_the_original_and_an_erasure_takes_the_fork(shop):
    async with shop.open() as kernel:
        await shop.run(kernel, calling("find", order="A", padding=20_000), "Done.", scope="ann")
        handle = shop.told[0].split()[2].rstrip(":")
        await shop.fork(kernel, 2, "Again.")
        await admin.delete_session(kernel, "s")
        await shop.run(kernel, calling("read_result", handle=handle), "Read.", session="t")
        assert "A is paid" in shop.told[-1]
        await admin.erase(kernel, "ann")
        assert await kernel.sessions() == []


async def test_a_subagents_effects_are_not_repeated_even_if_it_is_asked_in_other_words(shop):
    config = {"agents": {"default": {}, "clerk": {}}, "plugin": {"children": {"agents": {"clerk": "Refunds."}}}}
    ask = calling("ask_clerk", prompt="Refund A")
    async with shop.open(**config) as kernel:
        await shop.run(kernel, ask, REFUND, "Refunded.", "Done.")
        assert await effects(kernel, 1) == [("ask_clerk", {"prompt": "Refund A"}), ("refund", {"order": "A"})]
        await shop.fork(kernel, 1, ask, "Again.")
        await shop.fork(kernel, 1, calling("ask_clerk", prompt="Pay A back"), REFUND, "Paid.", "Again.", new="u")
        assert (shop.told, shop.done["A"]) == (["Paid."], 1)
        [(child, _)] = (await kernel.history("s"))[0].children
        with pytest.raises(InvalidInput, match="fork the parent"):
            await effects(kernel, 1, child)


def program(code):
    return calling("compose", code=code)


PAYS = program('await credit()\nawait refund(order="A")')


async def test_a_program_repeats_no_effect_whichever_turn_wrote_it(shop):
    async with kernel_with(*shop.tools, config=scripted(shop)) as kernel:
        await shop.run(kernel, PAYS, "Done.")
        assert (await effects(kernel, 1))[1:] == [("credit", {}), ("refund", {"order": "A"})]
        await shop.fork(kernel, 1, PAYS, REFUND, "Again.")
        assert shop.told == ["refund 1 of A"] * 2
        reworded = program('[await refund(order="A", euros=5), await credit(), await refund(order="C")]')
        await shop.fork(kernel, 1, reworded, "Again.", new="u")
        assert json.loads(shop.told[0]) == ["refund 1 of A", "credited", "refund 1 of C"]
        await shop.run(kernel, calling("refund", order="B"), "Done.", session="b")
        twice = program('[await refund(order="B"), await refund(order="B")]')
        await shop.fork(kernel, 1, twice, "Again.", session="b", new="c")
        assert json.loads(shop.told[0]) == ["refund 1 of B", "refund 2 of B"]
        assert (shop.done["A"], await kernel.get("credits")) == (1, 1)


async def test_a_program_that_failed_has_made_its_effects_and_lost_its_writes(shop):
    failing = program('await credit()\nawait refund(order="A")\nawait refund(order="lost")')
    async with kernel_with(*shop.tools, config=scripted(shop)) as kernel:
        await shop.run(kernel, failing, "Sorry.")
        await shop.fork(kernel, 1, PAYS, calling("refund", order="lost"), "Again.")
        assert shop.told[0] == "refund 1 of A" and "outcome unknown" in shop.told[1]
        assert (shop.done["A"], shop.done["lost"], await kernel.get("credits")) == (1, 1, 1)


async def test_a_program_before_the_step_is_no_record_but_a_fork_of_the_fork_knows_it(shop):
    async with kernel_with(*shop.tools, config=scripted(shop)) as kernel:
        await shop.run(kernel, PAYS, program('await refund(order="B")'), "Done.")
        assert (await effects(kernel, 2))[1:] == [("refund", {"order": "B"})]
        await shop.fork(kernel, 3, "Again.")
        await shop.fork(kernel, 1, REFUND, calling("refund", order="B"), "Once more.", session="t", new="u")
        assert shop.done == {"A": 1, "B": 1}


async def test_a_program_s_call_that_is_too_large_to_keep_is_refused(shop):
    large = 'await refund(order="A" * 40_000)'
    async with kernel_with(*shop.tools, config=scripted(shop)) as kernel:
        await shop.run(kernel, program(f"{large}\n1"), "Done.")
        await shop.fork(kernel, 1, program(f"{large}\n2"), "Again.")
        assert "--repeat refund" in shop.told[0] and shop.done.total() == 1


async def test_to_repeat_an_effect_runs_the_program_or_the_subagent_that_made_it(shop):
    config = {"agents": {"default": {}, "clerk": {}}, "plugin": {"children": {"agents": {"clerk": "Refunds."}}}}
    replies = calling("ask_clerk", prompt="Refund A"), PAYS, "Refunded.", "Done."
    async with kernel_with(*shop.tools, config=scripted(shop) | config) as kernel:
        await shop.run(kernel, *replies, through_waits=True)
        await shop.fork(kernel, 1, *replies, repeat=["refund"])
        assert (shop.done["A"], await kernel.get("credits")) == (2, 1)


async def test_a_saved_program_runs_again_for_an_effect_that_is_to_be_repeated(shop):
    code = 'async def pay(order: str) -> str:\n    """Pays."""\n    return await refund(order=order)'
    async with kernel_with(*shop.tools, config=scripted(shop)) as kernel:
        await shop.run(kernel, calling("save_program", code=code), "Saved.", session="z", scope="ann")
        await shop.run(kernel, calling("pay", order="A"), "Done.", scope="ann")
        await shop.fork(kernel, 1, REFUND, "Again.")
        await shop.fork(kernel, 1, calling("pay", order="A"), "Again.", new="u", repeat=["refund"])
        assert (shop.told, shop.done["A"]) == (["refund 2 of A"], 2)


async def test_an_effect_inside_a_tool_is_known_by_a_digest_and_not_repeated(shop):
    @tool(effect="none")
    async def settle(turn: Turn, note: str) -> None:
        await turn.call("refund", {"order": "A", "euros": 5})
        await turn.call("refund", {"order": "a secret"})

    async with shop.open(settle) as kernel:
        await shop.run(kernel, calling("settle", note="x"), "Done.")
        assert "secret" not in str(await kernel.history("s"))
        await shop.fork(kernel, 1, REFUND, calling("settle", note="y"), calling("refund", order="B"), "Again.")
        assert ["--repeat refund" in told for told in shop.told] == [True, True, False]
        await shop.fork(kernel, 1, calling("settle", note="x"), "Again.", new="u", repeat=["settle"])
        assert shop.done["A"] == 2


async def test_the_effects_of_later_turns_count_though_one_has_not_ended_or_was_undone(shop):
    async with shop.open(permissions={"ask": ["find"]}) as kernel:
        await shop.run(kernel, "I forgot.")
        await shop.run(kernel, REFUND, "Now I have.")
        await shop.run(kernel, calling("book"), Permanent("no"))
        await shop.run(kernel, calling("refund", order="B"), FIND)
        await shop.fork(kernel, 1, REFUND, calling("refund", order="B"), calling("book"), "Done.", turn=1)
        assert shop.told[:2] == ["refund 1 of A", "refund 1 of B"] and "then undone" in shop.told[2]
        await kernel.run("call", {"tool": "refund", "args": {"order": "C"}}, session="t")
        await shop.fork(kernel, 4, calling("refund", order="C"), "Done.", session="t", new="u", turn=1)
        assert "--repeat refund" in shop.told[-1]
        assert shop.done == {"A": 1, "B": 1, "C": 1, "booking": 1}


async def test_the_effects_of_a_background_job_count_while_it_waits(shop):
    def model(request):
        told = results(request)
        if request.instructions == "Clerk.":
            return FIND if told else REFUND
        return "Started." if told else calling("ask_clerk", prompt="Refund A", background=True)

    agents = {"default": {}, "clerk": {"instructions": "Clerk."}}
    config = {
        "agents": agents,
        "plugin": {"children": {"agents": {"clerk": "Pays."}}},
        "permissions": {"ask": ["find"]},
    }
    async with running(*shop.tools, model=model, **config) as kernel:
        await kernel.run("agent:default", "Help", session="s")
        await kernel.idle()
        assert (await effects(kernel, 1))[1:] == [("refund", {"order": "A"})]


async def test_a_fork_of_a_fork_knows_what_each_turn_before_it_made(shop):
    both = [*REFUND, *calling("refund", order="B"), *calling("refund", order="C")]
    async with shop.open() as kernel:
        await shop.run(kernel, REFUND, calling("refund", order="B"), "Done.")
        await shop.fork(kernel, 2, calling("refund", order="C"), "Again.")
        await admin.delete_session(kernel, "s")
        await shop.fork(kernel, 1, both, "Once more.", session="t", new="u")
        await admin.fork_session(kernel, "u", "copy")
        await shop.fork(kernel, 1, both, "From a copy.", session="copy", new="v")
        await admin.delete_session(kernel, "u")
        await shop.fork(kernel, 1, both, "From a copy alone.", session="copy", new="w")
        assert shop.done == {"A": 1, "B": 1, "C": 1}


async def test_a_forked_turn_whose_worker_stops_resumes_and_repeats_nothing(shop):
    store = new_store()
    stalled = anyio.Event()

    async def stall():
        stalled.set()
        await anyio.sleep_forever()

    async with shop.open(store=store, worker={"drain": 0.01}) as kernel:
        await shop.run(kernel, FIND, REFUND, "Done.")
        shop.replies = [REFUND, calling("refund", order="B"), stall, "Again."]
        await admin.fork_session(kernel, "s", "t", step=2)
        await stalled.wait()
    async with shop.open(store=store) as kernel:
        await kernel.idle()
        assert (await kernel.history("t"))[0].result["text"] == "Again."
        assert shop.told == ["A is paid", "refund 1 of A", "refund 1 of B"]
        assert shop.done == {"find": 1, "A": 1, "B": 1}


async def test_a_failed_turn_goes_on_only_from_where_its_log_is_still_true(shop):
    async with shop.open() as kernel:
        await shop.run(kernel, REFUND, calling("credit"), Permanent("no"))
        with pytest.raises(InvalidInput, match='what "credit" staged in step 2 is gone'):
            await effects(kernel, 3)
        await shop.fork(kernel, 2, calling("credit"), "Done.")
        assert (await kernel.get("credits"), shop.done["A"]) == (1, 1)
        await shop.run(kernel, calling("book"), Permanent("no"), session="undone")
        for step, why in ((2, "Go on from step 1"), (1, "--repeat book")):
            with pytest.raises(InvalidInput, match=why):
                await effects(kernel, step, "undone")


async def test_the_retry_of_a_dead_letter_is_forked_without_its_failed_telling(shop):
    async with shop.open() as kernel:
        await shop.run(kernel, REFUND, Permanent("no"), "Done.")
        [letter] = await admin.dead_letters(kernel)
        await admin.retry_dead_letter(kernel, letter.id)
        await kernel.idle()
        last = shop.requests[-1]
        with pytest.raises(InvalidInput, match="was retried as turn 2"):
            await effects(kernel, 1, turn=1)
        await shop.fork(kernel, 2, "Again.")
        assert shop.requests[-1] == last


async def test_the_replies_of_an_imported_history_are_no_steps(shop):
    history = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    async with shop.open() as kernel:
        await shop.run(kernel, "Done.", prompt=history)
        await shop.fork(kernel, 1, "Again.")
        assert shop.requests[0] == shop.requests[1]


async def test_a_turn_for_an_event_goes_on_with_its_prompt_and_reads_under_a_budget_or_a_limit_run_again(shop):
    config = {
        "triggers": [{"subject": "orders.late", "session": "s", "prompt": "Look at {data}"}],
        "budgets": {"session": {"calls": 3}},
        "limits": [{"tool": "find", "concurrency": 1}],
    }
    async with shop.open(**config) as kernel:
        shop.replies = [FIND, "Done."]
        await kernel.emit("orders.late", "A")
        await kernel.idle()
        await shop.fork(kernel, 1, FIND, "Again.")
        assert (shop.requests[2:], shop.done["find"]) == (shop.requests[:2], 2)


async def test_what_was_read_ahead_before_the_step_is_kept_and_not_read_again(shop):
    orders = ("first", "second")
    agent = {"prefetch": True, "instructions": "Find the first and the second."}

    def model(request):
        shop.requests.append(request)
        told = str(results(request))
        return next((calling("find", order=order) for order in orders if f"{order} is paid" not in told), "Done.")

    async with running(*shop.tools, model=model, agents={"default": agent}) as kernel:
        for number in range(4):
            await kernel.run("agent:default", "Help", session=f"s{number}")
        assert READ_AHEAD in [entry.kind for entry in (await kernel.history("s3"))[0].log]
        reads = shop.done["find"]
        await shop.fork(kernel, 2, session="s3")
        assert (shop.requests[-1], shop.done["find"]) == (shop.requests[-2], reads)


async def test_on_a_real_ledger_one_of_two_forks_takes_a_name_even_one_that_was_deleted(shop, ledger):  # noqa: F811
    async with kernel_with(*shop.tools, config=ledger | scripted(shop)) as kernel:
        await shop.run(kernel, REFUND, "Done.")
        for _ in range(2):
            shop.replies = [REFUND, "Again."]
            forks = [admin.fork_session(kernel, "s", "t", step=1) for _ in range(2)]
            outcomes = await asyncio.gather(*forks, return_exceptions=True)
            await kernel.idle()
            assert sorted(isinstance(each, InvalidInput) for each in outcomes) == [False, True]
            assert [turn.result["text"] for turn in await kernel.history("t")] == ["Again."]
            await admin.delete_session(kernel, "t")
        assert shop.done["A"] == 1


guest = host(Toy(), "guest", {}, ("deps", None))


async def test_a_hosted_agent_refuses_a_fork_from_a_kernel_that_could_not_tell(shop):
    store = new_store()
    async with shop.open(guest, store=store) as worker, bare.running(store=store, role="client") as client:
        await worker.run("agent:guest", "Hi", session="s")
        await admin.fork_session(client, "s", "t", step=1)
        await worker.idle()
        assert 'agent "guest" runs in another framework' in (await worker.history("t"))[0].error


async def test_what_cannot_be_forked_is_refused_by_name_and_leaves_no_session(shop):
    async with shop.open(guest, agents={"default": {}}) as kernel:
        await shop.run(kernel, [*FIND, *FIND], REFUND, "Done.")
        await shop.run(kernel, "Hi.", session="hosted", agent="guest")
        await kernel.run("call", {"tool": "find", "args": {"order": "A"}}, session="plain")
        for session, options, why in [
            ("s", {"step": 0}, "counted from 1"),
            ("s", {"step": 4}, "no step 4: it asked its model 3 times"),
            ("s", {"step": 1, "turn": 2}, "1 finished"),
            ("s", {"step": 2, "results": {"find": "x"}}, "several calls"),
            ("s", {"step": 2, "results": {"refund": "x"}}, "no call before step 2"),
            ("s", {"step": 2, "repeat": ["refnud"]}, 'Did you mean "refund"'),
            ("s", {"repeat": ["refund"]}, "from a step"),
            ("hosted", {"step": 1}, 'agent "guest" runs in another framework'),
            ("plain", {"step": 1}, 'the handler "call"'),
        ]:
            with pytest.raises(InvalidInput, match=why):
                await admin.fork_session(kernel, session, "t", **options)
        assert "t" not in await kernel.sessions()
        await shop.fork(kernel, 3, "Again.")
        with pytest.raises(InvalidInput, match="already a session"):
            await admin.fork_session(kernel, "s", "t", step=1)


PROJECT = """
plugins = ["pay.py"]
[models.default]
backend = "scripted"
steps = [{ calls = [{ name = "pay" }] }, { text = "Said: $result" }]
"""
PAY = "from quiesce import tool\n@tool\ndef pay() -> str:\n    return str(open('paid', 'a').write('x'))\n"


def test_the_command_shows_the_effects_and_runs_the_turn_if_no_worker_does(command, tmp_path):  # noqa: F811
    (tmp_path / "quiesce.toml").write_text(PROJECT)
    (tmp_path / "pay.py").write_text(PAY)
    command("run", "Go", "--session", "s")
    shown = command("sessions", "fork", "s", "t", "--turn", 1, "--step", 1, "--dry-run").stdout
    assert "pay {}: answered from the record" in shown
    assert command("sessions", "fork", "s", "t", "--turn", 1, "--step", 1).stdout.endswith("Said: 1\n")
    forked = command("sessions", "fork", "s", "u", "--step", 2, "--result", "pay=a=b", "--json").stdout
    assert json.loads(forked)["ending"]["result"]["text"] == "Said: a=b"
    assert (tmp_path / "paid").read_text() == "x"
