"""What `check_plugin` and `quiesce simulate` do for a user's project."""

import json
import re
import shlex
import socket
import time
from random import Random
from typing import Annotated, Literal
from unittest.mock import AsyncMock

import anyio
import msgspec
import pytest

from quiesce import Config, Denied, Event, InvalidInput, Permanent, Turn, handler, on, tool
from quiesce._storage import _journal, _session
from quiesce.contracts.control import Timers
from quiesce.testing import Unreached, Violation, check_plugin
from quiesce.testing._plans import Plan, Step
from quiesce.testing._project import Project, SimulatedProject
from quiesce.testing._samples import Samples
from tests.kernel.rig import INSTALLED
from tests.kernel.testing.test_invariants import forget_started_effects, plant, take_the_newest_first, undo_nothing
from tests.support import plugin, quiesce

pytestmark = pytest.mark.filterwarnings("ignore::quiesce.testing.Unreached")
GO = [Event("go", {"n": 1})]


def only(*names):
    return {"disabled": [name for name in INSTALLED if name not in names]}


def test_a_stuck_session_is_named_with_what_it_waits_for_and_one_line_reruns_the_story():
    @on("go", session="order")
    async def work(turn: Turn):
        await turn.wait("signature")

    with pytest.raises(AssertionError, match=r'session "order" \(test.work\) waits for the key "signature"') as found:
        check_plugin(plugin(work), GO, workers=2, config=only())
    assert re.findall(r"^ +\d+\. (.*)", str(found.value), re.M) == ['event-1 arrives: go {"n":1}']
    story = re.search(r'rerun="(.*)"', str(found.value))[1]
    with pytest.raises(Violation) as again:
        check_plugin(plugin(work), GO, workers=2, config=only(), rerun=story)
    assert str(again.value) == str(found.value)
    check_plugin(plugin(work), GO, config=only(), answers={"sig*": [True]}, examples=3)
    with pytest.raises(InvalidInput, match="no story to rerun"):
        check_plugin(plugin(work), GO, config=only(), rerun=story[:-9])


def test_a_poll_for_what_never_comes_is_stuck_and_a_reminder_that_sets_itself_again_is_not(monkeypatch):
    @on("go")
    async def poll(turn: Turn):
        while not await turn.state.get("ready"):
            await turn.sleep(60)

    @on("go")
    async def remind(turn: Turn, timers: Timers):
        await timers.set(turn, "again", "go", after=3600)

    monkeypatch.setattr("quiesce.testing._search._SHRINKING", 0)
    monkeypatch.setattr("quiesce.testing._ending._MOST_WAKES", 40)
    with pytest.raises(Violation, match=r"never finish.*waits for time"):
        check_plugin(plugin(poll), GO, config=only())
    assert check_plugin(plugin(remind), GO, config=only("timers"), examples=1).turns > 50


def test_a_dead_letter_fails_unless_it_is_allowed():
    @on("go")
    async def work():
        raise Permanent("no stock")

    with pytest.raises(Violation, match=r"a dead letter of test\.work: .*no stock"):
        check_plugin(plugin(work), GO, config=only(), allow="another")
    check_plugin(plugin(work), GO, config=only(), allow=["no stock"], examples=3)


def test_what_was_never_reached_is_reported_and_what_must_happen_sometimes_fails():
    @tool
    async def unused(): ...

    @handler
    async def idle(): ...

    @on("go")
    async def work(turn: Turn, event: Event):
        if event.data["n"] > 100:
            await turn.call("unused")
        if event.data["n"]:
            turn.state.add("seen")

    parts = plugin(unused, idle, work)
    with pytest.warns(Unreached, match="the tool unused was never called"):
        report = check_plugin(parts, GO, config=only(), examples=3)
    assert (report.handlers, report.tools) == (["test.idle"], ["unused"])
    assert [line.partition(" ")[2] for line in report.branches] == [
        "`event.data['n'] > 100` was never true",
        "`event.data['n']` was never false",
    ]
    sometimes = {"a count": lambda world: world.kernel.get("seen"), "a call": lambda world: world.peaks["unused"]}
    with pytest.raises(Violation, match=r'^"a call" never happened'):
        check_plugin(parts, GO, config=only(), sometimes=sometimes, examples=3)
    with pytest.raises(Violation, match="no event reached a handler"):
        check_plugin(parts, [Event("misspelt")], config=only(), examples=3)


class Order(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=r"^M\d{4}$")]


def test_a_handler_that_fails_on_data_of_its_own_type_is_not_taken_for_a_bad_guess():
    @on("go")
    async def work(event: Event[Order]):
        return {}[event.data.id]

    with pytest.raises(Violation, match=r"a dead letter of test\.work: .*KeyError: 'M\d{4}'"):
        check_plugin(plugin(work), config=only())


