import anyio
import pytest

from quiesce import InvalidInput, Kernel, Turn, admin, handler, on, tool
from quiesce.contracts.control import Children
from tests.kernel.edge.test_versions import charging, with_a_new_step, without_the_step
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store
from tests.plugins.agents.test_agent import Replies, calling
from tests.plugins.rig import running
from tests.support import plugin, scripted

OLD = charging(amount=5, currency="usd")


@pytest.fixture
def tools():
    @tool
    async def charge(amount: int, currency: str = "eur", express: bool = False) -> None:
        await anyio.sleep(1000 if amount == 1000 else 0)

    @tool
    async def audit() -> None:
        raise AssertionError("an effect ran")

    @tool(effect="none")
    async def look(kernel: Kernel) -> None:
        await kernel.put("written", True)

    return charge, audit, look


async def contents(store):
    keys = [each for each in await store.ledger.scan("") if not each[0].startswith("worker/")]
    return keys, [await store.ledger.read(log) for log in await store.ledger.logs("")]


async def rehearse(store, *members, config={}, **options):  # noqa: B006
    before = await contents(store)
    async with Kernel(config, plugins=[plugin(*members)], role="inspector", driver=store) as kernel:
        found = await admin.rehearse(kernel, **options)
    assert await contents(store) == before
    return found


async def guarded(turn: Turn):
    if turn.version("audit"):
        await turn.call("audit")
    await turn.call("look")
    await OLD(turn)
    await turn.call("audit")


async def acknowledging(turn: Turn):
    turn.acknowledge()
    await with_a_new_step(turn)


async def buggy(turn: Turn):
    return turn.event.data["missing"]


async def returning(turn: Turn): ...


async def sleeping(turn: Turn):
    await turn.sleep(5)
    await OLD(turn)


async def asking(turn: Turn):
    await turn.call("single_turn", {"prompt": "Shall I?"})
    await OLD(turn)


@pytest.mark.parametrize(
    ("new", "verdict", "detail"),
    [
        (OLD, "follows", ""),
        (charging(amount=5, currency="usd", express=False), "follows", ""),
        (guarded, "follows", ""),
        (acknowledging, "follows", ""),
        (with_a_new_step, "diverges", 'a new call to "audit"'),
        (charging(amount=6, currency="usd"), "diverges", "amount was 5, and is now 6"),
        (without_the_step, "diverges", 'did not repeat its earlier call to "charge"'),
        (returning, "diverges", 'did not repeat its earlier call to "charge"'),
        (buggy, "fails", "test_rehearsal.py:"),
        (sleeping, "unknown", "a new wait"),
        (asking, "unknown", '"model:default"'),
    ],
)
async def test_a_waiting_turn_is_judged_against_new_code_and_nothing_happens(tools, new, verdict, detail):
    async with running(
        handler(name="work")(charging(amount=5, currency="usd")), *tools, store=(store := new_store())
    ) as kernel:
        await kernel.run("work", session="s")

    async def work(turn: Turn):
        await new(turn)

    [found] = await rehearse(store, handler(name="work")(work), *tools, config=scripted(model := Replies("no")))
    assert (found.session, found.verdict) == ("s", verdict) and detail in found.detail and not model.requests


async def test_turns_of_every_kind_follow_code_that_has_not_changed(tools):
    @handler
    async def parent(turn: Turn, children: Children):
        await children.map(turn, "test.slow", [1, 2, 3], limit=turn.event.data)

    @handler
    async def slow(turn: Turn):
        await turn.call("charge", {"amount": 1000})

    config = {"permissions": {"ask": ["look"]}, "limits": [{"tool": "charge", "concurrency": 2}]}
    model = Replies([calling("charge", amount=1)], [calling("look")])
    async with running(parent, slow, *tools, model=model, store=(store := new_store()), **config) as kernel:
        await kernel.run("agent:default", "go")
        for limit in (None, 2):
            await kernel.run("test.parent", limit)
        await anyio.sleep(1)
        with pytest.raises(InvalidInput, match="inspector"):
            await admin.rehearse(kernel)
        found = await rehearse(store, parent, slow, *tools, config=config | scripted(model))
        assert len(found) == 11 and {each.verdict for each in found} == {"follows"} and len(model.requests) == 2


async def test_a_handler_that_is_gone_is_listed_unless_its_trigger_names_another(tools):
    @on("order", name="orders", session="s")
    async def before(turn: Turn):
        await OLD(turn)

    @on("order", name="orders", session="s")
    async def after(turn: Turn):
        await OLD(turn)

    async with running(before, *tools, store=(store := new_store())) as kernel:
        await kernel.emit("order")
        await kernel.idle()
    assert [each.verdict for each in await rehearse(store, after, *tools)] == ["follows"]
    assert [each.verdict for each in await rehearse(store)] == ["no handler"]
    assert await rehearse(store, handlers=["billing.*"]) == []


async def test_a_queued_turn_whose_handler_has_gone_is_named():
    @handler
    async def first(turn: Turn):
        await turn.wait("go")

    @handler
    async def second(): ...

    async with running(first, second, store=(store := new_store())) as kernel:
        await kernel.run("test.first", session="s")
        await kernel.send("test.first", session="s")
        _, turn = await kernel.send("test.second", session="s")
    assert [each.verdict for each in await rehearse(store, first, second)] == ["follows"]
    [named] = await rehearse(store, first, handlers=["test.second"])
    assert (named.turn, named.verdict) == (turn, "no handler")


@pytest.mark.parametrize("is_undoing", [False, True])
async def test_an_undo_call_that_could_not_be_made_is_named(is_undoing):
    @tool(effect="none")
    async def refund(turn: Turn, order: str) -> None:
        await turn.wait("go")

    @tool(effect="none", name="refund")
    async def with_another_argument(number: int) -> None: ...

    @handler
    async def work(turn: Turn):
        turn.undo("refund", {"order": "A7"})
        await turn.wait("go")

    async with running(work, refund, store=(store := new_store())) as kernel:
        await kernel.run("test.work", session="s")
        if is_undoing:
            await kernel.cancel("s")
            await anyio.sleep(1)
    assert {each.verdict for each in await rehearse(store, work, refund)} == {"follows"}
    for members, said in [([], "nothing here mounts"), ([with_another_argument], "no longer takes")]:
        [named] = [each for each in await rehearse(store, work, *members) if each.verdict == "fails"]
        assert '"refund"' in named.detail and said in named.detail
