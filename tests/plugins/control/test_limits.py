import asyncio
import logging
import threading
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from itertools import pairwise
from random import Random

import anyio
import pytest

from quiesce import CallError, Committed, Event, InvalidInput, Kernel, PluginError, Turn, admin, handler, provide, tool
from quiesce.contracts.messages import Message, Text, ToolCall
from quiesce.contracts.model import Backend, Reply
from quiesce.testing._faults import FaultyLink
from quiesce_plugins.control.limits._bucket import Claim
from quiesce_plugins.control.limits._limit import Limit
from quiesce_plugins.control.limits._queues import Queues
from tests.kernel.rig import INSTALLED, distant, new_store, saving
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.plugins.rig import desk, running
from tests.support import plugin

ONLY_LIMITS = [name for name in INSTALLED if name != "shared-limits"]


class Gauge:
    """What the world outside sees."""

    def __init__(self):
        self.now, self.peak, self.starts = Counter(), Counter(), []

    @contextmanager
    def inside(self, name, *keys):
        self.starts.append((anyio.current_time(), name))
        self.now.update(["all", *keys])
        self.peak |= self.now
        try:
            yield
        finally:
            self.now.subtract(["all", *keys])

    def most_within(self, seconds):
        times = [time for time, _ in self.starts]
        return max(sum(start <= time < start + seconds for time in times) for start in times)


@pytest.fixture
def gauge():
    return Gauge()


@pytest.fixture
def crm(gauge):
    @tool(effect="idempotent")
    async def crm(n: int, account: str = "main", seconds: float = 1) -> None:
        with gauge.inside(n, account):
            await anyio.sleep(seconds)

    return crm


@handler
async def work(turn: Turn, event: Event):
    await turn.call("crm", event.data)


@asynccontextmanager
async def worker(store, limits, *members, **settings):
    config = {"disabled": ONLY_LIMITS, "limits": limits, "worker": settings}
    with anyio.fail_after(3000), anyio.CancelScope() as life:
        link = FaultyLink(store, life.cancel)
        async with Kernel(config, plugins=[plugin(*members)], driver=link.driver, clock=anyio.current_time) as kernel:
            kernel.link = link
            yield kernel


@asynccontextmanager
async def two_workers(limits, *members, **settings):
    store = new_store()
    async with worker(store, limits, *members, **settings) as kernel, worker(store, limits, *members, **settings):
        yield kernel


async def test_two_workers_share_a_limit_in_order_and_leave_nothing_behind(crm, gauge):
    async with two_workers([{"tool": "crm", "concurrency": 3}], work, crm, concurrency=5) as kernel:
        for n in range(30):
            await kernel.send("test.work", {"n": n})
            await anyio.sleep(0.01)
        await kernel.idle()
        assert gauge.peak["all"] == 3 and anyio.current_time() < 11.5
        assert [n for _, n in gauge.starts] == [*range(30)]
        await anyio.sleep(3)
        assert not await kernel.scan()


async def test_a_held_turn_takes_no_slot_is_named_and_is_no_ending_for_its_caller(crm, caplog):
    @handler
    async def quick(): ...

    async with worker(new_store(), [{"tool": "c*", "concurrency": 1}], work, crm, quick, concurrency=2) as kernel:
        held = [asyncio.ensure_future(kernel.run("test.work", {"n": n}, session=f"s{n}")) for n in range(6)]
        await anyio.sleep(0.5)
        await kernel.run("test.quick")
        assert anyio.current_time() < 0.6 and (await admin.session_status(kernel, "s5")).state == "waiting"
        assert all(isinstance(ending, Committed) for ending in await asyncio.gather(*held))
    assert 'session "s1" is held by the limit "tool c*"' in caplog.text


@pytest.mark.parametrize("key", ["args.account", "{data.account}"])
async def test_a_limit_by_key_and_one_for_all_hold_together_at_a_cost_that_is_linear(crm, gauge, key):
    runs = []

    @handler
    async def work(turn: Turn, event: Event):
        runs.append(1)
        await turn.call("crm", event.data)

    limits = [{"tool": "crm", "concurrency": 3}, {"tool": "crm", "key": key, "concurrency": 2}]
    async with two_workers(limits, work, crm) as kernel:
        for n, account in enumerate("a" * 40 + "bc" * 4):
            await kernel.send("test.work", {"n": n, "account": account})
        await kernel.idle()
    assert (gauge.peak["all"], gauge.peak["a"], len(gauge.starts)) == (3, 2, 48) and len(runs) < 48 * 3
    assert max(time for time, n in gauge.starts if n >= 40) < 8  # the flood from "a" is not ahead of them