def test_a_key_that_is_not_there_is_not_taken_for_a_bad_guess():
    @on("go")
    async def work(turn: Turn, event: Event):
        return (await turn.state.get(event.data["id"])).name

    with pytest.raises(Violation, match=r"""NoneType(.|\n)*arrives: go {"id":"[ab]"}"""):
        check_plugin(plugin(work), config=only())


@pytest.mark.parametrize("pattern", [r"^[A-Z]{2}-\d+$", r"^(x|yz)+@[^\s@]+\.\w{2,}$", r"^\+?[1-9].*$", r"^[à-ü]+$"])
@pytest.mark.parametrize("shortest", [0, 12])
def test_a_made_up_text_fits_its_pattern(pattern, shortest):
    text = Samples().of({"type": "string", "pattern": pattern, "minLength": shortest}, Random(0))
    assert re.search(pattern, text) and len(text) >= shortest


def test_a_tool_whose_slip_only_a_model_hears_of_is_reported():
    @tool(effect="none")
    def price(plan: Literal["free", "team"]) -> int:
        return {"free": 0}[plan]

    config = only("agent", "models", "scripted", "catalogue") | {"agents": {"support": {"tools": ["price"]}}}
    with pytest.warns(Unreached, match="""price: .*KeyError: 'team', when called with {"plan":"team"}"""):
        check_plugin(plugin(price), config=config, examples=20)


def test_a_subject_with_one_event_is_not_crowded_out_by_another_with_many():
    @on("*")
    async def work(): ...

    events = [*(Event("common", number) for number in range(100)), Event("rare")]
    twice = {"twice": lambda world: [event.subject for event in world.events].count("rare") > 1}
    assert check_plugin(plugin(work), events, config=only(), sometimes=twice, examples=10).turns


class Bank:
    def __init__(self):
        self.paid = 0

    async def pay(self):
        self.paid += 1


class BankWithSlots:
    __slots__ = ("paid",)
    __init__ = Bank.__init__
    pay = Bank.pay


def paying():
    @tool(effect="idempotent")
    async def pay(bank: Bank):
        await bank.pay()

    @on("go")
    async def work(turn: Turn):
        await turn.call("pay")

    return plugin(pay, work)


@pytest.mark.parametrize("fake", [BankWithSlots, AsyncMock])
def test_a_mock_and_a_fake_with_slots_are_made_to_fail_too(fake, monkeypatch):
    def is_paid_once(world):
        paid = world[Bank].pay.await_count if fake is AsyncMock else world[Bank].paid
        return paid <= len(world.events)

    monkeypatch.setattr("quiesce.testing._trouble.Crashes.actions", lambda self: {})
    with pytest.raises(Violation, match=r"Bank\.pay acts, and then"):
        check_plugin(paying(), GO, is_paid_once, fakes={Bank: fake}, config=only())


@pytest.mark.parametrize(("wrong", "name"), [(lambda: {}["x"], "KeyError"), (lambda: pytest.fail("no"), "Failed")])
def test_whatever_an_invariant_raises_comes_with_its_story(wrong, name):
    with pytest.raises(Violation, match=f"(?s)^the invariant raises {name}.*event-1 arrives"):
        check_plugin(paying(), GO, lambda world: world.turns and wrong(), fakes={Bank: Bank}, config=only())


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"fakes": {Bank: Bank()}}, "fakes must be like"),
        ({"sometimes": [bool]}, "sometimes must be like"),
        ({"answers": {"signed": True}}, "answers must be like"),
        ({"events": [("go", {})]}, "events must be like"),
        ({"invariant": lambda world: world[BankWithSlots]}, "no fake of .*BankWithSlots.* which has: Bank"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error):
    with pytest.raises(InvalidInput, match=error):
        check_plugin(paying(), **{"events": GO, "fakes": {Bank: Bank}, **arguments}, config=only())


async def test_it_says_that_it_cannot_run_in_an_async_test():
    with pytest.raises(InvalidInput, match="plain `def`"):
        check_plugin(paying(), GO)


def test_a_cancel_is_aimed_at_the_moment_when_a_plain_method_has_acted():
    class Hotel:
        is_booked = False

        def book(self):
            self.is_booked = True

    @tool(effect="idempotent")
    def book(hotel: Hotel):
        hotel.book()

    @on("go")
    async def work(turn: Turn):
        await turn.call("book")

    stories = SimulatedProject(Project(Config(only()), [plugin(book, work)], GO, fakes={Hotel: Hotel}))
    stories.prepare()
    play = stories.stories(traced=False).play
    assert ("cancel_during", "Hotel.book") in play(Plan(0, (Step("emit", 0),))).offers
    outcome = play(Plan(0, (Step("cancel_during", 0, "Hotel.book"), Step("emit", 0))))
    assert outcome.story[-1].endswith("ends as cancelled")