async def test_the_permits_of_a_dead_worker_come_back_and_those_of_a_slow_call_do_not(crm, gauge, caplog):
    store, limits = new_store(), [{"tool": "crm", "concurrency": 2}]
    async with worker(store, limits, work, crm) as doomed:
        for n in range(5):
            await doomed.send("test.work", {"n": n, "seconds": 60})
        await anyio.sleep(1)
        doomed.link.crash()
        await anyio.sleep_forever()
    async with worker(store, limits, work, crm) as kernel, worker(store, limits):
        await kernel.idle()
        assert gauge.peak["all"] == 2 and len(gauge.starts) == 7 and gauge.starts[2][0] < 15
    assert caplog.text.count("takes back 2 permits") in (1, 2)


async def test_a_turn_whose_worker_dies_just_as_it_is_let_through_goes_on_with_the_lease(crm, gauge):
    store, limits = new_store(), [{"tool": "crm", "concurrency": 1}]
    async with worker(store, limits, work, crm) as doomed:
        for n in range(2):
            await doomed.send("test.work", {"n": n})
        await anyio.sleep(0.5)
        doomed.link.arm("crash before", saving('"done":false'))
        await anyio.sleep_forever()
    async with worker(store, limits, work, crm) as kernel:
        await kernel.idle()
    assert len(gauge.starts) == 2 and anyio.current_time() < 20


async def test_a_ledger_that_fails_for_everyone_costs_no_permit(crm, gauge, caplog):
    store, limits = new_store(), [{"tool": "crm", "concurrency": 1}]
    async with worker(store, limits, work, crm, lease=5) as one, worker(store, limits, lease=5) as other:
        for n in range(2):
            await one.send("test.work", {"n": n, "seconds": 60})
        await anyio.sleep(2)
        one.link.stalled = other.link.stalled = True
        await anyio.sleep(30)
        other.link.heal()
        await anyio.sleep(1)
        one.link.heal()
        await one.idle()
    assert gauge.peak["all"] == 1 and "takes back" not in caplog.text


async def test_a_rate_allows_a_burst_and_is_passed_in_no_window(crm, gauge):
    async with two_workers([{"tool": "crm", "rate": 5, "per": 2}], work, crm) as kernel:
        for n in range(22):
            await kernel.send("test.work", {"n": n, "seconds": 0})
        await kernel.idle()
        assert gauge.most_within(2) == gauge.most_within(0.1) == 5 and len(gauge.starts) == 22
        assert anyio.current_time() < 9
        await anyio.sleep(60)
        assert not await kernel.scan()


async def test_cancelled_turns_give_up_their_permits_and_their_places_at_once(crm, gauge):
    async with worker(new_store(), [{"tool": "crm", "concurrency": 1}], work, crm) as kernel:
        for n in range(60):
            await kernel.send("test.work", {"n": n, "seconds": 100}, session=f"s{n}")
        await anyio.sleep(1)
        for n in range(58, -1, -1):
            await kernel.cancel(f"s{n}")
        await anyio.sleep(1)
        assert [n for _, n in gauge.starts] == [0, 59]


@pytest.mark.parametrize("effect", ["none", "once"])
async def test_the_parallel_calls_of_one_turn_go_on_without_a_rerun(crm, gauge, effect):
    runs = []

    @tool(effect=effect)
    async def many(turn: Turn) -> None:
        await asyncio.gather(*(turn.call("crm", {"n": n}) for n in range(8)))

    @handler
    async def work(turn: Turn):
        runs.append(1)
        await asyncio.gather(turn.call("many"), anyio.sleep(20))

    async with worker(new_store(), [{"tool": "crm", "concurrency": 2}], work, crm, many) as kernel:
        assert isinstance(await kernel.run("test.work"), Committed)
    assert (gauge.peak["all"], len(runs), len(gauge.starts)) == (2, 1, 8) and gauge.starts[-1][0] < 3.5


async def test_a_call_shares_the_permit_of_the_one_that_makes_it(crm):
    @tool(effect="none")
    async def crm_sync(turn: Turn) -> None:
        await turn.call("crm", {"n": 1})

    @handler
    async def work(turn: Turn):
        await turn.call("crm_sync")

    async with worker(new_store(), [{"tool": "crm*", "concurrency": 1}], work, crm, crm_sync) as kernel:
        assert isinstance(await kernel.run("test.work"), Committed) and anyio.current_time() < 2


async def test_a_handler_holds_its_permit_only_while_it_runs_and_is_counted_once(gauge):
    @handler
    async def work(turn: Turn):
        with gauge.inside("start" if turn.now() > anyio.current_time() - 1 else "resume", turn.scope):
            await anyio.sleep(0.5)
        await turn.sleep(10)

    limits = [{"handler": "test.work", "key": "scope", "concurrency": 1}, {"handler": "test.*", "rate": 6}]
    async with two_workers(limits, work) as kernel:
        for scope in "ab" * 3:
            await kernel.send("test.work", scope=scope)
        await anyio.sleep(15)
        assert await admin.backlog(kernel) == 0 and gauge.peak == {"all": 2, "a": 1, "b": 1}
        await kernel.run("test.work")
        assert gauge.starts[-1][0] > 60


async def test_a_queue_costs_each_turn_the_same_however_long_it_is(crm):
    async def operations_a_turn(turns):
        store = distant(new_store(), 0)
        async with worker(store, [{"tool": "crm", "concurrency": 5}], work, crm) as kernel:
            for n in range(turns):
                await kernel.send("test.work", {"n": n, "seconds": 0.2})
            await kernel.idle()
        return (store.services[Counter]["get"] + store.services[Counter]["commit"]) / turns

    assert await operations_a_turn(200) < 1.3 * await operations_a_turn(40)


async def test_a_thread_that_outlives_its_call_keeps_the_permit():
    release, started, turns = threading.Event(), [], []

    @tool(effect="idempotent")
    def crm(turn: Turn, n: int) -> None:
        turns.append(turn)
        started.append((n, release.is_set()))
        release.wait(5)

    async with worker(new_store(), [{"tool": "crm", "concurrency": 1}], work, crm) as kernel:
        await kernel.send("test.work", {"n": 0}, session="s")
        while not started:
            await anyio.sleep(0)
        await kernel.cancel("s")
        await kernel.send("test.work", {"n": 1})
        await anyio.sleep(10)
        release.set()
        while turns[0].in_thread:  # virtual time would not wait for a thread that has been abandoned
            await anyio.sleep(0)
        await kernel.idle()
    assert started == [(0, False), (1, True)]


async def test_a_call_takes_no_permit_while_it_awaits_approval_and_a_budget_counts_a_held_one_once(crm):
    config = {
        "limits": [{"tool": "crm", "concurrency": 1}],
        "permissions": {"ask": [{"tool": "crm", "when": "args.n == 0"}]},
        "budgets": {"turn": {"calls": 1}},
    }
    async with running(work, crm, **config) as kernel:
        endings = await asyncio.gather(*(kernel.run("test.work", {"n": n}) for n in range(4)))
        assert len(await desk(kernel).pending()) == 1
        assert [sum(usage.amounts.get("calls", 0) for usage in ending.usage) for ending in endings[1:]] == [1] * 3
        assert all(isinstance(ending, Committed) for ending in endings[1:])


async def test_a_turn_goes_on_when_its_limit_has_been_removed(crm):
    async with worker(store := new_store(), [{"tool": "crm", "rate": 1, "per": 1e6}], work, crm) as kernel:
        await kernel.run("test.work", {"n": 0})
        await kernel.send("test.work", {"n": 1}, session="s", id="m")
        await anyio.sleep(1)
    async with worker(store, [], work, crm) as kernel:
        assert isinstance(await kernel.run("test.work", session="s", id="m"), Committed)