def test_with_no_help_schedules_ring_people_answer_and_services_fail_in_every_way():
    seen = set()

    @tool(timeout=5)
    async def pay(bank: Bank):
        await bank.pay()

    @on("due", session="{id}")
    async def work(turn: Turn, bank: Bank):
        try:
            await turn.call("pay")
            seen.add("paid")
        except Denied as error:
            seen.add("expired" if "expire" in str(error) or "in time" in str(error) else "denied")
        except Exception as error:
            seen.add("hung" if "took longer" in str(error) else "failed")

    config = only("approvals", "permissions", "expressions") | {
        "permissions": {"ask": ["pay"]},
        "schedules": [{"name": "nightly", "cron": "@daily", "subject": "due"}],
    }
    check_plugin(plugin(pay, work), [], fakes={Bank: Bank}, config=config, examples=40)
    assert seen == {"paid", "denied", "expired", "hung", "failed"}


def test_a_tool_that_reaches_outside_is_stopped_and_named():
    anyio.run(anyio.to_thread.run_sync, int)  # which leaves a thread from before the simulation in the pool
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)

        @tool
        def notify() -> int:
            socket.socket().connect(server.getsockname())
            return 1

        @on("go")
        async def work(turn: Turn):
            assert isinstance(await turn.call("notify"), int)

        with pytest.raises(Violation, match=r"tried to connect to \('127.0.0.1'.*give it a fake"):
            check_plugin(plugin(notify, work), GO, config=only())
        report = check_plugin(plugin(notify, work), GO, config=only(), stand_in=["noti*"], examples=3)
        assert report.stood_in == ["notify"]
        with pytest.raises(BlockingIOError):
            server.accept()
    assert abs(time.time() - time.clock_gettime(time.CLOCK_REALTIME)) < 60  # the real clock is back


async def publish_no_events(real, self, turn, batch):
    batch.appends[:] = [each for each in batch.appends if each[0] != "events"]
    await real(self, turn, batch)


@pytest.mark.parametrize(
    ("invariant", "owner", "name", "bug"),
    [
        ("atomic", _session.Session, "end_turn", publish_no_events),
        ("ordered", _session.Session, "next_delivery", take_the_newest_first),
        ("effects_once", _session.Session, "journal", forget_started_effects),
        ("undone", _journal.Journal, "undos", undo_nothing),
    ],
)
def test_a_bug_in_the_kernel_shows_in_a_users_project(invariant, owner, name, bug, monkeypatch):
    @tool
    async def act(): ...

    @on("go")
    async def work(turn: Turn):
        turn.undo("act")
        await turn.call("act")
        await turn.sleep(1)
        turn.emit("done")

    monkeypatch.setattr("quiesce.testing._search._SHRINKING", 0)
    plant(monkeypatch, owner, name, bug)
    with pytest.raises(Violation, match=f"^{invariant}: "):
        check_plugin(plugin(act, work), GO, config=only())


SHOP = """
from pathlib import Path
from quiesce import Event, Turn, on, provide, tool

class Database:
    def price(self, item):
        return 1

@provide
def database() -> Database:
    Path("opened").touch()
    return Database()

@tool(effect="none")
def price(item: str, database: Database) -> int:
    return database.price(item)

@tool
def ship(item: str) -> str:
    Path("shipped").touch()
    return "ok"

@on("orders.placed", session="order-{data.order}")
async def place(turn: Turn, event: Event) -> None:
    await turn.call("price", {"item": event.data["item"]})
    if event.data["count"] > 500:
        await turn.wait("signed")
    await turn.call("ship", {"item": event.data["item"]})
"""
CONFIG = """
url = "sqlite:///real.db"
plugins = ["shop.py"]

[models.default]
backend = "openai"
model = "any"
base_url = "http://127.0.0.1:PORT/v1"
api_key_env = "NO_SUCH_KEY"

[agents.support]
tools = ["ship"]

[mcp.servers.crm]
url = "http://127.0.0.1:PORT/mcp"

[plugin.health]
port = PORT
"""


def test_the_command_guesses_events_finds_a_stuck_session_and_reaches_nothing_real(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        (tmp_path / "shop.py").write_text(SHOP)
        (tmp_path / "quiesce.toml").write_text(CONFIG.replace("PORT", str(server.getsockname()[1])))
        told = quiesce("simulate", "--workers", "1", cwd=tmp_path, status=1).stdout
        assert 'waits for the key "signed"' in told and '"count":501' in told
        command = shlex.split(told.rpartition("To see it again: ")[2])
        assert quiesce(*command[1:], cwd=tmp_path, status=1).stdout == told

        flags = ["--workers", "1", "--answer", "signed=true", "--runs", "12", "--json"]
        report = json.loads(quiesce("simulate", *flags, cwd=tmp_path).stdout)
        assert (report["stood_in"], report["left_out"]) == (["price", "ship"], ["health", "mcp"])
        assert report["handlers"] == report["tools"] == []
        with pytest.raises(BlockingIOError):
            server.accept()
    assert {file.name for file in tmp_path.iterdir()} - {"__pycache__"} == {"shop.py", "quiesce.toml"}