def metered(gauge):

    class Model:
        def __init__(self, settings):
            self.down = settings.get("down")

        async def reply(self, request, listener):
            if self.down:
                raise CallError("down")
            with gauge.inside("reply"):
                await anyio.sleep(1)
            listener.record_usage(input_tokens=400, output_tokens=600)
            return Reply(Message("assistant", [Text("ok")]))

    @asynccontextmanager
    async def open_model(settings):
        yield Model(settings)

    @provide
    def backend() -> Backend:
        return Backend("metered", dict, open_model)

    return backend


@pytest.mark.parametrize("limit", [{"tokens_per_minute": 4000}, {"money_per_minute": 4}, {"rate": 4}])
@pytest.mark.parametrize("default", ["spare", {"backend": "metered", "down": True, "fallback": ["spare"]}])
async def test_tokens_and_money_count_for_the_model_that_answers(gauge, limit, default):
    models = {"default": default, "spare": {"backend": "metered", "price": {"input": 1000, "output": 1000}}}
    config = {"models": models, "limits": [{"model": "spare", **limit}], "agents": {"default": {"tools": []}}}
    async with running(metered(gauge), **config) as kernel:
        endings = await asyncio.gather(*(kernel.run("agent:default", "hi") for _ in range(10)))
    assert [ending.result for ending in endings] == [{"text": "ok"}] * 10
    assert gauge.most_within(60) in (3, 4) and anyio.current_time() < 200


@pytest.mark.parametrize(
    ("limit", "said"),
    [
        ({"concurrency": 1}, "exactly one of"),
        ({"tool": "crm"}, "limits nothing"),
        ({"tool": "crm", "concurrency": 0}, ">= 1"),
        ({"tool": "crm", "rate": 1, "per": float("inf")}, "per"),
        ({"tool": "crm", "concurency": 1}, 'mean "concurrency"'),
        ({"tool": "crm", "tokens_per_minute": 5}, 'only a limit on a "model"'),
        ({"tool": "crm", "rate": 1, "key": "arg.x"}, 'mean "args"'),
        ({"handler": "h", "rate": 1, "key": "args.x"}, 'only a "tool"'),
        ({"model": "default", "money_per_minute": 1}, "no known price"),
    ],
)
async def test_a_limit_that_could_not_hold_is_refused(limit, said):
    models = {"default": {"backend": "openai", "model": "unheard-of", "base_url": "http://127.0.0.1:9"}}
    with pytest.raises((InvalidInput, PluginError), match=said):
        async with running(limits=[limit], models=models if "model" in limit else {}):
            pass


async def test_a_limit_that_names_nothing_here_is_warned_of(crm, caplog):
    caplog.set_level(logging.WARNING)
    limits = [{"tool": "cmr", "rate": 1}, {"tool": "crm", "rate": 1, "key": "args.acount"}]
    async with worker(new_store(), limits, crm):
        await anyio.sleep(1)
    assert 'no tool here. Did you mean "crm"?' in caplog.text and 'Did you mean "account"?' in caplog.text


async def test_an_agent_that_reads_a_busy_counter_under_a_rate_commits_and_repeats_few_calls():
    asked = []

    def model(request):
        asked.append(request)
        return "done" if len(request.messages) > 6 else [ToolCall(f"c{len(asked)}", "count", {})]

    @tool(effect="none")
    async def count(turn: Turn) -> int:
        return await turn.state.get("counter", 0)

    @handler
    async def bump(turn: Turn):
        turn.state.add("counter")

    async def keep_busy():
        while True:
            await kernel.send("test.bump")
            await anyio.sleep(0.1)

    limits = [{"model": "default", "rate": 2, "per": 1}]
    async with running(count, bump, model=model, limits=limits) as kernel, anyio.create_task_group() as tasks:
        tasks.start_soon(keep_busy)
        with anyio.fail_after(12):
            assert (await kernel.run("agent:default", "Count")).result["text"] == "done"
        tasks.cancel_scope.cancel()
    assert len(asked) <= 12  # it needs 4


@pytest.mark.parametrize("seed", range(24))
async def test_calls_that_nest_under_limits_that_overlap_all_end(gauge, seed):
    random = Random(seed)

    @tool(effect=random.choice(["none", "once"]))
    async def mail_send(n: int) -> None:
        with gauge.inside(n, "send"):
            await anyio.sleep(0.1)

    @tool(effect=random.choice(["none", "once", "once"]))
    async def mail_digest(turn: Turn, n: int, pause: float) -> None:
        await anyio.sleep(pause)
        await turn.call("mail_send", {"n": n})

    @handler
    async def work(turn: Turn, event: Event):
        await asyncio.gather(*(turn.call(name, args) for name, args in event.data))

    def call(n):
        return random.choice([("mail_send", {"n": n}), ("mail_digest", {"n": n, "pause": random.choice([0, 0.3])})])

    first, second = random.sample("ab", 2)
    limits = [
        {"tool": "mail_*", "concurrency": 2, "name": first},
        {"tool": "mail_send", "concurrency": 1, "name": second, "key": random.choice(["", "scope"])},
    ]
    size = random.choice([1, 3])
    async with two_workers(limits, work, mail_send, mail_digest) as kernel:
        for start in range(0, 9, size):
            await kernel.send("test.work", [call(n) for n in range(start, start + size)])
        with anyio.fail_after(20):
            await kernel.idle()
    assert sorted(n for _, n in gauge.starts) == [*range(9)] and gauge.peak["send"] == 1


@pytest.mark.parametrize("seed", range(6))
async def test_a_parked_caller_of_a_nested_call_is_not_kept_out_by_those_behind_that_call(gauge, seed):
    random = Random(seed)

    @tool(effect="idempotent")
    async def mail_send(n: int) -> None:
        with gauge.inside(n):
            await anyio.sleep(0.1)

    @tool(effect="none")
    async def mail_digest(turn: Turn, n: int) -> None:
        await anyio.sleep(0.02)
        await turn.call("mail_send", {"n": n})

    @handler
    async def work(turn: Turn, event: Event):
        await asyncio.gather(*(turn.call(name, {"n": n}) for n, name in enumerate(event.data)))

    limits = [{"tool": "mail_*", "concurrency": 2, "key": "scope"}, {"tool": "mail_send", "concurrency": 1}]
    async with worker(new_store(), limits, work, mail_send, mail_digest) as kernel:
        for _ in range(8):
            await kernel.send("test.work", random.choices(["mail_send", "mail_digest"], k=3))
        await kernel.idle()
    times = [time for time, _ in gauge.starts]
    assert len(times) == 24 and max(later - sooner for sooner, later in pairwise(times)) < 1


@pytest.mark.parametrize(("misses", "is_held"), [(0, True), (2, False)])
async def test_a_call_that_keeps_missing_goes_ahead_where_nested_calls_keep_it_no_place(misses, is_held):
    limits = {name: Limit(name=name, tool="mail_send", concurrency=1) for name in ("all", "sends")}

    async def come_when_called(keys):
        queues = Queues(kernel, keys, limits)
        called_at, other = [await queues.bucket(name, limit) for name, limit in limits.items()]
        called_at.called["mine"] = Claim("mine", "s", "t", misses=misses)
        other.called["rival"] = Claim("rival", "r", "u")
        other.has_nested = True
        return await queues.take("permit", "worker", Claim("mine", "s", "t"), limits, ())

    async with worker(new_store(), []) as kernel:
        assert bool(await kernel.transact(come_when_called)) == is_held


@pytest.mark.parametrize("limited", ["crm", "outer"])
async def test_a_rerun_does_not_diverge_while_a_limit_holds_a_call_that_had_acted(crm, gauge, limited):
    @tool(effect="none")
    async def outer(turn: Turn) -> None:
        await turn.call("crm", {"n": 0})

    @tool
    async def other() -> None:
        gauge.starts.append((anyio.current_time(), "other"))

    @handler
    async def work(turn: Turn):
        async def later():
            await anyio.sleep(0.7)
            await turn.call("other")

        await asyncio.gather(turn.call("outer"), later())

    store = new_store()
    limits = [{"tool": limited, "rate": 1, "per": 100}]
    async with worker(store, limits, work, outer, other, crm) as kernel:
        await kernel.send("test.work", None, session="s")
        await anyio.sleep(0.5)
        kernel.link.crash()
    async with worker(store, limits, work, outer, other, crm) as kernel:
        await kernel.idle()
        assert [turn.error or turn.status for turn in await kernel.history("s")] == ["committed"]
    assert [name for _, name in gauge.starts] == [0, "other", 0]


async def test_a_call_that_one_limit_holds_keeps_no_place_in_another(crm, gauge):
    @tool
    async def crm_look() -> None: ...

    @handler
    async def look(turn: Turn):
        await turn.call("crm_look")

    limits = [{"tool": "crm*", "concurrency": 2, "name": "all"}, {"tool": "crm", "concurrency": 1}]
    async with worker(new_store(), limits, work, crm, look, crm_look) as kernel:
        for n in range(4):
            await kernel.send("test.work", {"n": n, "seconds": 10})
        for _ in range(3):
            await anyio.sleep(9)
            with anyio.fail_after(0.1):
                await kernel.run("test.look")


@pytest.mark.parametrize("key", ["", "args.account"])
async def test_a_held_call_whose_arguments_change_keeps_no_permit_idle(crm, gauge, key):
    @handler
    async def work(turn: Turn):
        n = await turn.state.get("n", 0)
        await turn.call("crm", {"n": n, "account": str(n // 4), "seconds": 0.1})
        turn.state.add("n")

    async with two_workers([{"tool": "crm", "concurrency": 1, "key": key}], work, crm) as kernel:
        await asyncio.gather(*(kernel.run("test.work") for _ in range(12)))
        assert await kernel.get("n") == 12 and anyio.current_time() < (12 if key else 2)


async def test_the_held_calls_of_one_turn_cost_the_ledger_the_same_however_many_there_are(crm):
    @handler
    async def work(turn: Turn, event: Event):
        await asyncio.gather(*(turn.call("crm", {"n": n}) for n in range(event.data)))

    async def operations_a_call(count):
        store = distant(new_store(), 0)
        async with worker(store, [{"tool": "crm", "concurrency": 2}], work, crm) as kernel:
            assert isinstance(await kernel.run("test.work", count), Committed)
        return store.services[Counter].total() / count

    assert await operations_a_call(100) < 1.3 * await operations_a_call(10)


@pytest.mark.parametrize("calls", [1, 2])
async def test_a_daily_rate_costs_an_idle_worker_the_same_however_many_keys_it_has(crm, calls):
    async def idle_operations(keys):
        store = distant(new_store(), 0)
        limits = [{"tool": "crm", "key": "args.account", "rate": 1, "per": 86400}]
        async with worker(store, limits, work, crm) as kernel:
            for n in range(keys * calls):
                await kernel.send("test.work", {"n": n, "account": str(n % keys), "seconds": 0})
            await anyio.sleep(3)
            before = store.services[Counter].total()
            await anyio.sleep(24)
            return store.services[Counter].total() - before

    assert await idle_operations(100) < 1.2 * await idle_operations(20)


async def test_a_long_rate_lets_a_turn_go_on_time_after_a_restart_and_leaves_nothing(crm, gauge):
    limits = [{"tool": "crm", "key": "args.account", "rate": 1, "per": 100}]
    async with worker(store := new_store(), limits, work, crm) as kernel:
        for n in range(2):
            await kernel.send("test.work", {"n": n})
        await anyio.sleep(2)
    async with worker(store, limits, work, crm) as kernel:
        await anyio.sleep(240)
        assert 100 <= gauge.starts[1][0] < 106 and not await kernel.scan()


@pytest.mark.parametrize("key", ["scope", "session"])
async def test_an_erasure_takes_the_buckets_that_are_named_after_its_scope(crm, key):
    limits = [{"tool": "crm", "key": key, "rate": 1, "per": 86400}]
    async with worker(store := new_store(), limits, work, crm) as kernel:
        for scope in ("eve", "eve", "ann"):
            await kernel.send("test.work", {"n": 0}, session=f"of-{scope}", scope=scope)
        await anyio.sleep(3)
        async with Kernel({"limits": limits}, role="client", driver=store, clock=anyio.current_time) as client:
            await admin.erase(client, "eve")
        left = str(await kernel.scan())
        assert "ann" in left and "eve" not in left and not await kernel.scan("limits/tickets")
